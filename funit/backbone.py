"""Telling leftmod's commands, through its entry point, which files and tasks are a translator's."""

from torch import nn

from funit.loading import ARCHITECTURE
from leftmod.backbones.base import Backbone
from leftmod.formats import folder
from leftmod.formats.source import Source
from leftmod.store.config import AdapterConfig


class Translators(Backbone):
    def recognises(self, source: Source) -> bool:
        return folder.architecture(source) == ARCHITECTURE or bool(source.entry("gen_test"))

    def read_generator(self, source: Source) -> nn.Module:
        raise ValueError(
            f"{source.path} is a FUNIT translator. Open it with funit.load, or `funit`."
        )

    read_discriminator = read_generator

    def command_for(self, config: AdapterConfig) -> str | None:
        return "funit translate" if config.training.get("translator") else None
