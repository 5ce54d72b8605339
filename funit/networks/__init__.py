"""The translator and its discriminator (Liu et al., 2019)."""

from funit.networks.discriminator import Discriminator, DiscriminatorConfig
from funit.networks.translator import Translator, TranslatorConfig

__all__ = ["Discriminator", "DiscriminatorConfig", "Translator", "TranslatorConfig"]
