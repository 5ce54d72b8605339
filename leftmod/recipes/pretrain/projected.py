"""A discriminator on frozen pretrained features, after Projected GANs (Sauer et al., 2021)."""

import logging
from itertools import islice

import torch
from torch import Tensor, nn

from leftmod.images import to_float
from leftmod.metrics import resnet
from leftmod.training.processes import together

logger = logging.getLogger("leftmod")
WIDTH = 128
STRIDES = [(2, 2), (2,), (1,)]  # For each stage, so that every head ends at the last map's size.
MEASURED = 128  # Real images, on which each channel's mean and spread are measured.


def pretrained_network(wanted: bool | None) -> resnet.ResNet18 | None:
    """Return ResNet-18 if it is wanted, or with `None`, if every process can download it."""
    if wanted is False:
        return None
    try:
        with together():
            return resnet.ResNet18()
    except OSError as error:
        problem = f"Cannot download {resnet.REPO} (47 MB), whose features guide training: {error}"
        if wanted:
            raise OSError(f"{problem} Pass --no-projected to do without it.") from error
        logger.warning("%s Training goes on without it.", problem)
        return None


class Head(nn.Module):
    """Judges the patches of one feature map, after standardising it as `real` [n, c, h, w] asks."""

    mean: Tensor
    scale: Tensor

    def __init__(self, real: Tensor, strides: tuple[int, ...], outputs: int = 1) -> None:
        super().__init__()
        spread, mean = torch.std_mean(real, (0, 2, 3), keepdim=True)
        self.register_buffer("mean", mean)
        self.register_buffer("scale", 1 / (spread + 0.1 * real.std() + 1e-6))
        widths = [min(WIDTH, real.shape[1]), *[WIDTH] * len(strides)]
        self.layers = nn.Sequential(nn.Conv2d(real.shape[1], widths[0], 1))
        for inputs, stride in zip(widths, strides, strict=False):
            conv = nn.Conv2d(inputs, WIDTH, 3, stride, padding=1)
            self.layers.extend([conv, nn.GroupNorm(16, WIDTH), nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(WIDTH, outputs, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.mean) * self.scale).flatten(1)


class ProjectedDiscriminator(nn.Module):
    """Images [batch, 3, h, w] in [-1, 1] -> logits [batch, patches]. Only its heads learn.

    It needs no gradient penalty, since the frozen network and the heads' norms keep it smooth.
    """

    def __init__(self, network: resnet.ResNet18, real: Tensor) -> None:
        """`real` holds uint8 images of the target domain."""
        super().__init__()
        self.network = network
        sample = to_float(real[:: max(1, len(real) // MEASURED)])
        with torch.no_grad():
            maps = zip(*(self._maps(part) for part in sample.split(16)), strict=True)
        self.heads = nn.ModuleList(map(Head, map(torch.cat, maps), STRIDES))

    def forward(self, images: Tensor) -> Tensor:
        pairs = zip(self.heads, self._maps(images), strict=True)
        return torch.cat([head(x) for head, x in pairs], dim=1)

    def _maps(self, images: Tensor) -> list[Tensor]:
        return list(islice(self.network.stages(images), len(STRIDES)))
