"""Opening a base, whatever holds it and wherever it is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from leftmod import adapter_config, downloads, hub
from leftmod.adapters import adapted_part
from leftmod.backbones import backbones, names
from leftmod.backbones.base import Backbone
from leftmod.builtin import BASES
from leftmod.models.readers import folder, lfs_gan, nvidia, pipelines
from leftmod.models.readers.source import Source
from leftmod.origin import record_origin


def load_generator(
    source: str | Path, *, revision: str | None = None, token: str | None = None
) -> Any:
    """Open a base in eval mode and float32: a name, a file, a folder, or a repo on the Hub."""
    generator = _open(source, lambda found: _backbone(found).read_generator(found), revision, token)
    by_name = source in BASES or not Path(source).expanduser().exists()
    for model in (generator, adapted_part(generator)):
        record_origin(model, str(source if by_name else Path(source).expanduser().resolve()))
    return generator


def load_discriminator(
    source: str | Path, *, revision: str | None = None, token: str | None = None
) -> Any:
    """Open the discriminator that was trained with a base, in eval mode and float32."""
    return _open(source, lambda found: _backbone(found).read_discriminator(found), revision, token)


def load_autoencoder(source: str | Path) -> Any:
    return _open(source, pipelines.read_autoencoder)


def _open(
    source: str | Path,
    read: Callable[[Source], nn.Module],
    revision: str | None = None,
    token: str | None = None,
) -> nn.Module:
    path = BASES[str(source)] if source in BASES else Path(source).expanduser()
    if hub.names_a_repo(source):
        snapshot = hub.Snapshot(str(source), ["*.json"], revision, token)
        pipelines.require_unconditional(Source(snapshot.folder))  # Before gigabytes are fetched.
        snapshot.fetch(wanted := ["*.safetensors"])
        if not any(snapshot.folder.rglob("*.safetensors")):
            wanted = ["*.bin"]
        return snapshot.open(["*.json", *wanted], lambda: read(Source(snapshot.folder))).eval()
    if revision is not None:
        raise ValueError(f"Only a repo on the Hub has revisions, and {source} is none.")
    if source in downloads.NAMED and not path.exists():
        path = downloads.download(str(source), check=lambda file: _backbone(Source(file)))
    if not path.exists():
        raise FileNotFoundError(
            f"There is no base {str(source)!r}. Pass --base a checkpoint file, a folder, a repo on "
            f"the Hub, or one of: {', '.join([*BASES, *downloads.NAMED])}."
        )
    return read(Source(path)).float().eval()


def _backbone(source: Source) -> Backbone:
    path = source.path
    parts = (adapter_config.CONFIG_NAME, adapter_config.WEIGHTS_NAME)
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
    if path.is_file() and path.with_name(folder.CONFIG_NAME).exists():
        return ValueError(f"{path} is one part of a base. Pass its folder, {path.parent}.")
    if source.problem:
        return source.problem
    if any(key.endswith(".m_in") for key in source.state()) or any(
        path.glob(f"*/{adapter_config.CONFIG_NAME}")
    ):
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
        "Build the model with its own code, and call leftmod.wrap or leftmod.train on it."
    )
