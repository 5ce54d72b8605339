"""Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): a 3x3 convolution in a quarter of the products.

Input tiles, kernels and output tiles each have a linear transform to 36 points, where the
convolution is a matrix product. Its two gradients are the other two products of the same three.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import product

import einops
import torch
from torch import Tensor
from torch.nn import functional as F

TILES_AT_ONCE = 256  # Enough for efficient products, and few enough to stay in the cache.
KERNELS_AT_ONCE = 2**15  # Likewise.
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


Stripe = tuple[slice, int, int]  # Some images, and the top and the bottom of some output rows.


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 0) -> Tensor:
    """The result's sides must be multiples of 4."""
    height, width = (side + 2 * padding - 2 for side in x.shape[2:])
    result = _empty(x, len(weight), height, width)
    work = _Workspace(result, x.shape[1])
    kernels = work.kernels(weight)
    for stripe in work.stripes:
        products = work.multiply(work.spread_input(x, stripe, padding), kernels, len(weight))
        if bias is not None:
            products[7] += bias  # The one product that reaches every pixel with weight 1.
        work.squares(result, stripe).copy_(work.transform(work.to_pixels, products, 4))
    return result


def input_gradient(weight: Tensor, gradient: Tensor) -> Tensor:
    inputs, (height, width) = weight.shape[1], gradient.shape[2:]
    result = _empty(gradient, inputs, height + 2, width + 2).zero_()
    work = _Workspace(gradient, inputs)
    kernels = work.kernels(weight.transpose(0, 1))
    for stripe in work.stripes:
        products = work.multiply(work.spread_output(gradient, stripe), kernels, inputs)
        tiles = work.transform(work.to_tiles.T, products, 6)
        images, top, bottom = stripe
        windows = _windows(result[images, :, top : bottom + 2])
        for quarter in product((slice(4), slice(4, 6)), repeat=2):  # No two of a kind overlap.
            windows[quarter].add_(tiles[quarter])
    return result


def weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    outputs, inputs = gradient.shape[1], x.shape[1]
    result = x.new_zeros(outputs, inputs, 3, 3)
    first, second = _Workspace(gradient, inputs), _Workspace(gradient, outputs)
    count = max(1, KERNELS_AT_ONCE // inputs)
    buffer = x.new_empty(36 * count * inputs)
    for stripe in first.stripes:
        tiles, spread = first.spread_input(x, stripe, 0), second.spread_output(gradient, stripe)
        for part, own in zip(result.split(count), spread.split(count, 2), strict=True):
            points = buffer[: 4 * part.numel()].view(36, -1, inputs)
            taps = first.to_kernels.T @ torch.bmm(own.mT, tiles, out=points).view(36, -1)
            part.view(-1, 9).add_(taps.T)
    return result


class _Workspace:
    """Cuts an output into stripes: some rows of tiles of one image, or several whole images.

    Every stage of every stripe takes turns in two buffers, since fresh memory is slow to touch.
    """

    def __init__(self, output: Tensor, inputs: int) -> None:
        self.to_tiles, self.to_kernels, self.to_pixels = (
            torch.kron(*[output.new_tensor(matrix)] * 2) for matrix in (_INPUT, _KERNEL, _OUTPUT)
        )
        batch, outputs, height, width = output.shape
        columns = width // 4
        rows = math.gcd(height // 4, max(1, TILES_AT_ONCE // columns))
        together = math.gcd(batch, max(1, TILES_AT_ONCE // (rows * columns)))
        self.tiles = (together, rows, columns)
        self.stripes: list[Stripe] = [
            (slice(first, first + together), top, top + 4 * rows)
            for first, top in product(range(0, batch, together), range(0, height, 4 * rows))
        ]
        size = 36 * math.prod(self.tiles) * max(inputs, outputs)
        self.buffers = [output.new_empty(size) for _ in range(2)]

    def kernels(self, weight: Tensor) -> Iterable[Tensor]:
        """Return parts [36, inputs, some outputs]. For one stripe, each replaces the last."""
        inputs, once = weight.shape[1], len(self.stripes) == 1
        parts = weight.split(max(1, KERNELS_AT_ONCE // inputs))
        buffer = weight.new_empty(4 * parts[0].numel())

        def transformed(part: Tensor) -> Tensor:
            out = buffer[: 4 * part.numel()].view(36, -1) if once else None
            return torch.mm(self.to_kernels, part.reshape(-1, 9).T, out=out).view(36, -1, inputs).mT

        return map(transformed, parts) if once else [*map(transformed, parts)]

    def spread_input(self, x: Tensor, stripe: Stripe, padding: int) -> Tensor:
        images, top, bottom = stripe
        rows = x[images, :, max(0, top - padding) : bottom + 2 - padding]
        if padding:
            rows = F.pad(rows, (1, 1, int(top == 0), int(bottom == x.shape[2])))
        return self._spread(self.to_tiles, _windows(rows))

    def spread_output(self, y: Tensor, stripe: Stripe) -> Tensor:
        return self._spread(self.to_pixels.T, self.squares(y, stripe))

    def squares(self, y: Tensor, stripe: Stripe) -> Tensor:
        images, top, bottom = stripe
        return _windows(y[images, :, top:bottom], 4)

    def multiply(self, spread: Tensor, kernels: Iterable[Tensor], outputs: int) -> Tensor:
        products, start = self._next((*spread.shape[:2], outputs)), 0
        for part in kernels:
            torch.bmm(spread, part, out=products[..., start : (start := start + part.shape[2])])
        return products

    def transform(self, matrix: Tensor, points: Tensor, side: int) -> Tensor:
        """Apply a matrix to the points of each tile, and return [side, side, *tiles, channels]."""
        result = self._next((side, side, *self.tiles, points.shape[-1]))
        torch.mm(matrix, points.view(matrix.shape[1], -1), out=result.view(side**2, -1))
        return result

    def _spread(self, matrix: Tensor, windows: Tensor) -> Tensor:
        points = self.transform(matrix, self._next(windows.shape).copy_(windows), 6)
        return points.view(36, -1, windows.shape[-1])

    def _next(self, shape: Sequence[int]) -> Tensor:
        self.buffers.reverse()
        return self.buffers[0][: math.prod(shape)].view(*shape)


def _windows(images: Tensor, side: int = 6) -> Tensor:
    windows = images.unfold(2, side, 4).unfold(3, side, 4)
    return einops.rearrange(windows, "n channel row column y x -> y x n row column channel")


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(
        len(like), *shape, dtype=like.dtype, memory_format=torch.channels_last, device=like.device
    )
