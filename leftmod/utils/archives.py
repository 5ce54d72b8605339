"""A zip file of pictures, read as the folder that it was made from."""

import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from leftmod.utils.limits import MAX_PICTURES, MAX_UNPACKED_BYTES, require_at_most


@contextmanager
def unpacked(data: Path) -> Iterator[Path]:
    """Yield `data` itself, or if it is a zip file, a temporary folder of its content."""
    if data.suffix.lower() != ".zip" or data.is_dir():
        yield data
        return
    with tempfile.TemporaryDirectory() as scratch:
        _extract(data, folder := Path(scratch))
        while len(inner := _visible(folder)) == 1 and inner[0].is_dir():
            folder = inner[0]
        try:
            yield folder
        except ValueError as error:  # It names a picture, which the user knows by the zip file.
            raise ValueError(str(error).replace(scratch, str(data))) from error


def _extract(path: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if len(members) > MAX_PICTURES:
                raise ValueError(f"{path} holds over {MAX_PICTURES:,} files. Pass a part of them.")
            require_at_most(path, MAX_UNPACKED_BYTES, sum(each.file_size for each in members))
            for member in members:  # Some Windows programs write backslashes.
                member.filename = member.filename.replace("\\", "/")
            archive.extractall(folder, members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(
            f"Cannot unpack {path} ({error}). Fetch it again, or unpack it and pass the folder."
        ) from error


def _visible(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
