"""The discriminator, whose inner feature maps also serve to judge patches."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import einops
import torch
from torch import Tensor, nn

from leftmod.models.config import Depth, Size, Sizes
from leftmod.models.stylegan2.layers import EPSILON, Conv, Dense, Mapping
from leftmod.models.stylegan2.resample import channels_last


@dataclass(frozen=True, kw_only=True)
class DiscriminatorConfig:
    widths: Sizes  # Channels at 4, 8, 16... pixels.
    classes: Size = 0
    residual: bool = True
    stddev_group: Size = 4
    clamp: float | None = None
    mapping_depth: Depth = 8  # Of the labels.


class Block(nn.Module):
    """Two convolutions, the second of which halves the size, and perhaps a shortcut."""

    def __init__(self, inputs: int, outputs: int, config: DiscriminatorConfig) -> None:
        super().__init__()
        self.conv = Conv(inputs, inputs, 3, clamp=config.clamp)
        self.down = Conv(inputs, outputs, 3, down=True, clamp=config.clamp)
        self.shortcut = (
            Conv(inputs, outputs, 1, down=True, activate=False) if config.residual else None
        )

    def join(self, x: Tensor, branch: Tensor) -> Tensor:
        return branch if self.shortcut is None else self.shortcut(x).add_(branch).mul_(0.5**0.5)


def with_batch_stddev(x: Tensor, group: int) -> Tensor:
    """Append a channel with the spread among groups of images: [b, c, h, w] -> [b, c + 1, h, w].

    A batch that `group` does not divide takes the next larger size that does.
    """
    batch = len(x)
    group = next(size for size in range(min(group, batch), batch + 1) if batch % size == 0)
    members = einops.rearrange(x.float(), "(g n) c h w -> g n (c h w)", g=group)
    spread = ((members - members.mean(0)).square().mean(0) + EPSILON).sqrt().mean(1)
    channel = einops.repeat(spread, "n -> (g n) 1 h w", g=group, h=x.shape[2], w=x.shape[3])
    return channels_last(torch.cat([x, channel.to(x.dtype)], dim=1))


class Discriminator(nn.Module):
    maps_per_size = 2

    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__()
        self.config = config
        self.resolution = 2 << len(config.widths)
        widths, last = config.widths[::-1], config.widths[0]
        self.from_rgb = Conv(3, widths[0], 1, clamp=config.clamp)
        self.blocks = nn.ModuleList(Block(*sides, config) for sides in pairwise(widths))
        self.conv = Conv(last + 1, last, 3, clamp=config.clamp)
        self.dense = Dense(last * 16, last, activate=True)
        self.out = Dense(last, last if config.classes else 1)
        classes = config.classes
        self.mapping = Mapping(0, classes, last, config.mapping_depth) if classes else None

    @property
    def classes(self) -> int:
        return self.config.classes

    @property
    def size(self) -> tuple[int, int]:
        return self.resolution, self.resolution

    @property
    def map_shapes(self) -> list[tuple[int, int]]:
        """The channels and the side of each map that a block gives to `features`."""
        levels = [(width, 4 << level) for level, width in enumerate(self.config.widths)]
        return [shape for pair in pairwise(levels[::-1]) for shape in pair]

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """Images [batch, 3, h, w] and class indices [batch] -> logits [batch, 1]."""
        for x in self.features(images):  # noqa: B007 (only the last map is wanted)
            pass
        return self.head(x, labels)

    def features(self, images: Tensor) -> Iterator[Tensor]:
        """Yield each block's two activations, before its shortcut, and then the last block's sum.

        Nothing is computed beyond the last map that the caller takes.
        """
        x = self.from_rgb(channels_last(images))
        for block in cast(Iterable[Block], self.blocks):
            yield (branch := block.conv(x))
            yield (branch := block.down(branch))
            x = block.join(x, branch)
        yield x

    def head(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """The last of `features` [batch, channels, 4, 4] -> logits [batch, 1]."""
        x = self.conv(with_batch_stddev(x, self.config.stddev_group))
        x = self.out(self.dense(x.flatten(1)))
        if self.mapping is None:
            return x
        code = self.mapping(x.new_empty(len(x), 0, dtype=self.conv.weight.dtype), labels)
        return (x * code).sum(1, keepdim=True) / math.sqrt(x.shape[1])
