"""Captions as other trainers read them: in `NAME.txt` beside a picture, or in `metadata.jsonl`."""

import json
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from leftmod.utils.limits import MAX_CONFIG_BYTES, require_at_most

TABLE_NAME = "metadata.jsonl"
_COLUMNS = ("text", "caption", "prompt")


def read_captions(pictures: Sequence[Path], default: str | None) -> list[str]:
    """Return a caption for each picture of one folder. Those that have none get `default`."""
    listed, captions = _listed(pictures[0].parent / TABLE_NAME), []
    for picture in pictures:
        own = _text(picture.with_suffix(".txt")).strip()
        caption = own or listed.get(normalize("NFC", picture.name)) or default
        if caption is None:
            raise ValueError(
                f"{picture} has no caption. Pass a --prompt, or write one in {picture.stem}.txt "
                f"or in {TABLE_NAME}."
            )
        captions.append(" ".join(caption.split()))
    return captions


def _listed(table: Path) -> dict[str, str]:
    captions: dict[str, str] = {}
    for number, line in enumerate(_text(table).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            name = normalize("NFC", row["file_name"]).replace("\\", "/").removeprefix("./")
            caption = row[next(each for each in _COLUMNS if each in row)].strip()
        except (ValueError, TypeError, KeyError, AttributeError, StopIteration) as error:
            raise ValueError(
                f'Line {number} of {table} must be like {{"file_name": "a.png", "text": "a cat"}}.'
            ) from error
        if captions.setdefault(name, caption) != caption:
            raise ValueError(f"{table} has two captions for {name}. Remove one.")
    return captions


def _text(path: Path) -> str:
    if not path.is_file():
        return ""
    require_at_most(path, MAX_CONFIG_BYTES)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path} ({error}). Save it in UTF-8.") from error
