"""One adapter, apart from any model, and as a folder of two files."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from leftmod.adapters import Task, adapted_part, adapter_state_dict, chosen_task, modulators_of
from leftmod.modulators import Design, Notes
from leftmod.store.config import CONFIG_NAME, WEIGHTS_NAME, AdapterConfig
from leftmod.store.fingerprint import Fingerprint, fingerprint, first_difference
from leftmod.targets import Target, find_targets
from leftmod.utils.digest import digest
from leftmod.utils.files import DamagedError, write_atomically
from leftmod.utils.limits import MAX_CHECKPOINT_BYTES, require_at_most
from leftmod.utils.origin import base_name, base_revision
from leftmod.utils.wrappers import Adaptable

# Release 0.1 stored the names that wrappers add.
_WRAPPERS = re.compile(r"^base_model\.model\.|\b(_orig_mod|_\w+_wrapped_module|base_layer)\.")


@dataclass
class Adapter:
    config: AdapterConfig
    factors: dict[str, Tensor]

    @classmethod
    def of(
        cls, model: Adaptable, task: str | None, training: Mapping[str, Any] | None = None
    ) -> Self:
        """Copy a model's task. A record of its training lasts until its factors change."""
        model = adapted_part(model)
        task = chosen_task(model, task)
        factors = {key: f.cpu().contiguous() for key, f in adapter_state_dict(model, task).items()}
        if broken := [key for key, factor in factors.items() if not factor.isfinite().all()]:
            raise ValueError(f"The task {task!r} has diverged ({broken[0]} is not finite).")
        first = next(iter(modulators_of(model, task).values()))
        checksum, notes = _checksum(first.design.activation, factors), first.notes
        if training is not None or notes.checksum != checksum:
            notes.checksum, notes.training = checksum, dict(training or {})
        config = AdapterConfig(
            task=task,
            **asdict(first.design),
            base=base_name(model),
            base_revision=base_revision(model),
            training=notes.training,
            checksum=checksum,
            fingerprint={name: own for name, own in fingerprint(model).items() if len(own) == 3},
        )
        return cls(config, factors)

    @classmethod
    def read(cls, folder: Path) -> Self:
        config, path = AdapterConfig.read_json(folder), folder / WEIGHTS_NAME
        try:
            require_at_most(path, MAX_CHECKPOINT_BYTES)
            content = path.read_bytes()  # Once, since another process may replace the file.
            factors = safetensors.torch.load(content)
        except (SafetensorError, OSError) as error:
            raise DamagedError(f"Cannot read {path} ({error}). Copy the adapter again.") from error
        with suppress(DamagedError):
            if config.checksum != (checksum := _checksum(config.activation, factors)):
                config = AdapterConfig.from_weights(BytesIO(content), path)
                checksum = _checksum(config.activation, factors)
            if config.checksum == checksum:
                return cls(config, factors)
        raise DamagedError(f"{path} is damaged: its checksum is wrong. Copy the adapter again.")

    def write(self, folder: Path) -> None:
        """The weights carry their own config too, so a crash between the writes mixes nothing."""
        config = self.config.to_json()
        weights = safetensors.torch.save(self.factors, {"config": config})
        write_atomically(folder / WEIGHTS_NAME, weights)
        write_atomically(folder / CONFIG_NAME, config.encode())


class Host:
    """A model that is about to take adapters. It is examined once, however many there are."""

    def __init__(self, model: Adaptable) -> None:
        self.part = adapted_part(model)

    @cached_property
    def targets(self) -> dict[str, Target]:
        return {target.key: target for target in find_targets(self.part, with_peft=True)}

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.part)

    def fit(
        self, adapter: Adapter, label: object, task: str | None, trainable: bool, check_base: bool
    ) -> Task:
        """Return an adapter as a task for the model, if it fits. Errors call it `label`."""
        config, name = adapter.config, base_name(self.part)
        design = Design(config.rank, config.additive, config.activation)
        by_tensor: dict[str, dict[str, Tensor]] = {}
        for full_key, factor in adapter.factors.items():
            key, _, leaf = full_key.rpartition(".")
            by_tensor.setdefault(key, {})[leaf] = factor

        modulators = []
        for key, saved in by_tensor.items():
            try:
                target = self.targets.get(key) or self.targets[_WRAPPERS.sub("", key)]
                modulator = (target.modulator if trainable else target.packed)(design, saved)
            except (KeyError, ValueError) as error:
                raise ValueError(
                    f"The adapter {label} was made for {config.base!r}, and does not fit {key} "
                    f"of this model, {name!r}. Load it onto its own base."
                ) from error
            modulators.append((target, modulator))
        if check_base and (odd := first_difference(config.fingerprint, self.fingerprint)):
            raise ValueError(
                f"The adapter {label} was trained on {config.base!r}, and this model, {name!r}, "
                f"has other weights (such as {odd}). Load that base. "
                "In Python, check_base=False transfers an adapter on purpose."
            )
        notes = Notes(checksum=config.checksum, training=config.training)
        return Task(config.task if task is None else task, modulators, notes)


def save_adapter(
    model: Adaptable,
    folder: str | Path,
    task: str | None = None,
    *,
    overwrite: bool = False,
    training: Mapping[str, Any] | None = None,
) -> Path:
    """Write a task into a folder, as a JSON config and a safetensors file.

    Args:
        model: A model that has adapters.
        folder: Where to write. It is created if need be.
        task: The name of the task. By default it is the active one.
        overwrite: Whether to replace an adapter that is already there.
        training: Plain values to record about how the task was trained.

    Returns:
        The folder.

    Raises:
        FileExistsError: The folder holds an adapter, and `overwrite` is False.
        ValueError: The task is unknown, or its factors are not finite.

    Examples:
        >>> folder = leftmod.save_adapter(generator, "saved", task="neon")
    """
    folder = Path(folder).expanduser()
    if (folder / CONFIG_NAME).exists() and not overwrite:
        raise FileExistsError(f"{folder} holds an adapter. Pass overwrite=True to replace it.")
    Adapter.of(model, task, training).write(folder)
    return folder


def _checksum(activation: str, factors: Mapping[str, Tensor]) -> str:
    """Cover all that decides what the adapter computes."""
    keys = sorted(factors)
    return digest(*(factors[key] for key in keys), label=" ".join([activation, *keys]))
