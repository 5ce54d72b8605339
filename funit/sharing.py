"""Pushing a translator, or one of its adapters, to the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from funit.loading import ARCHITECTURE, load_discriminator
from funit.networks import Translator
from leftmod.formats.folder import save_base
from leftmod.hub.cards import Usage
from leftmod.jobs.load import discriminator_of
from leftmod.jobs.share import Destination, Publisher, upload


class _Translators(Publisher):
    def usage(self, model: nn.Module) -> Usage:
        return Usage(
            opener="funit.load",
            purpose="which redraws a picture in a class that a few others show",
            lines=('images = list(funit.translate(model, "picture.png", like="shots/"))',),
        )

    def save(self, model: nn.Module, folder: Path) -> str:
        save_base(folder, model, discriminator_of(model, load_discriminator), {}, ARCHITECTURE)
        return "FUNIT"

    def samples(self, model: nn.Module, task: str | None) -> dict[str, Tensor]:
        return {}  # They would show somebody's pictures.


def push_to_hub(
    translator: Translator,
    repo_id: str,
    task: str | None = None,
    *,
    license: str | None = None,
    picture: str | Path | None = None,
    **options: Any,
) -> str:
    """Upload a translator, or if it has adapters, a task. Return the commit's address.

    The options are those of `leftmod.push_to_hub`, so the repo is private by default.
    """
    return upload(
        _Translators(), translator, task, Destination(repo_id, **options), license, picture
    )
