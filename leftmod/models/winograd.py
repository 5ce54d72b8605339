"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), in a quarter of the products.

torch's float32 CPU kernel is direct, and already runs near the processor's peak, so fewer
products are the only way to go faster. The result differs by rounding, about 1e-5 of its size.
"""

import math
from collections.abc import Iterable

import einops
import torch
from torch import Tensor
from torch.nn import functional as F

TILES_AT_ONCE = 256  # Enough for efficient products, and few enough to stay in the cache.
KERNELS_AT_ONCE = 2**15  # Likewise.
LEAST_CHANNELS, LEAST_PIXELS = 128, 512  # With fewer, the transforms cost more than they save.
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


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1) -> Tensor:
    """`F.conv2d` for a 3x3 weight and a padding of 0 or 1, by whichever way is faster."""
    height, width = (side + 2 * padding - 2 for side in x.shape[2:])
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    plain = plain and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    tiled = plain and height % 4 == width % 4 == 0
    if tiled and x.shape[1] >= LEAST_CHANNELS and len(x) * height * width >= LEAST_PIXELS:
        return _winograd(x, weight, bias, padding)
    return F.conv2d(x, weight, bias, padding=padding)


def _winograd(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    to_tiles, to_kernels, to_pixels = (
        torch.kron(*[x.new_tensor(matrix)] * 2) for matrix in (_INPUT, _KERNEL, _OUTPUT)
    )
    (batch, inputs), outputs = x.shape[:2], len(weight)
    height, width = (side + 2 * padding - 2 for side in x.shape[2:])
    # A stripe is some rows of tiles of one image, or several whole images.
    columns = width // 4
    rows = math.gcd(height // 4, max(1, TILES_AT_ONCE // columns))
    together = math.gcd(batch, max(1, TILES_AT_ONCE // (rows * columns)))
    kernels: Iterable[Tensor] = (
        (to_kernels @ part.flatten(2).flatten(0, 1).T).view(36, -1, inputs).mT
        for part in weight.split(max(1, KERNELS_AT_ONCE // inputs))
    )
    if together * rows * 4 < batch * height:  # Otherwise each is used while it is in the cache.
        kernels = list(kernels)
    # Every stage of every stripe takes turns in two buffers: fresh memory is slow to touch.
    count = together * rows * columns
    even, odd = (x.new_empty(36 * count * max(inputs, outputs)) for _ in range(2))
    tiles, spread = (buffer[: 36 * count * inputs].view(36, -1) for buffer in (even, odd))
    products = even[: 36 * count * outputs].view(36, count, outputs)
    pixels = odd[: 16 * count * outputs].view(16, -1)

    result = x.new_empty(batch, height, width, outputs)
    for images, out in zip(
        x.permute(0, 2, 3, 1).split(together), result.split(together), strict=True
    ):
        for top in range(0, height, 4 * rows):
            bottom = top + 4 * rows
            stripe = images[:, max(0, top - padding) : bottom + 2 - padding]
            if padding:
                stripe = F.pad(stripe, (0, 0, 1, 1, int(top == 0), int(bottom == height)))
            tiles.view(6, 6, together, rows, columns, -1).copy_(
                einops.rearrange(
                    stripe.unfold(1, 6, 4).unfold(2, 6, 4), "n r c i y x -> y x n r c i"
                )
            )
            torch.mm(to_tiles, tiles, out=spread)
            start = 0
            for part in kernels:
                end = start + part.shape[2]
                torch.bmm(spread.view(36, -1, inputs), part, out=products[..., start:end])
                start = end
            if bias is not None:
                products[7] += bias  # The one product that reaches every pixel with weight 1.
            torch.mm(to_pixels, products.flatten(1), out=pixels)
            squares = pixels.view(4, 4, together, rows, columns, -1)
            out[:, top:bottom].view(together, rows, 4, columns, 4, -1).copy_(
                einops.rearrange(squares, "y x n r c o -> n r y c x o")
            )
    return result.permute(0, 3, 1, 2)
