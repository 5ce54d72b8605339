"""Working on tokens [batch, count, channels] in pieces that stay in a CPU's cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from leftmod.utils.private import is_eager

VALUES_AT_ONCE = 2**20


def pieces(x: Tensor, multiple: int = 1) -> list[slice]:
    """On a GPU, or where a gradient keeps every result anyway, there is one piece."""
    if not x.is_cpu or torch.is_grad_enabled() or not is_eager():
        return [slice(None)]
    size = multiple * max(1, VALUES_AT_ONCE // (multiple * len(x) * x.shape[2]))
    return [slice(start, start + size) for start in range(0, x.shape[1], size)]


def tokenwise(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Apply a function that treats each token alone."""
    first, *others = pieces(inputs[0])
    part = function(*(x[:, first] for x in inputs))
    if not others:
        return part
    result = part.new_empty(*inputs[0].shape[:2], part.shape[2])
    result[:, first] = part
    for piece in others:
        result[:, piece] = function(*(x[:, piece] for x in inputs))
    return result
