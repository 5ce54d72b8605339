"""Convolutions that a CPU runs far below its peak, recast as ones that it runs well."""

from itertools import product

import einops
import torch
from torch import Tensor
from torch.nn import functional as F


def to_few_channels(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d` with no padding. It takes each square of four pixels as one wider pixel."""
    sides = [side - taps + 1 for side, taps in zip(x.shape[2:], weight.shape[2:], strict=True)]
    if not x.is_cpu or sides[0] % 2 or sides[1] % 2:
        return F.conv2d(x, weight, bias)
    shifted = [F.pad(weight, (left, 1 - left, top, 1 - top)) for top in (0, 1) for left in (0, 1)]
    kernels = torch.stack(shifted, dim=1).flatten(0, 1)
    biases = bias if bias is None else bias.repeat_interleave(4)
    return F.pixel_shuffle(F.conv2d(x, kernels, biases, stride=2), 2)


def to_few_pixels(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """`F.conv2d` with a 3x3 kernel and a padding of 1, as one product over all the images."""
    patches = F.pad(x, (1, 1, 1, 1)).unfold(2, 3, stride).unfold(3, 3, stride)
    rows = einops.rearrange(patches, "n channel row column y x -> n row column (y x channel)")
    return F.linear(rows, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def up_by_phases(x: Tensor, weight: Tensor) -> Tensor:
    """A transposed convolution of stride 2, by [out, in, 3, 3], as four ordinary ones.

    Even rows take the kernel's outer rows, and odd rows its middle one. So do the columns.
    """
    weight, sides = weight.to(x.dtype), (2 * side + 1 for side in x.shape[2:])
    y = x.new_empty(len(x), *sides, len(weight)).permute(0, 3, 1, 2)
    for row, column in product((0, 1), repeat=2):
        taps = weight[:, :, row::2, column::2].flip(2, 3)
        y[:, :, row::2, column::2] = F.conv2d(x, taps, padding=(1 - row, 1 - column))
    return y
