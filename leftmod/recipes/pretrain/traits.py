"""The table that says which traits each training image has."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import torch
from torch import Tensor

_NO_TRAIT = r"|file_name|unnamed: \d+"


def read_traits(table: Path, images: Sequence[str]) -> Tensor:
    """Return [images, traits]: each cell of the CSV file, as an index among all distinct values.

    The column `file_name` is the image's path within the data, and each other column is a trait.
    """
    try:
        lines = [*filter(str.strip, table.read_text(encoding="utf-8-sig").splitlines(True)), ""]
        reader = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
        header, *body = ([normalize("NFC", cell).strip() for cell in row] for row in reader)
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"Cannot read {table} ({error}). Save it as CSV in UTF-8.") from error
    header = [name.casefold() for name in header]
    # A column with no name is pandas' index, or follows a trailing comma.
    columns = [i for i, name in enumerate(header) if not re.fullmatch(_NO_TRAIT, name)]
    if "file_name" not in header or not columns:
        raise ValueError(
            f"{table} needs a first line of comma-separated column names: "
            "file_name, and one or more traits."
        )
    rows: dict[str, list[tuple[int, str]]] = {}
    for row in filter(any, body):
        row += [""] * len(header)
        name, own = _path(row[header.index("file_name")]), [(i, row[i].casefold()) for i in columns]
        if rows.setdefault(name, own) != own:
            raise ValueError(f"{table} has two rows for {name}, which differ. Remove one.")
    if missing := [image for image in images if _path(image) not in rows]:
        raise ValueError(
            f"{table} has no row for {missing[0]} ({len(missing)} missing in all). "
            "Add a row for each image."
        )
    values: dict[tuple[int, str], int] = {}
    cells = [rows[_path(image)] for image in images]
    return torch.tensor([[values.setdefault(cell, len(values)) for cell in row] for row in cells])


def _path(name: str) -> str:
    return normalize("NFC", name).replace("\\", "/").removeprefix("./")
