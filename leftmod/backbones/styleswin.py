"""StyleSwin, from Microsoft's checkpoints and our folders."""

from torch import nn

from leftmod.backbones.base import Backbone
from leftmod.formats import styleswin
from leftmod.formats.source import Source
from leftmod.models.stylegan2 import DiscriminatorConfig
from leftmod.models.styleswin import SwinConfig, SwinGenerator, WaveletDiscriminator
from leftmod.settings import PretrainSettings


class StyleSwin(Backbone):
    generator_type, discriminator_type = SwinGenerator, WaveletDiscriminator
    fine_tuning_rate = 0.002

    def recognises(self, source: Source) -> bool:
        return super().recognises(source) or styleswin.recognises(source)

    def read_generator(self, source: Source) -> nn.Module:
        read = styleswin.read_generator if source.path.is_file() else super().read_generator
        return read(source)

    def read_discriminator(self, source: Source) -> nn.Module:
        read = styleswin.read_discriminator if source.path.is_file() else super().read_discriminator
        return read(source)

    def build(self, settings: PretrainSettings) -> tuple[SwinGenerator, WaveletDiscriminator]:
        widths = settings.widths(settings.width, multiple=8)
        config = SwinConfig(
            widths=widths,
            heads=tuple(4 if width % 64 else max(4, width // 32) for width in widths),
            windows=tuple(min(8, 4 << level) for level in range(len(widths))),
            z_dim=settings.z_dim,
            w_dim=settings.w_dim,
            mapping_depth=settings.mapping_depth,
        )
        return SwinGenerator(config), WaveletDiscriminator(DiscriminatorConfig(widths=widths[:-1]))
