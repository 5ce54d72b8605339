"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), in a quarter of the products.

torch's float32 CPU kernel is direct, and already runs near the processor's peak, so fewer
products are the only way to go faster. The result differs by rounding, about 1e-5 of its size.
"""

import math

import einops
import torch
from torch import Tensor
from torch.nn import functional as F

TILES_AT_ONCE = 256  # Enough for efficient products, and few enough to stay in the cache.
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


def conv_same(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` for a 3x3 weight, by whichever way is faster."""
    batch, channels, height, width = x.shape
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled()
    tiled = plain and height % 4 == width % 4 == 0 and not torch.compiler.is_compiling()
    if tiled and channels >= 128 and height >= 32 and batch * height * width >= 64**2:
        return _winograd(x, weight, bias)
    return F.conv2d(x, weight, bias, padding=1)


def _winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    to_tiles, to_kernels, to_pixels = (
        torch.kron(*[x.new_tensor(matrix)] * 2) for matrix in (_INPUT, _KERNEL, _OUTPUT)
    )
    (batch, inputs, height, width), outputs = x.shape, len(weight)
    taps = einops.rearrange(weight, "o i y x -> (y x) (o i)")
    kernels = (to_kernels @ taps).view(36, outputs, inputs).mT
    columns = width // 4
    rows = math.gcd(height // 4, max(1, TILES_AT_ONCE // columns))  # Of tiles, in one stripe.
    # Every stage of every stripe takes turns in two buffers: fresh memory is slow to touch.
    count = rows * columns
    even, odd = (x.new_empty(36 * count * max(inputs, outputs)) for _ in range(2))
    tiles, spread = (buffer[: 36 * count * inputs].view(36, -1) for buffer in (even, odd))
    products = even[: 36 * count * outputs].view(36, count, outputs)
    pixels = odd[: 16 * count * outputs].view(16, -1)

    result = x.new_empty(batch, height, width, outputs)
    for image, out in zip(x.permute(0, 2, 3, 1), result, strict=True):
        for top in range(0, height, 4 * rows):
            bottom = top + 4 * rows
            padding = (0, 0, 1, 1, int(top == 0), int(bottom == height))
            windows = (
                F.pad(image[max(0, top - 1) : bottom + 1], padding).unfold(0, 6, 4).unfold(1, 6, 4)
            )
            tiles.view(6, 6, rows, columns, -1).copy_(
                einops.rearrange(windows, "r c i y x -> y x r c i")
            )
            torch.mm(to_tiles, tiles, out=spread)
            torch.bmm(spread.view(36, -1, inputs), kernels, out=products)
            if bias is not None:
                products[7] += bias  # The one product that reaches every pixel with weight 1.
            torch.mm(to_pixels, products.flatten(1), out=pixels)
            out[top:bottom].view(rows, 4, columns, 4, -1).copy_(
                einops.rearrange(pixels.view(4, 4, rows, columns, -1), "y x r c o -> r y c x o")
            )
    return result.permute(0, 3, 1, 2)
