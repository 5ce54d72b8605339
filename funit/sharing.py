"""Pushing a translator, or one of its adapters, to the Hugging Face Hub."""

from pathlib import Path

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
    subfolder: str | None = None,
    private: bool = True,
    token: str | None = None,
    revision: str | None = None,
    license: str | None = None,
    picture: str | Path | None = None,
    overwrite: bool = False,
) -> str:
    """Upload a translator, or one of its tasks.

    Args:
        translator: A translator. If it has adapters, a task is uploaded.
        repo_id: The repo, as "user/name". It is created if need be.
        task: The name of the task. By default it is the active one.
        subfolder: The folder for the adapter within the repo.
        private: Whether the repo is private.
        token: A Hugging Face token. By default it is the one that `hf auth login` stored.
        revision: The branch to push to.
        license: One of the Hub's licence identifiers, for the card.
        picture: A PNG file for the card.
        overwrite: Whether to replace anything but an earlier version of the same task.

    Returns:
        The address of the commit.

    Raises:
        FileExistsError: The repo holds another model in that place.
        ValueError: The repo is public, and `private` is True.
        OSError: There is no token, or the Hub refused or could not be reached.

    Examples:
        >>> address = funit.push_to_hub(funit.load(), "USER/avatars")
    """
    place = Destination(repo_id, subfolder, private, token, revision, overwrite)
    return upload(_Translators(), translator, task, place, license, picture)
