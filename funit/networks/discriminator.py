"""The patch discriminator: one trunk, and one real-or-fake task for each source class."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from funit.networks.layers import Conv, channels_last, padded
from leftmod.models.config import Depth, Size
from leftmod.utils.devices import poolable

MAX_WIDTH = 1024
SLOPE = 0.2


@dataclass(frozen=True)
class DiscriminatorConfig:
    classes: Size
    width: Size = 64
    levels: Depth = 5  # Each has two residual blocks, and half the size of the one before.


class Verdict(NamedTuple):
    logits: Tensor  # [b, h, w]: how real each patch looks, for the image's class.
    features: Tensor  # [b, channels, h, w]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList([Conv(inputs, inputs, 3), last := Conv(inputs, outputs, 3)])
        self.shortcut = None if inputs == outputs else Conv(inputs, outputs, 1, bias=False)
        with torch.no_grad():  # With no norm anywhere, each block would double the variance.
            last.weight.mul_(0.3)

    def forward(self, x: Tensor) -> Tensor:
        active = F.leaky_relu(x, SLOPE)
        y = self.convs[1](F.leaky_relu_(self.convs[0](active), SLOPE))
        # The official weights were trained with the activation on the plain shortcut too.
        return y.add_(active if self.shortcut is None else self.shortcut(x))


class Discriminator(nn.Module):
    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.stem, self.blocks = Conv(3, width, 7), nn.ModuleList()
        for _ in range(config.levels):
            wider = min(2 * width, MAX_WIDTH)
            self.blocks += [Block(width, width), Block(width, wider)]
            width = wider
        self.heads = nn.Linear(width, config.classes)

    def forward(self, images: Tensor, labels: Tensor) -> Verdict:
        x = self.stem(channels_last(images))
        for index, block in enumerate(self.blocks):
            if index and index % 2 == 0:
                x = F.avg_pool2d(poolable(padded(x, (1, 1, 1, 1))), 3, stride=2)
            x = block(x)
        features = F.leaky_relu(x, SLOPE).float()
        logits = (features * self.heads.weight[labels, :, None, None]).sum(1)
        return Verdict(logits + self.heads.bias[labels, None, None], features)
