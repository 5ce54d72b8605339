"""Merged models out, for other tools."""
