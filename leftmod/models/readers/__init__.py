"""Checkpoints in, whoever wrote them. Foreign weights take our names and scales here."""
