"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class DamagedError(ValueError):
    """A file is not as it was written, so fetching it again may help."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to, which takes the place of `path` once it is on disk.

    If a folder is written there, its files go into `path` one by one, the deepest first, and
    whatever else `path` holds stays.
    """
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        files = [each for each in (scratch, *scratch.rglob("*")) if not each.is_dir()]
        for written in files:
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        if not (scratch.is_dir() and path.is_dir()):
            files = [scratch]
        for written in sorted(files, key=lambda each: -len(each.parts)):
            target = path / written.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            written.replace(target)
    finally:
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def remove_scratch(folder: Path) -> None:
    """Delete what killed writers left behind. No other may be at work in the folder."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}.*"):
        path.unlink(missing_ok=True)
