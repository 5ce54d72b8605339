"""Pushing adapters and bases to the Hugging Face Hub, and pulling adapters into a store."""

import logging
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple, Unpack

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    get_token,
)
from torch import Tensor, nn

from leftmod import hub
from leftmod.adapters import bare, list_adapters
from leftmod.backbones import backbone_of
from leftmod.formats import folder as base_folder
from leftmod.formats.base_repos import MARKS, sole_checkpoint
from leftmod.grids import grid
from leftmod.hub import cards
from leftmod.hub.adapter_repos import AdapterRepo
from leftmod.images import read_whole, side_of, to_float, to_picture
from leftmod.inference.sampling import PromptOptions, generate
from leftmod.inference.view import GeneratorView, NotAGeneratorError
from leftmod.jobs.load import discriminator_of
from leftmod.store import DEFAULT_STORE, AdapterStore, folder_name
from leftmod.store.adapter import Adapter
from leftmod.store.config import CONFIG_NAME, AdapterConfig
from leftmod.store.fingerprint import first_difference
from leftmod.utils.origin import origin_of

logger = logging.getLogger("leftmod")
SAMPLES, MAX_SIDE = 8, 2048
TOP = PurePosixPath()


class Destination(NamedTuple):
    repo_id: str
    subfolder: str | None = None
    private: bool = True
    token: str | None = None
    revision: str | None = None
    overwrite: bool = False


class Publisher:
    """What a push does that depends on the kind of model. This one is for generators."""

    def __init__(self, **text: Unpack[PromptOptions]) -> None:
        self.text = text

    def usage(self, model: nn.Module) -> cards.Usage:
        given = "".join(f", {k}={cards.literal(v)}" for k, v in self.text.items() if v is not None)
        drawing = f"images = leftmod.generate(model, seeds=range({SAMPLES}){given})"
        return cards.Usage(lines=(drawing,) if _draws(model) else ())

    def save(self, model: nn.Module, folder: Path) -> str:
        """Write a base with the discriminator that it came with, and return its kind's name."""
        backbone = backbone_of(model)
        backbone.save(folder, model, discriminator_of(model), {})
        return backbone.name

    def samples(self, model: nn.Module, task: str | None) -> dict[str, Tensor]:
        if not _draws(model):
            return {}
        return {
            f"seeds 0 to {SAMPLES - 1}": generate(model, range(SAMPLES), task=task, **self.text)
        }


def push_to_hub(
    model: nn.Module,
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
    **text: Unpack[PromptOptions],
) -> str:
    """Upload a task with its model card, or upload a base.

    Args:
        model: A model that has adapters. One that has none is uploaded as a base.
        repo_id: The repo, as "user/name". It is created if need be.
        task: The name of the task. By default it is the active one.
        subfolder: The folder for the adapter within the repo.
        private: Whether the repo is private. Samples can resemble the training pictures.
        token: A Hugging Face token. By default it is the one that `hf auth login` stored.
        revision: The branch to push to.
        license: One of the Hub's licence identifiers, for the card.
        picture: A picture for the card, in place of generated samples. Only its pixels are sent.
        overwrite: Whether to replace anything but an earlier version of the same task.
        **text: As in `generate`, for the card's samples and its snippet.

    Returns:
        The address of the commit.

    Raises:
        FileExistsError: The repo holds another model in that place.
        ValueError: The repo is public, and `private` is True.
        OSError: There is no token, or the Hub refused or could not be reached.

    Examples:
        >>> address = leftmod.push_to_hub(generator, "USER/neon", task="neon")
    """
    place = Destination(repo_id, subfolder, private, token, revision, overwrite)
    return upload(Publisher(**text), model, task, place, license, picture)


def upload(
    publisher: Publisher,
    model: nn.Module,
    task: str | None,
    place: Destination,
    license: str | None,
    picture: str | Path | None,
) -> str:
    repo_id, subfolder, private, token, revision, overwrite = place
    hub.require_repo_id(repo_id)
    if not (token or get_token()):
        raise hub.HubError(f"Pushing needs a Hugging Face token, and there is none. {hub.LOG_IN}.")
    is_base = not (list_adapters(model) or task or subfolder)
    adapter = None if is_base else Adapter.of(model, task)
    repo, origin = _existing(repo_id, revision, token, private), origin_of(bare(model))

    with TemporaryDirectory() as scratch:
        root, usage = Path(scratch), publisher.usage(model)
        if adapter:
            folder = _place(repo, adapter.config, subfolder, overwrite)
            adapter.write(root / folder)
            section = cards.adapter_section(repo_id, folder, adapter.config, origin, usage)
        else:
            _require_room_for_a_base(repo, overwrite)
            section = cards.base_section(repo_id, publisher.save(bare(model), root), origin, usage)
        shown = root / section.folder / cards.PICTURE_NAME
        if picture is not None:
            source = Path(picture).expanduser()  # Only its pixels leave, and no GPS position.
            to_picture(to_float(read_whole(source, min(side_of(source), MAX_SIDE)))).save(shown)
        elif samples := publisher.samples(model, adapter.config.task if adapter else None):
            grid(samples).save(shown)
        card = cards.updated_card(_old_card(repo), section, shown.exists(), license)
        (root / cards.CARD_NAME).write_text(card, encoding="utf-8")

        files = {p.relative_to(root).as_posix(): p for p in sorted(root.rglob("*")) if p.is_file()}
        outdated = (
            {*MARKS, *base_folder.WEIGHTS_NAMES} & {*repo.files} if repo and is_base else set()
        )
        changes: list[CommitOperation] = [CommitOperationAdd(*each) for each in files.items()]
        changes += map(CommitOperationDelete, sorted(outdated - files.keys()))
        api = HfApi(token=token)
        with hub.explained(repo_id, writing=True):
            if repo is None:
                api.create_repo(repo_id, private=private, exist_ok=True)
            if revision:
                api.create_branch(repo_id, branch=revision, exist_ok=True)
            commit = api.create_commit(
                repo_id,
                changes,
                commit_message=f"Upload {section.title!r} with leftmod",
                revision=revision,
                parent_commit=repo.commit if repo else None,  # Another push is never undone.
            )
    return str(commit.commit_url)


def pull(
    repo_id: str,
    task: str | None = None,
    *,
    store: str | Path | AdapterStore = DEFAULT_STORE,
    subfolder: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    overwrite: bool = False,
) -> tuple[list[str], str]:
    """Copy a repo's tasks into a store.

    The store does not change unless every adapter has arrived whole, and its name is free.

    Args:
        repo_id: The repo, as "user/name".
        task: The one task to copy, or the name to store it under. By default all are copied.
        store: The store of adapters, or its folder.
        subfolder: The folder of the one adapter to copy.
        revision: A branch, tag or commit of a repo on the Hub.
        token: A Hugging Face token. By default it is the one that `hf auth login` stored.
        overwrite: Whether to replace tasks of the same names.

    Returns:
        The names of the tasks, and the commit that they came from.

    Raises:
        FileExistsError: The store has one of the tasks, and `overwrite` is False.
        OSError: The Hub refused or could not be reached.

    Examples:
        >>> address = leftmod.push_to_hub(generator, "USER/sketches")
        >>> leftmod.pull("USER/sketches", store="pulled")[0]
        ['sketches']
    """
    hub.require_repo_id(repo_id.partition("@")[0])
    store = store if isinstance(store, AdapterStore) else AdapterStore(store)
    repo = AdapterRepo(repo_id, revision, token, stale=False)
    if subfolder is not None:
        folders = [subfolder]
    else:
        folders = list(repo.configs) if task is None and repo.configs else [repo.folder_for(task)]
    adapters = [repo.read(folder) for folder in folders]
    named = {adapter.config.task if task is None else task: adapter for adapter in adapters}
    if len(named) < len(adapters):
        raise ValueError(
            f"Tasks in {repo_id} share a name. Pass --subfolder, and a --task to call it."
        )
    for name in named:
        store.folder(name) if overwrite else store.require_free(name)
    for name, adapter in named.items():
        store.add(adapter, name, overwrite)
    return list(named), repo.commit


def _existing(
    repo_id: str, revision: str | None, token: str | None, private: bool
) -> AdapterRepo | None:
    """Return the repo as it is at the branch, or at the main one that it would start from."""
    for each in dict.fromkeys([revision, None]):
        with suppress(hub.HubNotFoundError):
            repo = AdapterRepo(repo_id, each, token, stale=False)
            if private and repo.private is False:
                raise ValueError(
                    f"{repo_id} is public, and samples can resemble private pictures. "
                    "Pass --public (private=False in Python), or push to another repo."
                )
            if repo.private and not private:
                logger.warning("%s stays private. Make it public in its settings.", repo_id)
            return repo
    return None


def _old_card(repo: AdapterRepo | None) -> str:
    if repo is None or (name := cards.CARD_NAME) not in repo.files:
        return ""
    return repo.open([name], lambda: (repo.folder / name).read_text(encoding="utf-8-sig"))


def _holds(repo: AdapterRepo | None, folder: PurePosixPath, *names: str) -> bool:
    return repo is not None and any(str(folder / name) in repo.files for name in names)


def _place(
    repo: AdapterRepo | None, config: AdapterConfig, subfolder: str | None, overwrite: bool
) -> str:
    """Return the task's folder in the repo."""
    if subfolder is None:
        free = folder_name(config.task) if _holds(repo, TOP, CONFIG_NAME, *MARKS) else "."
        subfolder = next(iter(repo.folders_of(config.task) if repo else []), free)
    folder = PurePosixPath(subfolder)
    if folder.is_absolute() or ".." in folder.parts or not {"\\", ":"}.isdisjoint(subfolder):
        raise ValueError(f"The subfolder {subfolder!r} would leave the repo. Pass a plain name.")
    if repo and _holds(repo, folder, CONFIG_NAME, *MARKS):
        old = repo.configs.get(str(folder))
        same = old and old.task == config.task and _same_base(old, config)
        if _holds(repo, folder, *MARKS) or not (same or overwrite):
            raise FileExistsError(
                f"{repo.repo_id} holds another model in {str(folder)!r}. "
                "Pass another --subfolder, or --overwrite to replace an adapter."
            )
    return str(folder)


def _same_base(old: AdapterConfig, new: AdapterConfig) -> bool:
    alike = old.fingerprint.keys() == new.fingerprint.keys()
    return alike and not first_difference(old.fingerprint, new.fingerprint)


def _require_room_for_a_base(repo: AdapterRepo | None, overwrite: bool) -> None:
    if _holds(repo, TOP, CONFIG_NAME):
        raise FileExistsError("That repo holds an adapter. Push the base to another one.")
    if repo and (_holds(repo, TOP, *MARKS) or sole_checkpoint(repo.files)) and not overwrite:
        raise FileExistsError("That repo holds a model. Push to another one, or pass --overwrite.")


def _draws(model: nn.Module) -> bool:
    with suppress(NotAGeneratorError):
        return bool(GeneratorView(model))
    return False
