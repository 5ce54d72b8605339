"""Convolutions that reflect at the border, and instance normalisation. All keep channels last."""

import einops
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.ops.convolution import conv3x3
from leftmod.models.ops.recast import to_few_channels
from leftmod.models.stylegan2.resample import channels_last as channels_last
from leftmod.utils import rng


def padded(x: Tensor, sides: tuple[int, int, int, int], mode: str = "reflect") -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # On a CPU it would pad in float32.
        return F.pad(x, sides, mode) if any(sides) else x


def normalised(x: Tensor) -> Tensor:
    """Give each channel of each image a mean of 0 and a variance of 1."""
    # `instance_norm` would put the channels first. `group_norm` does not, but on a CPU it is
    # inexact unless the mean is near 0, and ten times slower than this on small maps.
    if x.shape[2] * x.shape[3] >= 32**2:
        return F.group_norm(x - x.detach().mean((2, 3), keepdim=True), x.shape[1])
    centred = x.float() - x.mean((2, 3), keepdim=True, dtype=torch.float32)
    return (centred * (centred.square().mean((2, 3), keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


class Conv(nn.Module):
    """Keeps the size, or with a kernel of 4, halves it. A bias is of no use before a norm."""

    def __init__(self, inputs: int, outputs: int, kernel: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        rng.kaiming_normal_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        kernel = (weight := self.weight).shape[3]
        x = padded(x, ((kernel - 1) // 2,) * 4)
        if kernel == 3:
            return conv3x3(x, weight, self.bias, padding=0)
        if kernel % 2 and len(weight) == 3:
            return to_few_channels(x, weight, self.bias)
        return F.conv2d(x, weight, self.bias, stride=2 - kernel % 2)


class UpConv(Conv):
    """A nearest-neighbour doubling and a 5x5 convolution, in 9/25 of the products.

    Taps that fall on copies of one pixel are summed, which leaves a 3x3 kernel at the low
    resolution for each of the four pixels that it becomes.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 5, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        kernels = einops.rearrange(_fold(_fold(weight, 3), 3), "p q o i y x -> (o p q) i y x")
        y = F.pixel_shuffle(conv3x3(padded(x, (1, 1, 1, 1), "replicate"), kernels, padding=0), 2)
        # That repeated the edge. Reflection differs only two pixels out, where it gives the second
        # row or column, so only the outermost taps of the outermost results need mending.
        rows, columns = [], []
        for inner, edge in ((1, 0), (-2, -1)):
            row = _doubled(x[:, :, inner], "reflect") - _doubled(x[:, :, edge], "replicate")
            rows.append(F.conv1d(row, weight[:, :, edge]))
            column = _doubled(x[..., inner] - x[..., edge], "replicate")[..., 1:-1]
            columns.append(F.conv1d(column, weight[..., edge], padding=1))
        for axis, mends in ((2, rows), (3, columns)):
            edges = torch.arange(2, device=x.device) * (y.shape[axis] - 1)
            y.index_add_(axis, edges, torch.stack(mends, axis))
        return y


def _fold(taps: Tensor, axis: int) -> Tensor:
    """Turn an axis of five taps into three, for even and for odd pixels, stacked in front."""
    a, b, c, d, e = taps.unbind(axis)
    even, odd = (a + b, c + d, e), (a, b + c, d + e)
    return torch.stack([torch.stack(even, axis), torch.stack(odd, axis)])


def _doubled(lines: Tensor, mode: str) -> Tensor:
    return F.pad(lines.repeat_interleave(2, dim=2), (2, 2), mode)
