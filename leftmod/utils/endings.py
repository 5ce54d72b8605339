"""Telling a picture whose download stopped. Its end is zeros, which many decoders accept."""

import mmap
from pathlib import Path

from PIL import ImageFile

ZEROS = bytes(64)
_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9"}
_LAST_BYTES = {"JPEG2000": b"\xff\xd9", "GIF": b"\0;", "QOI": b"\0\1"}


def stops_short(path: Path, image: ImageFile.ImageFile) -> bool:
    """`image` is the file, opened and not yet decoded. Zeros after a whole picture are no fault."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content[-len(ZEROS) :] != ZEROS:
            return False
        if mark := _END_MARKS.get(image.format or ""):
            return content.find(mark, image.fp.tell() if image.fp else 0) < 0
        whole = content[:]
    written = whole.rstrip(b"\0")
    if mark := _LAST_BYTES.get(image.format or ""):
        return not written.endswith(mark)
    if image.format not in ("WEBP", "AVIF", "HEIF"):
        return False
    end = 8 + int.from_bytes(whole[4:8], "little") if image.format == "WEBP" else _data_end(whole)
    notes = (image.info.get(name) or b"" for name in ("exif", "xmp"))
    endings = tuple(filter(None, (each.rstrip(b"\0")[-8:] for each in notes)))
    return len(written) <= end - len(ZEROS) and not written.endswith(endings)


def _data_end(content: bytes) -> int:
    """Return where the last box of coded pictures ends, in an ISO media file."""
    start = end = 0
    while start < len(content) and (kind := content[start + 4 : start + 8]).strip(b"\0"):
        size = int.from_bytes(content[start : start + 4]) or len(content) - start
        start += max(8, int.from_bytes(content[start + 8 : start + 16]) if size == 1 else size)
        end = start if kind == b"mdat" else end
    return end
