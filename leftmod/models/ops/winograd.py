"""Winograd's method (Lavin and Gray, 2016) for 3x3 convolutions, in output tiles of 4x4 pixels.

Input tiles, kernels and output tiles each have a linear transform to some points, where the
convolution is a matrix product. Its two gradients are the other two products of the same three.
A tile takes 36 products at stride 1 and 81 at stride 2, where the direct way takes 144.
"""

import math
import threading
from functools import cache
from itertools import product

import einops
import torch
from torch import Tensor

LEAST_TILES, TILE_VALUES = 256, 2**16  # Enough for efficient products, and few for the cache.
_NODES = (1, 0, -1, 2, -0.5)  # With infinity. The first reaches every pixel with a weight of 1.
_kept = threading.local()

Stripe = tuple[slice, int, int]  # Some images, and the top and the bottom of some output rows.


def convolve(
    x: Tensor, weight: Tensor, stride: int, padding: int, bias: Tensor | None = None
) -> Tensor:
    """The result's sides must be multiples of 4."""
    return _convolve(x, _kernels(weight, _transforms(stride)[1]).mT, stride, padding, bias)


def _convolve(x: Tensor, kernels: Tensor, stride: int, padding: int, bias: Tensor | None) -> Tensor:
    height, width = ((side + 2 * padding - 3) // stride + 1 for side in x.shape[2:])
    result = _empty(x, kernels.shape[2], height, width)
    work = _Workspace(result, x.shape[1], stride)
    for stripe in work.stripes:
        products = work.multiply(work.spread_input(x, stripe, padding), kernels)
        if bias is not None:
            products[0] += bias
        work.squares(result, stripe).copy_(work.transform(work.to_pixels, products))
    return result


def input_gradient(weight: Tensor, gradient: Tensor, stride: int, padding: int) -> Tensor:
    """Also the transposed convolution. Only stride 1 may have padding."""
    if padding:
        return _convolve(gradient, _kernels(weight, _transforms(1)[1].flip(1)), 1, 1, None)
    inputs, step = weight.shape[1], 4 * stride
    result = _empty(gradient, inputs, *(stride * (side - 1) + 3 for side in gradient.shape[2:]))
    result[:, :, stride - 3 :], result[..., stride - 3 :] = 0, 0
    work = _Workspace(gradient, inputs, stride)
    kernels = _kernels(weight, work.to_kernels)
    for stripe in reversed(work.stripes):  # Each tile's far edges lie on tiles already written.
        products = work.multiply(work.spread_output(gradient, stripe), kernels)
        tiles = work.transform(work.to_tiles.T, products)
        images, top, bottom = stripe
        rows = result[images, :, stride * top : stride * (bottom - 1) + 3]
        windows = _windows(rows, len(tiles), step)
        body, *edges = product((slice(step), slice(step, None)), repeat=2)
        windows[body].copy_(tiles[body])
        for edge in edges:
            windows[edge].add_(tiles[edge])
    return result


def weight_gradient(x: Tensor, gradient: Tensor, stride: int, padding: int) -> Tensor:
    outputs, inputs = gradient.shape[1], x.shape[1]
    first, second = (_Workspace(gradient, inputs, stride, name) for name in ("tiles", "more"))
    sums = _scratch("kernels", len(first.to_kernels), outputs, inputs)
    for index, stripe in enumerate(first.stripes):
        tiles = first.spread_input(x, stripe, padding)
        sums.baddbmm_(second.spread_output(gradient, stripe).mT, tiles, beta=min(index, 1))
    taps = torch.bmm(first.to_kernels.T.expand(outputs, -1, -1), sums.transpose(0, 1))
    return taps.unflatten(1, (3, 3)).permute(0, 3, 1, 2)


def _kernels(weight: Tensor, matrix: Tensor) -> Tensor:
    """Return [points, outputs, inputs]."""
    if weight.stride(0) == 1 != weight.stride(1):
        return _kernels(weight.transpose(0, 1), matrix).mT
    result = _scratch("kernels", len(weight), len(matrix), weight.shape[1])
    torch.bmm(matrix.expand(len(weight), -1, -1), weight.flatten(2).mT, out=result)
    return result.transpose(0, 1)


@cache
@torch.inference_mode(False)
def _transforms(stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrices of a line of input, of a whole kernel, and of a line of output."""
    taps = 4 - stride  # At stride 2, the outer taps meet the even pixels alone.

    def powers(count: int) -> Tensor:
        nodes = torch.tensor(_NODES[: taps + 2], dtype=torch.float64, device="cpu")
        finite = torch.vander(nodes, count, increasing=True)
        return torch.cat([finite, torch.eye(count, device="cpu")[-1:]])

    tiles, kernels, pixels = powers(taps + 3).inverse().T, powers(taps), powers(4).T
    if stride == 2:  # The middle tap meets each odd pixel once, in a product of its own.
        one = torch.eye(4, device="cpu")
        tiles = torch.block_diag(tiles, one)[:, [0, 5, 1, 6, 2, 7, 3, 8, 4]]
        kernels = torch.block_diag(kernels, one.sum(1, keepdim=True))[:, [0, 2, 1]]
        pixels = torch.cat([pixels, one], dim=1)
    return tiles.float(), torch.kron(*[kernels.contiguous()] * 2).float(), pixels.float()


class _Workspace:
    """Cuts an output into stripes: some rows of tiles of one image, or several whole images.

    Every stage of every stripe takes turns in two buffers.
    """

    def __init__(self, output: Tensor, inputs: int, stride: int, name: str = "tiles") -> None:
        self.stride = stride
        self.to_tiles, self.to_kernels, self.to_pixels = _transforms(stride)
        batch, outputs, height, width = output.shape
        channels, columns = max(inputs, outputs), width // 4
        most = max(LEAST_TILES, TILE_VALUES // channels)
        rows = _largest_divisor(height // 4, most // columns)
        together = _largest_divisor(batch, most // (rows * columns))
        self.tiles = (together, rows, columns)
        self.stripes: list[Stripe] = [
            (slice(first, first + together), top, top + 4 * rows)
            for first, top in product(range(0, batch, together), range(0, height, 4 * rows))
        ]
        size = len(self.to_kernels) * math.prod(self.tiles) * channels
        self.buffers = list(_scratch(name, 2, size))

    def spread_input(self, x: Tensor, stripe: Stripe, padding: int) -> Tensor:
        images, top, bottom = stripe
        start, end = self.stride * top - padding, self.stride * (bottom - 1) + 3 - padding
        rows = x[images, :, max(0, start) : end]
        if padding:
            padded = self._next(len(rows), end - start, x.shape[3] + 2, x.shape[1])
            padded[:, :: end - start - 1], padded[:, :, :: x.shape[3] + 1] = 0, 0
            padded = padded.permute(0, 3, 1, 2)
            padded[..., 1:-1].narrow(2, int(start < 0), rows.shape[2]).copy_(rows)
            rows = padded
        return self._spread(self.to_tiles, _windows(rows, len(self.to_tiles), 4 * self.stride))

    def spread_output(self, y: Tensor, stripe: Stripe) -> Tensor:
        return self._spread(self.to_pixels.T, self.squares(y, stripe))

    def squares(self, y: Tensor, stripe: Stripe) -> Tensor:
        images, top, bottom = stripe
        return _windows(y[images, :, top:bottom], 4, 4)

    def multiply(self, spread: Tensor, kernels: Tensor) -> Tensor:
        return torch.bmm(spread, kernels, out=self._next(*spread.shape[:2], kernels.shape[2]))

    def transform(self, matrix: Tensor, points: Tensor) -> Tensor:
        """Apply a matrix down and across each tile, and return [y, x, *tiles, channels].

        Each pass moves its axis next to the channels, as many small products run fastest.
        """
        (after, before), channels = matrix.shape, points.shape[-1]
        for _ in range(2):
            lines = points.view(before, -1, channels).transpose(0, 1)
            points = self._next(len(lines), after, channels)
            torch.bmm(matrix.expand(len(lines), -1, -1), lines, out=points)
        return points.view(*self.tiles, after, after, channels).movedim((3, 4), (0, 1))

    def _spread(self, matrix: Tensor, windows: Tensor) -> Tensor:
        (after, before), channels = matrix.shape, windows.shape[-1]
        tiles = windows.movedim((0, 1), (3, 4))
        points = self._next(*tiles.shape).copy_(tiles)
        for rest in (before * channels, channels):
            lines = points.view(-1, before, rest)
            points = self._next(len(lines), after, rest)
            torch.bmm(matrix.expand(len(lines), -1, -1), lines, out=points)
        return points.view(-1, after**2, channels).transpose(0, 1)

    def _next(self, *shape: int) -> Tensor:
        self.buffers.reverse()
        return self.buffers[0][: math.prod(shape)].view(*shape)


def _scratch(name: str, *shape: int) -> Tensor:
    """Return memory that each thread keeps between calls, since fresh memory is slow to touch."""
    kept, size = vars(_kept), math.prod(shape)
    if len(kept.get(name, ())) < size:
        with torch.inference_mode(False):
            kept[name] = torch.empty(size, dtype=torch.float32, device="cpu")
    return kept[name][:size].view(shape)


def _largest_divisor(number: int, most: int) -> int:
    return next(each for each in range(max(1, min(number, most)), 0, -1) if number % each == 0)


def _windows(images: Tensor, side: int, step: int) -> Tensor:
    windows = images.unfold(2, side, step).unfold(3, side, step)
    return einops.rearrange(windows, "n channel row column y x -> y x n row column channel")


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(
        len(like), *shape, dtype=like.dtype, memory_format=torch.channels_last, device=like.device
    )
