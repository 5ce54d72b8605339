"""Convolutions, computed by whichever method is fastest."""
