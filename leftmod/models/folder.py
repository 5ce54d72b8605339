"""Our own format for a base: `config.json`, and a safetensors file for each network."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from leftmod.files import write_atomically
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator, GeneratorConfig
from leftmod.models.weights import NoDiscriminatorError, assemble

FORMAT = 1
CONFIG_NAME = "config.json"


def save_base(
    folder: Path, generator: Generator, discriminator: Discriminator, training: dict[str, Any]
) -> None:
    config: dict[str, Any] = {"format": FORMAT, "architecture": "stylegan2", "training": training}
    for part, network in (("generator", generator), ("discriminator", discriminator)):
        config[part] = asdict(network.config)
        state = {key: tensor.cpu().contiguous() for key, tensor in network.state_dict().items()}
        write_atomically(folder / f"{part}.safetensors", safetensors.torch.save(state))
    write_atomically(folder / CONFIG_NAME, (json.dumps(config, indent=1) + "\n").encode())


def read_generator(folder: Path) -> Generator:
    config = _config(folder, "generator", GeneratorConfig)
    path = folder / "generator.safetensors"
    return assemble(lambda: Generator(config), _tensors(path), path)


def read_discriminator(folder: Path) -> Discriminator:
    config = _config(folder, "discriminator", DiscriminatorConfig)
    path = folder / "discriminator.safetensors"
    if not path.exists():
        raise NoDiscriminatorError(folder)
    return assemble(lambda: Discriminator(config), _tensors(path), path)


def _config(folder: Path, part: str, kind: type) -> Any:
    path = folder / CONFIG_NAME
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} is not a base: it has no {CONFIG_NAME}. "
            "Pass a checkpoint file, or the --out folder of a finished `leftmod pretrain`."
        )
    try:
        entries = json.loads(path.read_bytes())
        if entries["format"] <= FORMAT and entries["architecture"] == "stylegan2":
            return kind(**entries[part] | {"widths": tuple(entries[part]["widths"])})
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a leftmod base's ({error!r}). Copy the base again."
        ) from error
    raise ValueError(f"{path} was written by a newer leftmod. Upgrade leftmod to open it.")


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"Cannot read {path} ({error}). Copy the base again.") from error
