"""StyleGAN2, from NVIDIA's pickles, rosinality's checkpoints and our folders."""

from collections.abc import Mapping
from types import ModuleType
from typing import ClassVar, cast

from torch import nn

from leftmod.backbones.base import Backbone, Writer
from leftmod.formats import nvidia, rosinality
from leftmod.formats.rosinality import write_rosinality
from leftmod.formats.source import Source
from leftmod.inference.view import GeneratorView
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator, GeneratorConfig
from leftmod.settings import PretrainSettings


class StyleGAN2(Backbone):
    generator_type, discriminator_type = Generator, Discriminator
    fine_tuning_rate = 0.002
    writers: ClassVar[Mapping[str, Writer]] = {"rosinality": write_rosinality, **Backbone.writers}

    def recognises(self, source: Source) -> bool:
        return super().recognises(source) or _reader(source) is not None

    def read_generator(self, source: Source) -> nn.Module:
        reader = _reader(source)
        return reader.read_generator(source) if reader else super().read_generator(source)

    def read_discriminator(self, source: Source) -> nn.Module:
        reader = _reader(source)
        return reader.read_discriminator(source) if reader else super().read_discriminator(source)

    def new_discriminator(self, view: GeneratorView) -> Discriminator:
        return Discriminator(DiscriminatorConfig(widths=cast(Generator, view.model).config.widths))

    def build(self, settings: PretrainSettings) -> tuple[Generator, Discriminator]:
        """The discriminator is two thirds as wide as the generator, which makes it as costly."""
        config = GeneratorConfig(
            widths=settings.widths(settings.width),
            z_dim=settings.z_dim,
            w_dim=settings.w_dim,
            mapping_depth=settings.mapping_depth,
            noise=settings.traits is None,
        )
        narrower = DiscriminatorConfig(widths=settings.widths(settings.width * 2 // 3))
        return Generator(config), Discriminator(narrower)


def _reader(source: Source) -> ModuleType | None:
    if rosinality.recognises(source):
        return rosinality
    return nvidia if nvidia.architecture(source) == "StyleGAN2" else None
