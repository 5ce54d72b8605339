"""Changing a feature map's size. StyleGAN2's [1, 3, 3, 1] filter is a depthwise convolution."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def blur(x: Tensor, padding: int, stride: int = 1) -> Tensor:
    """Filter [batch, channels, h, w] with zero padding, keeping every `stride`-th pixel."""
    return _Filter.apply(x, padding, stride, False)


def upsample(x: Tensor) -> Tensor:
    """Double the size of [batch, channels, h, w]."""
    return _Filter.apply(4 * x, 1, 2, True)


class _Filter(torch.autograd.Function):
    """The filter or its transpose, each the other's gradient.

    Autograd's own second derivative of a depthwise convolution loops over the channels, which
    would make R1 and the path length penalty the slowest part of training.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: int, stride: int, transposed: bool) -> Tensor:
        ctx.adjoint = (padding, stride, not transposed)
        channels = x.shape[1]
        ramp = torch.arange(1, 8, 2, dtype=x.dtype, device=x.device)
        taps = torch.minimum(ramp, ramp.flip(0)) / 8  # Made on the device, so nothing is copied.
        kernel = torch.outer(taps, taps).repeat(channels, 1, 1, 1)
        if not transposed:
            return F.conv2d(x, kernel, None, stride, padding, groups=channels)
        if stride == 1:
            return F.conv2d(x, kernel, None, 1, 3 - padding, groups=channels)
        # On a CPU, this one is up to 60 times slower in bfloat16.
        wide = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
        with torch.autocast(x.device.type, enabled=False):
            y = F.conv_transpose2d(x.to(wide), kernel.to(wide), None, stride, padding, 0, channels)
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Filter.apply(channels_last(gradient), *ctx.adjoint), None, None, None


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
