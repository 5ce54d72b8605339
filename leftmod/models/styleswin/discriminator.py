"""The wavelet discriminator, which sees the Haar bands of the image at every scale."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

import einops
import torch
from torch import Tensor, nn

from leftmod.models.pixels import IMAGENET
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig
from leftmod.models.stylegan2.discriminator import Block
from leftmod.models.stylegan2.layers import Conv
from leftmod.models.stylegan2.resample import blur, channels_last


def haar(images: Tensor) -> Tensor:
    """[batch, 3, h, w] -> [batch, 12, h / 2, w / 2]"""
    a, b, c, d = einops.rearrange(images, "n c (h y) (w x) -> (y x) n c h w", y=2, x=2)
    bands = [a + b + c + d, a + b - c - d, a - b + c - d, a - b - c + d]
    return channels_last(torch.cat(bands, dim=1) / 2)


class WaveletDiscriminator(Discriminator):
    """StyleGAN2's discriminator from half size down, with bands in place of shortcuts."""

    pixel_scale = IMAGENET

    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__(replace(config, residual=False))
        self.resolution *= 2
        del self.from_rgb
        self.from_bands = nn.ModuleList(Conv(12, width, 1) for width in config.widths[::-1])

    def features(self, images: Tensor) -> Iterator[Tensor]:
        first, *others = self.from_bands
        x = first(haar(images))
        for block, from_bands in zip(cast(Iterable[Block], self.blocks), others, strict=True):
            yield (x := block.conv(x))
            yield (x := block.down(x))
            images = blur(images, padding=1, stride=2)
            x = x + from_bands(haar(images))
        yield x
