"""Writing files so that a crash leaves the old content or the new, never a part."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

SCRATCH = f".{'[0-9a-f]' * 32}*"  # A glob for what `replacing` writes to.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DamagedError(ValueError):
    """A file is not as it was written, so fetching it again may help."""


def raise_if_out_of_memory(error: Exception) -> None:
    """That is no sign of a damaged file. torch reports it as a plain RuntimeError."""
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        raise error


@contextmanager
def replacing(path: Path, outdated: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a scratch path to write to, which takes the place of `path` once it is on disk.

    If a folder is written there, its files go into `path` one by one, the deepest first and
    the configs last, and whatever else `path` holds stays. `outdated` files go just before.
    """
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder may be a mount point, so its scratch lies inside it.
    scratch = (path if path.is_dir() else path.parent) / f".{uuid.uuid4().hex}{path.suffix}"
    try:
        yield scratch
        files = [each for each in (scratch, *scratch.rglob("*")) if not each.is_dir()]
        for written in files:
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        for each in outdated:
            each.unlink(missing_ok=True)
        if not (scratch.is_dir() and path.is_dir()):
            files = [scratch]
        for written in sorted(files, key=lambda each: (-len(each.parts), each.suffix == ".json")):
            target = path / written.relative_to(scratch)
            target.parent.mkdir(parents=True, exist_ok=True)
            written.replace(target)
    except Exception as error:
        # torch raises a RuntimeError for a failed write, and safetensors an error of its own.
        cause = f"{error.__context__ if isinstance(error, RuntimeError) else ''} {error}"
        if full := next((n for n in _NO_ROOM if os.strerror(n) in cause), None):
            advice = f"Cannot write {path} ({os.strerror(full)}). Free some space, and run again"
            raise OSError(full, advice) from error
        raise
    finally:
        _remove(scratch)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def remove_scratch(folder: Path, suffix: str = "") -> None:
    """Delete what killed writers left behind. No other may be at work on such files."""
    for path in folder.glob(SCRATCH + suffix):
        _remove(path)


@contextmanager
def exclusively(lock: Path, refusal: str) -> Iterator[None]:
    """Hold a lock that the system frees when its process dies, or raise if another has it."""
    from filelock import FileLock

    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock, blocking=False))
        except TimeoutError:
            raise BlockingIOError(f"{refusal}. Wait for it, or stop it.") from None
        yield


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
