"""Opening a base or an adapter, whatever holds it and wherever it is."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

from torch import nn

from leftmod import hub
from leftmod.adapters import adapted_part, install
from leftmod.backbones import backbones, names
from leftmod.backbones.base import Backbone
from leftmod.builtin import BASES, NAMED
from leftmod.formats import folder, lfs_gan, nvidia
from leftmod.formats.base_repos import MARKS
from leftmod.formats.resolve import open_network
from leftmod.formats.source import Source, reading
from leftmod.formats.weights import NoDiscriminatorError
from leftmod.hub import downloads
from leftmod.hub.adapter_repos import AdapterRepo
from leftmod.store.adapter import Adapter
from leftmod.store.config import CONFIG_NAME, WEIGHTS_NAME
from leftmod.store.host import Host
from leftmod.utils.origin import origin_of, record_origin
from leftmod.utils.wrappers import Adaptable


class Base(nn.Module):
    """What a type checker may assume of a base, which is of its own family's class."""

    z_dim: int
    resolution: int


def load_generator(
    source: str | Path, *, revision: str | None = None, token: str | None = None
) -> Base:
    """Open a base. No code from the file is run.

    Args:
        source: The name of a base, such as "portraits" or "ffhq256", a checkpoint file, a folder,
            or a repo on the Hub.
        revision: A branch, tag or commit of a repo on the Hub.
        token: A Hugging Face token. By default it is the one that `hf auth login` stored.

    Returns:
        The generator, on the CPU, in eval mode and float32.

    Raises:
        FileNotFoundError: There is no such base.
        ValueError: The source is damaged, or holds something that no backbone opens.
        OSError: A download failed.

    Examples:
        >>> base = leftmod.load_generator("portraits")
    """
    generator, origin = _open(source, lambda s: _backbone(s).read_generator(s), revision, token)
    for model in (generator, adapted_part(generator)):
        record_origin(model, origin)
    return cast(Base, generator)


def load_discriminator(
    source: str | Path, *, revision: str | None = None, token: str | None = None
) -> nn.Module:
    """Open the discriminator that was trained with a base.

    Args:
        source: The name of a base, such as "portraits" or "ffhq256", a checkpoint file, a folder,
            or a repo on the Hub.
        revision: A branch, tag or commit of a repo on the Hub.
        token: A Hugging Face token. By default it is the one that `hf auth login` stored.

    Returns:
        The discriminator, on the CPU, in eval mode and float32.

    Raises:
        FileNotFoundError: There is no such base.
        ValueError: The source is damaged, or has no discriminator.

    Examples:
        >>> discriminator = leftmod.load_discriminator("portraits")
    """
    return _open(source, lambda s: _backbone(s).read_discriminator(s), revision, token)[0]


def discriminator_of(
    generator: nn.Module, load: Callable[[str], nn.Module] = load_discriminator
) -> nn.Module | None:
    """Open the discriminator that came with a loaded generator, if there is one."""
    if origin := origin_of(generator):
        with suppress(NoDiscriminatorError, FileNotFoundError):
            return load(origin)
    return None


def holds_a_model(path: Path) -> bool:
    return any(each.is_file() for each in (path, *(path / name for name in MARKS)))


def _open(
    source: str | Path,
    read: Callable[[Source], nn.Module],
    revision: str | None,
    token: str | None,
) -> tuple[nn.Module, str]:
    named, name = BASES, str(source)
    if source in NAMED and not holds_a_model(Path(source)):
        hub.require_repo_for_revision(source, revision)
        named = {name: downloads.download(name, check=lambda file: _backbone(Source(file)))}
    missing = (
        f"There is no base {name!r}. Pass --base a checkpoint file, a folder, a repo on "
        f"the Hub, or one of: {', '.join([*BASES, *NAMED])}."
    )
    return open_network(source, read, revision, token, named=named, missing=missing)


def _backbone(source: Source) -> Backbone:
    path = source.path
    parts = (CONFIG_NAME, WEIGHTS_NAME)
    if path.name in parts or (path / parts[0]).exists() or lfs_gan.recognises(source):
        raise _adapter_error(path)
    for backbone in backbones():
        if backbone.recognises(source):
            return backbone
    raise _unknown(source)


def _adapter_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} is an adapter, not a base. Open its base, then add it with load_adapter, "
        "or with --task."
    )


def _unknown(source: Source) -> Exception:
    """Say what a source is, given that no backbone opens it."""
    path = source.path
    parts = (*MARKS, *folder.WEIGHTS_NAMES, "diffusion_pytorch_model.safetensors")
    if path.name in parts and path.with_name(folder.CONFIG_NAME).exists():
        return ValueError(f"{path} is one part of a base. Pass its folder, {path.parent}.")
    if source.problem:
        return source.problem
    if any(key.endswith(".m_in") for key in source.state()) or any(path.glob(f"*/{CONFIG_NAME}")):
        return _adapter_error(path)
    if architecture := folder.architecture(source):
        return ValueError(f"{path} needs the backbone {architecture!r}. Install its package.")
    if path.is_dir():
        return FileNotFoundError(
            f"{path} is not a base. Pass a checkpoint file, the folder of a diffusers pipeline, "
            "or the --out folder of a finished `leftmod pretrain`."
        )
    held = nvidia.architecture(source) or "a model of an unknown architecture"
    return ValueError(
        f"{path} holds {held}, and the backbones are {', '.join(names())}. "
        "Build the model with its own code, and call leftmod.wrap on it."
    )


def load_adapter[Model: Adaptable](
    model: Model,
    source: str | Path,
    task: str | None = None,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    trainable: bool = False,
    check_base: bool = True,
    activation: str | None = None,
) -> Model:
    """Add a saved adapter to a model, and activate it.

    The model does not change unless the whole adapter is sound and fits.

    Args:
        model: The base that the adapter was trained on, as a module or a diffusers pipeline.
        source: An adapter's folder, a repo on the Hub, or an official LFS-GAN file.
        task: The name to give the task, which by default is its own. It also picks among the tasks
            of a repo.
        subfolder: The adapter's folder within `source`.
        revision: A branch, tag or commit of a repo on the Hub.
        token: A Hugging Face token. By default it is the one that `hf auth login` stored.
        trainable: Whether the factors require gradients.
        check_base: Pass False to transfer the adapter to another base with the same layers.
        activation: The activation of an LFS-GAN file, which does not record it. It is "relu" by
            default.

    Returns:
        The same model.

    Raises:
        FileNotFoundError: There is no adapter at `source`.
        ValueError: The adapter is damaged, was made for another base, or has a name that is taken.

    Examples:
        >>> base = leftmod.load_generator("portraits")
        >>> model = leftmod.load_adapter(base, "adapters/neon")
    """
    host, path = Host(model), Path(source).expanduser() / (subfolder or "")
    hub.require_repo_for_revision(source, revision)
    if hub.names_a_repo(source):
        repo = AdapterRepo(str(source), revision, token)
        adapter = repo.read(repo.folder_for(task) if subfolder is None else subfolder)
    elif path.is_file() and path.name not in (CONFIG_NAME, WEIGHTS_NAME):
        adapter = _official(path, host.part, "relu" if activation is None else activation)
    else:
        adapter = Adapter.read(path.parent if path.is_file() else path)
    if activation not in (None, adapter.config.activation):
        raise ValueError(
            f"The adapter {source} records its activation, {adapter.config.activation!r}. "
            "Leave `activation` out."
        )
    install(model, host.fit(adapter, path, task, trainable, check_base))
    return model


def _official(path: Path, model: nn.Module, activation: str) -> Adapter:
    if lfs_gan.recognises(source := Source(path)):
        with reading(path):
            return lfs_gan.read_task(source, model, activation)
    raise source.problem or ValueError(
        f"{path} is not an adapter. If it is a base, open it with load_generator, or with --base."
    )
