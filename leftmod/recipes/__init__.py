"""What one training step computes, for each way of training."""
