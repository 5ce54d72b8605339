"""What every layer shares. A module here imports torch only if it needs it."""
