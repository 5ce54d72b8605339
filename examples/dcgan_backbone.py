"""A plain DCGAN (Radford et al., 2016), and the few lines that make it a backbone.

A package offers it to the commands with this in its pyproject.toml:

    [project.entry-points."leftmod.backbones"]
    dcgan = "dcgan_backbone:DCGAN"
"""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn

import leftmod
from leftmod.settings import PretrainSettings


@dataclass(frozen=True)
class Config:
    widths: tuple[int, ...]  # Channels at 4, 8, 16... pixels, up to half the image's size.
    z_dim: int


class Generator(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.Sequential(nn.ConvTranspose2d(config.z_dim, config.widths[0], 4))
        for inputs, outputs in pairwise([*config.widths, 3]):
            self.layers.extend([nn.BatchNorm2d(inputs), nn.ReLU()])
            self.layers.append(nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1))

    def forward(self, z: Tensor) -> Tensor:
        """Latents [batch, z_dim, 1, 1] -> images."""
        return self.layers(z).tanh()


class Discriminator(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.layers = config, nn.Sequential()
        for inputs, outputs in pairwise([3, *config.widths[::-1]]):
            self.layers.extend([nn.Conv2d(inputs, outputs, 4, 2, padding=1), nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(config.widths[0], 1, 4))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images).flatten(1)


class DCGAN(leftmod.Backbone):
    generator_type, discriminator_type = Generator, Discriminator

    def build(self, settings: PretrainSettings) -> tuple[Generator, Discriminator]:
        config = Config(settings.widths(settings.width)[:-1], settings.z_dim)
        return Generator(config), Discriminator(config)
