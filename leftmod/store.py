"""A folder of adapters, one per task. Only saving and loading import torch."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from leftmod.adapter_config import CONFIG_NAME, AdapterConfig
from leftmod.files import write_atomically

if TYPE_CHECKING:
    from torch import nn

    from leftmod.adapters import Model

DEFAULT_STORE = "adapters"
MAX_NAME_BYTES = 200
# What a file system forbids, or would read as a way out, a hidden file or the runs' folder.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^[._]|[. ]$')


class AdapterStore:
    """`<task>/` holds what can be shared, and `_runs/<task>/` what belongs to this machine."""

    def __init__(self, path: str | Path = DEFAULT_STORE) -> None:
        self.path = Path(path).expanduser()
        if self.path.is_file():
            raise NotADirectoryError(f"The store {self.path} is a file. Pass a folder.")

    def tasks(self) -> list[str]:
        return sorted(unquote(path.parent.name) for path in self.path.glob(f"*/{CONFIG_NAME}"))

    def __contains__(self, task: str) -> bool:
        return (self.folder(task) / CONFIG_NAME).exists()

    def folder(self, task: str) -> Path:
        name = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", task)
        if not task.strip() or len(name.encode()) > MAX_NAME_BYTES:
            raise ValueError(
                f"A task's name must take 1 to {MAX_NAME_BYTES} bytes, unlike {task!r}."
            )
        return self.path / name

    def run_folder(self, task: str) -> Path:
        """Return where the task's logs, sample grids and checkpoint go."""
        return self.path / "_runs" / self.folder(task).name

    def require_free(self, task: str) -> None:
        if task in self:
            raise FileExistsError(
                f"The task {task!r} already exists in {self.path}. Choose another name, "
                "or pass --overwrite (overwrite=True in Python) to replace it."
            )

    def save(
        self,
        model: nn.Module,
        task: str,
        overwrite: bool = False,
        *,
        training: Mapping[str, Any] | None = None,
    ) -> Path:
        """Store one of a model's tasks, and return its folder."""
        from leftmod.adapter_files import save_adapter
        from leftmod.adapters import bare
        from leftmod.origin import origin_of

        if not overwrite:
            self.require_free(task)
        folder = save_adapter(model, self.folder(task), task, overwrite=True, training=training)
        write_atomically(self._base_record(task), os.fsencode(origin_of(bare(model)) or ""))
        return folder

    def load(self, model: Model, task: str, *, trainable: bool = False) -> Model:
        """Add a stored task to a model, and activate it."""
        from leftmod.adapter_files import load_adapter

        return load_adapter(model, self._existing(task), task, trainable=trainable)

    def delete(self, task: str) -> None:
        folder = self._existing(task)
        (folder / CONFIG_NAME).unlink()  # First, so that a crash leaves no half of a task.
        shutil.rmtree(folder)
        shutil.rmtree(self.run_folder(task), ignore_errors=True)

    def base_of(self, task: str) -> str:
        """Return where the task's base lay when it was stored here, or else the base's name."""
        name, record = AdapterConfig.read(self._existing(task)).base, self._base_record(task)
        return (record.exists() and os.fsdecode(record.read_bytes())) or name

    def picture(self, task: str) -> Path:
        """Return where training draws its result. It shows the shots, so it is not for sharing."""
        return self.run_folder(task) / "comparison.png"

    def _base_record(self, task: str) -> Path:
        return self.run_folder(task) / "base.txt"

    def _existing(self, task: str) -> Path:
        if task not in self:
            names = ", ".join(self.tasks())
            raise FileNotFoundError(
                f"There is no task {task!r} in {self.path}. "
                + (f"It holds: {names}." if names else "Train it first, or pass another --store.")
            )
        return self.folder(task)
