"""StyleSwin (Zhang et al., 2022) in plain PyTorch."""

from leftmod.models.styleswin.discriminator import WaveletDiscriminator
from leftmod.models.styleswin.generator import SwinConfig, SwinGenerator

__all__ = ["SwinConfig", "SwinGenerator", "WaveletDiscriminator"]
