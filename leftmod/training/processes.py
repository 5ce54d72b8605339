"""The processes that a launcher started."""

import torch
from accelerate import PartialState


def processes() -> PartialState:
    """Join them. Unless told that there is no GPU, Accelerate would run each one on its own."""
    return PartialState(cpu=not torch.accelerator.is_available())
