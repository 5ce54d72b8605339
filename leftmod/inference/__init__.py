"""Drawing images from any generator."""
