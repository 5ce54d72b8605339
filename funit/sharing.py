"""Pushing a translator, or one of its adapters, to the Hugging Face Hub."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from funit.loading import ARCHITECTURE, load_discriminator
from funit.networks import Translator
from leftmod.cards import Usage
from leftmod.models.readers.folder import save_base
from leftmod.models.readers.weights import NoDiscriminatorError
from leftmod.origin import origin_of
from leftmod.sharing import Destination, Publisher, upload


class _Translators(Publisher):
    def usage(self, model: nn.Module) -> Usage:
        return Usage(
            opener="funit.load",
            purpose="which redraws a picture in a class that a few others show",
            lines=('images = list(funit.translate(model, "picture.png", like="shots/"))',),
        )

    def save(self, model: nn.Module, folder: Path) -> str:
        discriminator = None
        if origin := origin_of(model):
            with suppress(NoDiscriminatorError, FileNotFoundError):
                discriminator = load_discriminator(origin)
        save_base(folder, model, discriminator, {}, ARCHITECTURE)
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
