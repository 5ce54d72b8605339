"""StyleGAN2 (Karras et al., 2020) in plain PyTorch."""

from leftmod.models.stylegan2.discriminator import Discriminator, DiscriminatorConfig
from leftmod.models.stylegan2.generator import Generator, GeneratorConfig

__all__ = ["Discriminator", "DiscriminatorConfig", "Generator", "GeneratorConfig"]
