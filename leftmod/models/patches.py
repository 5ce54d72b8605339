"""Judging an image patch by patch, from a discriminator's inner feature maps."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.stylegan2 import Discriminator
from leftmod.models.stylegan2.layers import Conv


def paper_tap(discriminator: Discriminator) -> int:
    """Return the index of the first 32x32 feature map, or of the very first below 64 px.

    LFS-GAN reads this map at 256 px. A head on it sees about a quarter of the image's side at
    every resolution.
    """
    halvings = discriminator.resolution.bit_length() - 6
    return max(0, 2 * halvings - 1)


class PatchDiscriminator(nn.Module):
    """A conv head on each of the maps `taps` of `Discriminator.features`."""

    def __init__(self, trunk: Discriminator, taps: Sequence[int], *, activate: bool = True) -> None:
        super().__init__()
        self.trunk, self.taps = trunk, sorted(taps)
        widths = trunk.config.widths[::-1]
        self.heads = nn.ModuleList(
            Conv(widths[(tap + 1) // 2], 1, 3, activate=activate) for tap in self.taps
        )

    def forward(self, images: Tensor) -> Tensor:
        """Images [batch, 3, h, w] -> logits [batch, heads, h', w'].

        Coarser maps are enlarged to the finest, so that each head counts alike in a mean.
        """
        maps = self.maps(images)
        return torch.cat([F.interpolate(logits, maps[0].shape[2:]) for logits in maps], dim=1)

    def maps(self, images: Tensor) -> list[Tensor]:
        """Return each head's logits [batch, 1, h', w']. The trunk runs only as far as needed."""
        features = list(islice(self.trunk.features(images), self.taps[-1] + 1))
        return [head(features[tap]) for tap, head in zip(self.taps, self.heads, strict=True)]
