"""Judging an image patch by patch, from a discriminator's inner feature maps."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.foreign import ForeignDiscriminator
from leftmod.models.pixels import to_native
from leftmod.models.stylegan2 import Discriminator
from leftmod.models.stylegan2.layers import Conv

Trunk = Discriminator | ForeignDiscriminator


def taps_from_32(trunk: Trunk) -> range:
    """Return the index of one feature map of each size, from 32x32 down.

    LFS-GAN reads the first of them at 256 px. A head on it sees about a quarter of the image's
    side at every resolution.
    """
    sides = [side for _, side in trunk.map_shapes]
    first = next((index for index, side in enumerate(sides) if side <= 32), len(sides) - 1)
    return range(first, len(sides), trunk.maps_per_size)


def trunk_input(trunk: Trunk, images: Tensor) -> Tensor:
    """Convert images from the standard scale to the size and the scale that a trunk takes."""
    if images.shape[2:] != trunk.size:  # A new trunk, for a generator of an odd size.
        images = F.interpolate(images, trunk.size, mode="bilinear")
    return to_native(trunk, images)


def tapped(trunk: Trunk, images: Tensor, taps: Sequence[int]) -> list[Tensor]:
    """Return a trunk's maps at the ascending `taps`. It runs only as far as needed."""
    maps = list(islice(trunk.features(trunk_input(trunk, images)), taps[-1] + 1))
    return [maps[tap] for tap in taps]


class PatchDiscriminator(nn.Module):
    """A conv head on each of the maps `taps` of a trunk. Images are in the standard scale."""

    def __init__(self, trunk: Trunk, taps: Sequence[int]) -> None:
        super().__init__()
        self.trunk, self.taps = trunk, sorted(taps)
        self.heads = nn.ModuleList(Conv(trunk.map_shapes[tap][0], 1, 3) for tap in self.taps)

    def forward(self, images: Tensor) -> Tensor:
        """Images [batch, 3, h, w] -> logits [batch, heads, h', w'].

        Coarser maps are enlarged to the finest, so that each head counts alike in a mean.
        """
        maps = self.maps(images)
        return torch.cat([F.interpolate(logits, maps[0].shape[2:]) for logits in maps], dim=1)

    def maps(self, images: Tensor) -> list[Tensor]:
        """Return each head's logits [batch, 1, h', w']."""
        features = tapped(self.trunk, images, self.taps)
        return [head(x) for x, head in zip(features, self.heads, strict=True)]

    def whole(self, images: Tensor) -> Tensor:
        """Return the trunk's own logits. To a trunk with classes, the new domain is class 0."""
        labels = images.new_zeros(len(images), dtype=torch.long) if self.trunk.classes else None
        return self.trunk(trunk_input(self.trunk, images), labels)
