"""A folder of adapters, one per task. Only saving and loading import torch."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize
from urllib.parse import unquote

from leftmod.builtin import BASES, NAMED
from leftmod.store.config import CONFIG_NAME, WEIGHTS_NAME, AdapterConfig
from leftmod.utils.files import exclusively, remove_scratch, write_atomically
from leftmod.utils.names import some_of
from leftmod.utils.origin import origin_of, shared_name

if TYPE_CHECKING:
    from leftmod.store.adapter import Adapter
    from leftmod.utils.wrappers import Adaptable

DEFAULT_STORE = "adapters"
MAX_NAME_BYTES = 200
# What a file system forbids, or would read as a way out, a hidden file or the runs' folder.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^[._]|[. ]$')
_DEVICE = re.compile(r"^(?=(con|prn|aux|nul|(com|lpt)[0-9¹²³]|conin\$|conout\$) *(\.|$)).", re.I)


def folder_name(task: str) -> str:
    """Return a task's name as one harmless part of a path."""
    name = _escaped(_DEVICE, _escaped(_UNSAFE, task))  # Windows has its devices in every folder.
    if not task.strip() or len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"A task's name must take 1 to {MAX_NAME_BYTES} bytes, unlike {task!r}.")
    return name


def _escaped(unsafe: re.Pattern[str], name: str) -> str:
    return unsafe.sub(lambda match: f"%{ord(match[0]):02X}", name)


def _place(parent: Path, task: str) -> Path:
    """Return a task's folder, unless the disk would give another task's for it."""
    path, earlier = parent / folder_name(task), parent / _escaped(_UNSAFE, task)
    if earlier != path and earlier.is_dir():  # Release 0.1 did not escape the names of devices.
        path = earlier
    twin = path.with_name(path.name.swapcase())
    if twin.name != path.name and twin.exists() and path.exists():
        names = {normalize("NFC", each.name) for each in parent.iterdir()}
        if normalize("NFC", path.name) not in names:
            raise ValueError(
                f"{parent} has a task that differs from {task!r} only in case, and this disk "
                "cannot tell the two apart. Spell it as that one, or choose another name."
            )
    return path


class AdapterStore:
    """A folder of adapters, one for each task.

    `<task>/` holds what can be shared, and `_runs/<task>/` what belongs to this machine. Any number
    of processes can use one store. Writers of one task take turns, and readers never wait. `task in
    store` tells whether it has a task.

    Args:
        path: The folder. It is created when a task is first saved.

    Raises:
        NotADirectoryError: The path is a file.

    Examples:
        >>> store = leftmod.AdapterStore("adapters")
        >>> model = store.load(leftmod.load_generator("portraits"), "neon")
    """

    def __init__(self, path: str | Path = DEFAULT_STORE) -> None:
        self.path = Path(path).expanduser()
        if self.path.is_file():
            raise NotADirectoryError(f"The store {self.path} is a file. Pass a folder.")

    def tasks(self, base: str | None = None) -> list[str]:
        """List the stored tasks.

        Args:
            base: If given, only the tasks of the base that `leftmod list` calls so.

        Returns:
            Their names, sorted.
        """
        names = (path.parent.name for path in self.path.glob(f"*/{CONFIG_NAME}"))
        tasks = sorted(unquote(name) for name in names if not name.startswith((".", "_")))
        return [task for task in tasks if base is None or self.config(task).base == base]

    def __contains__(self, task: str) -> bool:
        return (self.folder(task) / CONFIG_NAME).exists()

    def folder(self, task: str) -> Path:
        """Locate a task's adapter.

        Args:
            task: The name of the task.

        Returns:
            Its folder, which may not exist.
        """
        return _place(self.path, task)

    def run_folder(self, task: str) -> Path:
        """Return where the task's logs, sample grids and checkpoint go."""
        return _place(self.path / "_runs", task)

    def picture(self, task: str) -> Path:
        """Return where training draws its result. It shows the shots, so it is not for sharing."""
        return self.run_folder(task) / "comparison.png"

    def model_folder(self, task: str) -> Path:
        """Return where a baseline that trains every weight leaves its result, which is a base."""
        return self.run_folder(task) / "model"

    def has_model(self, task: str) -> bool:
        return task not in self and (self.model_folder(task) / "config.json").exists()

    def config(self, task: str) -> AdapterConfig:
        """Read a task's config.

        Args:
            task: The name of the task.

        Returns:
            Its rank, base, training settings and checksum.

        Raises:
            FileNotFoundError: The store has no such task.
        """
        return AdapterConfig.read(self._existing(task))

    def require_free(self, task: str) -> None:
        if task in self or self.has_model(task):
            raise FileExistsError(
                f"The task {task!r} already exists in {self.path}. Choose another name, "
                "or pass --overwrite (overwrite=True in Python) to replace it."
            )

    def save(
        self,
        model: Adaptable,
        task: str,
        overwrite: bool = False,
        *,
        training: Mapping[str, Any] | None = None,
    ) -> Path:
        """Store one of a model's tasks.

        Args:
            model: A model that has adapters.
            task: The name of the task.
            overwrite: Whether to replace a task of that name.
            training: Plain values to record about how it was trained.

        Returns:
            The adapter's folder.

        Raises:
            FileExistsError: The store has this task, and `overwrite` is False.
            ValueError: The model has no such task.
        """
        from leftmod.adapters import bare
        from leftmod.store.adapter import Adapter

        return self.add(Adapter.of(model, task, training), task, overwrite, origin_of(bare(model)))

    def add(self, adapter: Adapter, task: str, overwrite: bool, origin: str | None = None) -> Path:
        """Store an adapter under a name, and note where its base lies."""
        folder, record = self.folder(task), self._base_record(task)
        with self._writing(task):
            if not overwrite:
                self.require_free(task)
            remove_scratch(folder)
            # Until the adapter has been replaced, the record must serve the old one too.
            write_atomically(record, os.fsencode("\0".join([*_entries(record), origin or ""])))
            adapter.write(folder)
            if origin:
                write_atomically(record, os.fsencode(origin))
        return folder

    def load[Model: Adaptable](self, model: Model, task: str, *, trainable: bool = False) -> Model:
        """Add a stored task to a model, and activate it.

        Args:
            model: The base that the task was trained on.
            task: The name of the task.
            trainable: Whether the factors require gradients.

        Returns:
            The same model.

        Raises:
            FileNotFoundError: The store has no such task.
            ValueError: An adapter is damaged, or was made for another base.
        """
        return self.load_all(model, [task], trainable=trainable)

    def load_all[Model: Adaptable](
        self, model: Model, tasks: Iterable[str] | None = None, *, trainable: bool = False
    ) -> Model:
        """Add many tasks to a model, faster than one by one. The last is left active.

        Args:
            model: The base that the tasks were trained on.
            tasks: Their names. By default all are loaded.
            trainable: Whether the factors require gradients.

        Returns:
            The same model.

        Raises:
            FileNotFoundError: The store has no such task.
            ValueError: An adapter is damaged, or was made for another base.
        """
        from leftmod.adapters import install
        from leftmod.store.adapter import Adapter
        from leftmod.store.host import Host

        host, fitted = Host(model), []
        for task in self.tasks() if tasks is None else tasks:
            folder = self._existing(task)
            fitted.append(host.fit(Adapter.read(folder), folder, task, trainable, check_base=True))
        if fitted:
            install(model, *fitted)
        return model

    def delete(self, task: str) -> None:
        """Remove a task, finished or not, and its runs. Other files in its folder stay.

        Args:
            task: The name of the task.

        Raises:
            FileNotFoundError: The store has no such task.
            OSError: Another process is training it.
        """
        folder = self.folder(task) if self.run_folder(task).exists() else self._existing(task)
        with self.training(task), self._writing(task):
            if folder.is_symlink():
                folder.unlink()
            for name in (CONFIG_NAME, WEIGHTS_NAME):  # In this order, no half of a task is seen.
                (folder / name).unlink(missing_ok=True)
            remove_scratch(folder)
            with suppress(OSError):
                folder.rmdir()
            shutil.rmtree(self.run_folder(task), ignore_errors=True)

    def base_of(self, task: str) -> str:
        """Find a task's base.

        Args:
            task: The name of the task.

        Returns:
            A source for `load_generator`, or only the base's name if the store knows of none.

        Raises:
            FileNotFoundError: The store has no such task.
        """
        config = self.config(task)

        def records() -> Iterator[Path]:
            yield self._base_record(task)
            if config.base not in (*BASES, *NAMED):  # A pulled task has no record of its own.
                yield from self.path.glob("_runs/*/base.txt")

        origins = (origin for record in records() for origin in _entries(record))
        known = (origin for origin in origins if shared_name(origin) == config.base)
        return config.base_source if config.base_revision else next(known, config.base)

    def note_shots(self, task: str, folder: Path) -> None:
        """Note where the pictures lie that the task, as it is stored now, was trained on."""
        note = f"{self._version(task)}\0{folder.expanduser().resolve()}"
        write_atomically(self.run_folder(task) / "shots.txt", os.fsencode(note))

    def shots_of(self, task: str) -> Path | None:
        """Return that folder, unless it is gone or the task has been replaced."""
        checksum = self._version(task)
        match _entries(self.run_folder(task) / "shots.txt"):
            case [noted, folder] if noted == checksum and Path(folder).is_dir():
                return Path(folder)
        return None

    @contextmanager
    def training(self, task: str, overwrite: bool = True) -> Iterator[None]:
        """Keep the task's run folder to this process, or raise if another has it."""
        refusal = f"Another process is training {task!r} in {self.path}"
        with exclusively(self._lock_file(task, "train"), refusal):
            if not overwrite:  # Another run may have finished since this one began.
                self.require_free(task)
            yield

    def _version(self, task: str) -> str:
        return "model" if self.has_model(task) else self.config(task).checksum

    def _writing(self, task: str) -> AbstractContextManager[object]:
        from filelock import FileLock

        return FileLock(self._lock_file(task, "write"))

    def _lock_file(self, task: str, purpose: str) -> Path:
        return self.path / "_runs" / ".locks" / f"{folder_name(task)}.{purpose}"

    def _base_record(self, task: str) -> Path:
        return self.run_folder(task) / "base.txt"

    def _existing(self, task: str) -> Path:
        if task not in self:
            if self.has_model(task):
                raise ValueError(
                    f"{task!r} is a whole model, and no adapter. Use it alone in generate or "
                    f"evaluate, or pass --base {self.model_folder(task)}."
                )
            names = some_of(self.tasks())
            raise FileNotFoundError(
                f"There is no task {task!r} in {self.path}. "
                + (f"It holds: {names}." if names else "Train it first, or pass another --store.")
            )
        return self.folder(task)


def _entries(record: Path) -> list[str]:
    with suppress(FileNotFoundError):
        return [entry for entry in os.fsdecode(record.read_bytes()).split("\0") if entry]
    return []
