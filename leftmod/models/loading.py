"""Opening a base, whatever holds it."""

from pathlib import Path
from types import ModuleType

from leftmod import adapter_config
from leftmod.builtin import BASES
from leftmod.models import folder, rosinality
from leftmod.models.stylegan2 import Discriminator, Generator
from leftmod.origin import record_origin


def load_generator(source: str | Path) -> Generator:
    """Open a built-in base, a checkpoint file or a base's folder, in eval mode and float32."""
    reader, path = _locate(source)
    generator: Generator = reader.read_generator(path)
    record_origin(generator, str(source if source in BASES else path.resolve()))
    return generator


def load_discriminator(source: str | Path) -> Discriminator:
    """Open the discriminator that was trained with a base, in eval mode and float32."""
    reader, path = _locate(source)
    return reader.read_discriminator(path)


def _locate(source: str | Path) -> tuple[ModuleType, Path]:
    path = BASES[str(source)] if source in BASES else Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(
            f"There is no base {str(source)!r}. Pass --base a checkpoint file, a folder from "
            f"`leftmod pretrain`, or a built-in base: {', '.join(BASES)}."
        )
    names = (adapter_config.CONFIG_NAME, adapter_config.WEIGHTS_NAME)
    if path.name in names or (path / adapter_config.CONFIG_NAME).exists():
        raise ValueError(
            f"{path} is an adapter, not a base. Open its base, then add it with load_adapter, "
            "or with --task."
        )
    if path.suffix == ".safetensors" and path.with_name(folder.CONFIG_NAME).exists():
        raise ValueError(f"{path} is one part of a base. Pass its folder, {path.parent}.")
    return (folder if path.is_dir() else rosinality), path
