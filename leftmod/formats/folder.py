"""Our own format for a GAN base: `config.json`, and a safetensors file for each network.

A network is built as `kind(config)`, from the dataclass that it keeps as `config`.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_type_hints

import msgspec
import safetensors.torch
from torch import Tensor, nn

from leftmod.formats.source import Source
from leftmod.formats.weights import NoDiscriminatorError, Weights
from leftmod.models.stylegan2.styled import StyledGenerator
from leftmod.utils.digest import digest
from leftmod.utils.files import DamagedError, write_atomically
from leftmod.utils.limits import MAX_CHECKPOINT_BYTES, LimitError, require_at_most

FORMAT = 1
CONFIG_NAME = "config.json"
WEIGHTS_NAMES = ("generator.safetensors", "discriminator.safetensors")


def save_base(
    folder: Path,
    generator: nn.Module,
    discriminator: nn.Module | None,
    training: dict[str, Any],
    architecture: str = "stylegan2",
) -> None:
    config: dict[str, Any] = {"format": FORMAT, "architecture": architecture, "training": training}
    network: Any
    for part, network in (("generator", generator), ("discriminator", discriminator)):
        if network is None:
            continue
        config[part] = asdict(network.config)
        state = {key: tensor.cpu().contiguous() for key, tensor in network.state_dict().items()}
        if hasattr(network, "mean_offset"):
            state["mean_style"] = network.mean_style().cpu()
        content = safetensors.torch.save(state, {"checksum": _checksum(state)})
        write_atomically(folder / f"{part}.safetensors", content)
    write_atomically(folder / CONFIG_NAME, (json.dumps(config, indent=1) + "\n").encode())


def architecture(source: Source) -> str | None:
    """Return the name of the backbone that wrote a folder, if it is one of ours."""
    config = source.json(CONFIG_NAME)
    if not isinstance(config.get("format"), int):
        return None
    if config["format"] > FORMAT:
        raise ValueError(f"{source.path} was written by a newer leftmod. Upgrade to open it.")
    return config.get("architecture")


def read_network[Network: nn.Module](source: Source, part: str, kind: type[Network]) -> Network:
    """Open the part "generator" or "discriminator"."""
    entries, path = source.json(CONFIG_NAME).get(part), source.path / f"{part}.safetensors"
    if part == "discriminator" and not (entries and path.exists()):
        raise NoDiscriminatorError(source.path)
    try:
        config_type = get_type_hints(kind.__init__)["config"]
        config_type(**dict(entries or {}))  # The decoder would pass over unknown names.
        config = msgspec.convert(entries, config_type)
    except (ValueError, TypeError) as error:
        if isinstance(error, msgspec.ValidationError) and " <= " in str(error):
            raise LimitError(
                f"{source.path / CONFIG_NAME} is past a limit ({error}). Pass a smaller network."
            ) from error
        raise DamagedError(
            f"{source.path / CONFIG_NAME} is damaged ({error!r}). Copy the base again."
        ) from error
    tensors = _tensors(path)
    network = Weights(tensors, path).assemble(lambda: kind(config))
    if isinstance(network, StyledGenerator) and "mean_style" in tensors:
        network.set_mean_style(tensors["mean_style"])
    return network


def _checksum(tensors: dict[str, Tensor]) -> str:
    return digest(*(tensors[key] for key in sorted(tensors)))


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        require_at_most(path, MAX_CHECKPOINT_BYTES)
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            checksum = (file.metadata() or {}).get("checksum")
    except (safetensors.SafetensorError, OSError) as error:
        raise DamagedError(f"Cannot read {path} ({error}). Copy the base again.") from error
    if checksum and checksum != _checksum(tensors):
        raise DamagedError(f"{path} is damaged: its checksum is wrong. Copy the base again.")
    return tensors
