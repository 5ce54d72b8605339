"""The measurements of the paper."""
