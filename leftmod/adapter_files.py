"""One adapter as a folder of two files."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from leftmod.adapter_config import CONFIG_NAME, WEIGHTS_NAME, AdapterConfig
from leftmod.adapters import Model, adapter_state_dict, bare, chosen_task, install, modulators_of
from leftmod.digest import digest
from leftmod.files import write_atomically
from leftmod.fingerprint import fingerprint, first_difference
from leftmod.modulators import Design, Modulator
from leftmod.origin import base_name
from leftmod.targets import Target, find_targets


def save_adapter(
    model: nn.Module,
    folder: str | Path,
    task: str | None = None,
    *,
    overwrite: bool = False,
    training: Mapping[str, Any] | None = None,
) -> Path:
    """Write a task (the active one by default) into a folder, and return the folder.

    `training` holds plain values to record about how it was trained.
    """
    folder, model = Path(folder).expanduser(), bare(model)
    task = chosen_task(model, task)
    if (folder / CONFIG_NAME).exists() and not overwrite:
        raise FileExistsError(f"{folder} holds an adapter. Pass overwrite=True to replace it.")
    factors = {key: f.cpu().contiguous() for key, f in adapter_state_dict(model, task).items()}
    if broken := [key for key, factor in factors.items() if not factor.isfinite().all()]:
        raise ValueError(f"The task {task!r} has diverged ({broken[0]} is not finite). Not saved.")
    design = next(iter(modulators_of(model, task).values())).design
    config = AdapterConfig(
        task=task,
        **asdict(design),
        base=base_name(model),
        training=dict(training or {}),
        checksum=_checksum(design, factors),
        fingerprint=fingerprint(model),
    ).to_json()
    # The weights carry their own config too, so a crash between the two writes mixes nothing.
    write_atomically(folder / WEIGHTS_NAME, safetensors.torch.save(factors, {"config": config}))
    write_atomically(folder / CONFIG_NAME, config.encode())
    return folder


def load_adapter(
    model: Model,
    source: str | Path,
    task: str | None = None,
    *,
    subfolder: str | None = None,
    trainable: bool = False,
    check_base: bool = True,
) -> Model:
    """Add a saved adapter to a model under the name `task` (its own by default), and activate it.

    The model does not change unless the whole adapter is sound and fits. `check_base=False`
    allows a deliberate transfer to another base with the same layers.
    """
    folder = Path(source).expanduser() / (subfolder or "")
    config, factors = _read(folder)
    base = bare(model)
    modulators = _modulators(base, config, factors, folder)
    if check_base and (name := first_difference(config.fingerprint, fingerprint(base))):
        raise ValueError(
            f"The adapter {folder} was trained on {config.base!r}, and this model, "
            f"{base_name(base)!r}, has other weights (such as {name}). Load that base. "
            "In Python, check_base=False transfers an adapter on purpose."
        )
    for _, modulator in modulators:
        modulator.requires_grad_(trainable)
    install(model, config.task if task is None else task, modulators)
    return model


def _design(config: AdapterConfig) -> Design:
    return Design(config.rank, config.additive, config.activation)


def _checksum(design: Design, factors: Mapping[str, Tensor]) -> str:
    """Cover all that decides what the adapter computes."""
    keys = sorted(factors)
    label = " ".join([design.activation, *keys])
    return digest(*(factors[key] for key in keys), label=label)


def _read(folder: Path) -> tuple[AdapterConfig, dict[str, Tensor]]:
    config, path = AdapterConfig.read(folder), folder / WEIGHTS_NAME
    try:
        with safe_open(path, "pt") as file:
            factors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            own_config = (file.metadata() or {}).get("config")
    except (SafetensorError, OSError) as error:
        raise ValueError(f"Cannot read {path} ({error}). Copy the adapter again.") from error
    if config.checksum == _checksum(_design(config), factors):
        return config, factors
    if own_config:
        config = AdapterConfig.from_json(own_config, path)
        if config.checksum == _checksum(_design(config), factors):
            return config, factors
    raise ValueError(f"{path} is damaged: its checksum is wrong. Copy the adapter again.")


def _modulators(
    model: nn.Module, config: AdapterConfig, factors: dict[str, Tensor], folder: Path
) -> list[tuple[Target, Modulator]]:
    design = _design(config)
    targets = {target.key: target for target in find_targets(model)}
    by_tensor: dict[str, dict[str, Tensor]] = {}
    for full_key, factor in factors.items():
        key, _, name = full_key.rpartition(".")
        by_tensor.setdefault(key, {})[name] = factor

    modulators = []
    for key, saved in by_tensor.items():
        try:
            modulators.append((targets[key], targets[key].modulator(design, saved)))
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"The adapter {folder} was made for {config.base!r}, and does not fit {key} "
                f"of this model, {base_name(model)!r}. Load it onto its own base."
            ) from error
    return modulators
