"""Differentiable augmentation (Zhao et al., 2020). Images are [batch, 3, h, w] in [-1, 1].

A discriminator sees real and generated images through the same random changes, so it cannot learn
a small set by heart, and the generator does not learn to draw the changes.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from leftmod.utils import rng

MAX_SHIFT = 1 / 8  # Of the side.


def augment(images: Tensor, colour: float = 1.0, cutout: float = 0.5) -> Tensor:
    """Change each image's colours with the strength `colour`, shift it, and blank a square of it.

    `cutout` is the square's side, as a share of the image's.
    """
    images = _shifted(_recoloured(images.float(), colour) if colour else images.float())
    return _cut_out(images, cutout) if cutout else images


def mirrored_at_random(images: Tensor) -> Tensor:
    return torch.where(_uniform(images) < 0.5, images.flip(3), images)


def _uniform(images: Tensor) -> Tensor:
    """Draw one number in [0, 1) for each image, as [batch, 1, 1, 1]."""
    return rng.rand(len(images), 1, 1, 1, device=images.device)


def _recoloured(images: Tensor, strength: float) -> Tensor:
    """Vary the saturation, the contrast and the brightness."""
    saturation, contrast, brightness = (strength * (_uniform(images) - 0.5) for _ in range(3))
    grey = images.mean(1, keepdim=True)
    images = images + 2 * saturation * (images - grey)
    return images + contrast * (images - grey.mean((2, 3), keepdim=True)) + brightness


def _shifted(images: Tensor) -> Tensor:
    """Move each image by whole pixels, and fill what is uncovered with grey."""
    for axis in (2, 3):
        side = images.shape[axis]
        most = round(side * MAX_SHIFT)
        positions = torch.arange(side, device=images.device).view(-1, *[1] * (3 - axis))
        sources = positions + (_uniform(images) * (2 * most + 1)).long()
        padded = F.pad(images, (0, 0) * (3 - axis) + (most, most))
        images = padded.gather(axis, sources.expand_as(images))
    return images


def _cut_out(images: Tensor, share: float) -> Tensor:
    rows, columns = (torch.linspace(0, 1, side, device=images.device) for side in images.shape[2:])
    across, down = ((each - _uniform(images)).abs() for each in (columns, rows[:, None]))
    return images * (across.maximum(down) >= share / 2)
