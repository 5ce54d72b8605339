"""The losses that hold a figure's shape while its style changes. Images are [n, 3, h, w]."""

import torch
from torch import Tensor
from torch.nn import functional as F

from leftmod.utils.devices import poolable

COMPARED_AT = 64  # Pixels a side.
FLAT = 0.003  # A window whose variance is below this has no line in it.
MASS_SHARE = 0.25
FLAT_RANGE = 0.15  # Of the values in a window of 5x5 pixels.


def shrunk(images: Tensor) -> Tensor:
    """Return images at the size at which they are compared, whatever the base's size."""
    if images.shape[2] <= COMPARED_AT:
        return images.float()
    return F.adaptive_avg_pool2d(poolable(images.float()), COMPARED_AT)


def structure_loss(images: Tensor, guides: Tensor) -> Tensor:
    """Ask for strokes, and masses such as hair, where the guides have them, in any contrast."""
    pair = torch.cat([shrunk(x).mean(1, keepdim=True) for x in (images, guides)], dim=1)
    strokes, masses = (
        _correlation(pair),
        _correlation(F.avg_pool2d(poolable(pair), 4, ceil_mode=True)),
    )
    return 1 - strokes.lerp(masses, MASS_SHARE)


def flatness(images: Tensor) -> Tensor:
    """Return [n, 1, h, w]: 1 in areas of one colour, falling to 0 near any line or texture."""
    high, low = (F.max_pool2d(sign * shrunk(images), 5, 1, 2) for sign in (1, -1))
    return (1 - (high + low).mean(1, keepdim=True) / FLAT_RANGE).clamp(min=0)


def smoothness_loss(images: Tensor, guides: Tensor) -> Tensor:
    """Return the total variation where the guides are flat, in which the faintest stain counts."""
    images, flat = shrunk(images), flatness(guides)
    down, across = images.diff(dim=2).abs(), images.diff(dim=3).abs()
    return (down * flat[:, :, 1:]).mean() + (across * flat[..., 1:]).mean()


def _correlation(pair: Tensor) -> Tensor:
    """Return the mean correlation of two channels within 7x7 windows: SSIM's structure term."""
    a, b = pair.split(1, dim=1)
    moments = F.pad(torch.cat([a, b, a * a, b * b, a * b], dim=1), (3, 3, 3, 3), mode="replicate")
    a, b, aa, bb, ab = F.avg_pool2d(poolable(moments), 7, stride=2).unbind(1)
    spreads = (aa - a * a + FLAT) * (bb - b * b + FLAT)
    return ((ab - a * b + FLAT) * spreads.rsqrt()).mean()
