"""The table that says which traits each training image has."""

import csv
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor


def read_traits(table: Path, images: Sequence[str]) -> Tensor:
    """Return [images, traits]: each cell of the CSV file, as an index among all distinct values.

    The column `file_name` is the image's path within the data, and each other column is a trait.
    """
    try:
        with table.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(filter(str.strip, file), restval="")
            names = [name for name in reader.fieldnames or () if name != "file_name"]
            if not names or names == reader.fieldnames:
                raise ValueError(
                    f"{table} needs a first line of comma-separated column names: "
                    "file_name, and one or more traits."
                )
            rows = {row["file_name"].strip(): row for row in reader}
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"Cannot read {table} ({error}). Save it as CSV in UTF-8.") from error
    if missing := [image for image in images if image not in rows]:
        raise ValueError(
            f"{table} has no row for {missing[0]} ({len(missing)} missing in all). "
            "Add a row for each image."
        )
    values: dict[tuple[str, str], int] = {}
    cells = [[(name, rows[image][name].strip()) for name in names] for image in images]
    return torch.tensor([[values.setdefault(cell, len(values)) for cell in row] for row in cells])
