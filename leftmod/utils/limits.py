"""The sizes past which input is refused. Each is well above real use."""

from pathlib import Path

MAX_PIXELS = 300_000_000  # Of one picture. The largest phone photos have 200 million.
MAX_PICTURES = 2_000_000  # In one folder.
MAX_HELD_BYTES = 64 * 10**9  # Of the pictures that a run holds in memory.
MAX_UNPACKED_BYTES = 200 * 10**9  # Of a zip file of pictures.
MAX_RANK = 256
MAX_CHECKPOINT_BYTES = 20 * 10**9
MAX_CONFIG_BYTES = 16 * 10**6
MAX_LAYERS = 256  # In one list of a network's layers.
MAX_PICKLE_OPERATIONS = 2_000_000


class LimitError(ValueError):
    """The input may well be sound, and is too large."""


def require_at_most(path: Path, most: int, size: int | None = None) -> None:
    """`size` is what the file unpacks to, if that is not its size on disk."""
    if (size := path.stat().st_size if size is None else size) > most:
        raise LimitError(
            f"{path} holds {size:,} bytes, and the limit for such a file is {most:,}. "
            "Check that it is the file that you meant."
        )
