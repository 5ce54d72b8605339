"""A file or folder that may hold a model. It is read once, however many backbones look at it."""

import argparse
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from leftmod.utils.files import DamagedError, raise_if_out_of_memory
from leftmod.utils.limits import MAX_CHECKPOINT_BYTES, MAX_CONFIG_BYTES, LimitError, require_at_most
from leftmod.utils.pickles import unpickle


class Source:
    """A file or folder that a backbone reads without running code from it.

    Args:
        path: The file or folder.

    Examples:
        >>> source = leftmod.Source(pathlib.Path("my-base"))
        >>> source.json("config.json")["architecture"]
        'stylegan2'
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: ValueError | None = None  # Why `content` is None.

    @cached_property
    def content(self) -> Any:
        """What a file from `torch.save`, safetensors or NVIDIA holds, or else None."""
        if not self.path.is_file():
            return None
        require_at_most(self.path, MAX_CHECKPOINT_BYTES, self._size)
        with self.path.open("rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
            head = file.read(32)
            file.seek(0)
            try:
                if head.startswith(b"PK\3\4"):
                    return torch.load(file, map_location="cpu", weights_only=True)
                if head[4:9] == b"\0\0\0\0{":
                    return safetensors.torch.load_file(self.path)
                return unpickle(file)
            except Exception as error:  # Bytes of another kind can raise nearly anything in pickle.
                self.problem = self._explain(error, head)
                return None

    def json(self, name: str) -> dict[str, Any]:
        """Read a JSON file of the folder.

        Args:
            name: The file's name.

        Returns:
            Its entries, or none if there is no such file.

        Raises:
            ValueError: The file is damaged or too large.
        """
        path = self.path / name
        if not path.is_file():
            return {}
        require_at_most(path, MAX_CONFIG_BYTES)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise DamagedError(f"{path} is damaged ({error}). Copy the base again.") from error

    def entry(self, name: str) -> Any:
        """Look into a checkpoint that is a dict.

        Args:
            name: A key.

        Returns:
            Its value, or None.
        """
        return self.content.get(name) if isinstance(self.content, Mapping) else None

    def state(self, *parts: str) -> dict[str, Tensor]:
        """Read a checkpoint's state dict.

        Args:
            *parts: Keys under which it may lie. With none of them, the whole file is taken.

        Returns:
            The tensors, without the prefixes that torch's wrappers add.

        Raises:
            ValueError: The file is smaller than its tensors.
        """
        found: tuple[Any, ...] = (*map(self.entry, parts), self.content, {})
        state = {
            re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value
            for key, value in next(each for each in found if isinstance(each, Mapping)).items()
            if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
        }
        # Views of one small storage can stand for any amount of memory.
        if sum(map(torch.numel, state.values())) > 4 * self._size + 10**6:
            raise DamagedError(f"{self.path} is smaller than its tensors. Download it again.")
        return state

    @cached_property
    def _size(self) -> int:
        """The bytes that a file takes, once any compression is undone."""
        if not self.path.is_file():
            return 0
        # If its directory is damaged, `content` says so.
        with (
            suppress(zipfile.BadZipFile, NotImplementedError, ValueError, OSError),
            zipfile.ZipFile(self.path) as archive,
        ):
            return max(self.path.stat().st_size, sum(each.file_size for each in archive.infolist()))
        return self.path.stat().st_size

    def _explain(self, error: Exception, head: bytes) -> ValueError:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if (
            isinstance(error, pickle.UnpicklingError)
            and named
            and head.startswith((b"\x80", b"PK"))
        ):
            cause = (
                f"it calls for the code {named[1]!r}, and code in a file is never run. "
                "Pass a checkpoint that holds state dicts, or one of NVIDIA's own pickles"
            )
        elif isinstance(error, LimitError):
            cause = f"{error}. Pass a checkpoint that holds the networks alone"
        elif head.startswith(b"version https://git-lfs"):
            cause = "it is a Git LFS pointer. Run `git lfs pull` to fetch the checkpoint"
        else:
            cause = "it is damaged, or is not a PyTorch checkpoint or a pickle. Download it again"
        problem = ValueError(f"Cannot open {self.path}: {cause}.")
        problem.__cause__ = error
        return problem


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file if its numbers or shapes are such that no network can be made of them."""
    try:
        yield
    except (ArithmeticError, LookupError, RuntimeError, TypeError) as error:
        raise_if_out_of_memory(error)
        raise DamagedError(f"{path} is damaged ({error!r}). Copy or download it again.") from error
