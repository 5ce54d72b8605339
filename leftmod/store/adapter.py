"""One adapter, apart from any model, and as a folder of two files."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import msgspec
import safetensors.torch
from safetensors import SafetensorError

from leftmod.adapters import adapted_part, adapter_state_dict, chosen_task, modulators_of
from leftmod.store.config import CONFIG_NAME, WEIGHTS_NAME, AdapterConfig
from leftmod.store.factors import Factors
from leftmod.store.fingerprint import fingerprint
from leftmod.utils.files import DamagedError, write_atomically
from leftmod.utils.limits import MAX_CHECKPOINT_BYTES, require_at_most
from leftmod.utils.origin import base_name, base_revision
from leftmod.utils.wrappers import Adaptable


@dataclass
class Adapter:
    config: AdapterConfig
    factors: Factors

    @classmethod
    def of(
        cls, model: Adaptable, task: str | None, training: Mapping[str, Any] | None = None
    ) -> Self:
        """Copy a model's task. A record of its training lasts until its factors change."""
        model = adapted_part(model)
        task = chosen_task(model, task)
        factors = Factors.of(adapter_state_dict(model, task))
        if broken := [key for key, factor in factors.items() if not factor.isfinite().all()]:
            raise ValueError(f"The task {task!r} has diverged ({broken[0]} is not finite).")
        first = next(iter(modulators_of(model, task).values()))
        checksum, notes = factors.checksum(first.design.activation), first.notes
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
            factors = Factors(content)
        except (SafetensorError, OSError, msgspec.DecodeError, RecursionError) as error:
            raise DamagedError(f"Cannot read {path} ({error}). Copy the adapter again.") from error
        with suppress(DamagedError):
            if config.checksum != (checksum := factors.checksum(config.activation)):
                config = AdapterConfig.from_weights(BytesIO(content), path)
                checksum = factors.checksum(config.activation)
            if config.checksum == checksum:
                return cls(config, factors)
        raise DamagedError(f"{path} is damaged: its checksum is wrong. Copy the adapter again.")

    def write(self, folder: Path) -> None:
        """The weights carry their own config too, so a crash between the writes mixes nothing."""
        config = self.config.to_json()
        weights = safetensors.torch.save(dict(self.factors), {"config": config})
        write_atomically(folder / WEIGHTS_NAME, weights)
        write_atomically(folder / CONFIG_NAME, config.encode())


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
