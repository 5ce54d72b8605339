"""Which pictures a dataset has, and their classes.

The list is kept in a temporary SQLite file, so its length costs no memory.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from leftmod.images import is_image

LAYOUT = "Give each class one folder, with its pictures directly inside"


class Picture(NamedTuple):
    path: Path
    label: int


@dataclass
class Catalog:
    """Pictures are numbered by class and then by name, so each class is a range of numbers."""

    root: Path
    database: Path
    classes: dict[str, range]
    digest: str  # Of the pictures' names and sizes.

    def __len__(self) -> int:
        return next(reversed(self.classes.values())).stop

    def __getitem__(self, number: int) -> Picture:
        query = "SELECT class, name, label FROM pictures WHERE rowid = ?"
        folder, name, label = self._first(query, int(number) + 1)
        return Picture(self.root / os.fsdecode(folder) / os.fsdecode(name), label)

    def split(self, count: int) -> tuple["Catalog", list[range]]:
        """Return a catalog without the last `count` classes, and the numbers of their pictures."""
        classes = [*self.classes.items()]
        kept, aside = classes[: len(classes) - count], classes[len(classes) - count :]
        return replace(self, classes=dict(kept)), [numbers for _, numbers in aside]

    def count_paired(self) -> int:
        """Count the pictures whose name occurs in another class too."""
        return int(self._first("SELECT count(*) FROM paired")[0])

    def pair(self, place: int, share: float) -> tuple[Picture, Picture]:
        """Return the paired picture at `place`, and among its namesakes, the one at `share`."""
        name, row = self._first("SELECT name, row FROM paired WHERE rowid = ?", place + 1)
        others = "FROM pictures WHERE name = ? AND rowid != ?"
        (count,) = self._first(f"SELECT count(*) {others}", name, row)
        query = f"SELECT rowid {others} ORDER BY rowid LIMIT 1 OFFSET ?"
        return self[row - 1], self[self._first(query, name, row, int(share * count))[0] - 1]

    def _first(self, query: str, *values: int | bytes) -> Any:
        address = f"{self.database.as_uri()}?immutable=1&mode=ro"
        with closing(sqlite3.connect(address, uri=True)) as connection:  # Workers cannot share one.
            return connection.execute(query, values).fetchone()


@contextmanager
def catalogued(root: str | Path, listing: str | Path | None = None) -> Iterator[Catalog]:
    """List a folder of class folders, or those of its pictures that a list file names."""
    root = Path(root).expanduser()
    if not root.is_dir():
        cause = "is a file" if root.exists() else "does not exist"
        raise FileNotFoundError(f"{root} {cause}. Pass a folder that has one folder per class.")
    found = _in_folders(root) if listing is None else _in_list(root, Path(listing).expanduser())
    rows = (
        (os.fsencode(folder), os.fsencode(name), (root / folder / name).stat().st_size)
        for folder, name in found
    )
    with TemporaryDirectory(prefix="funit-") as scratch:
        database = Path(scratch, "catalog.sqlite")
        with closing(sqlite3.connect(database)) as connection, connection:
            counts, digest = _index(connection, rows)
        if len(counts) < 2:
            held = f"only one class, {next(iter(counts))!r}" if counts else "no pictures"
            raise ValueError(f"{listing or root} has {held}. FUNIT needs two classes or more.")
        ends = accumulate(counts.values())
        ranges = {
            name: range(end - counts[name], end) for name, end in zip(counts, ends, strict=True)
        }
        yield Catalog(root, database, ranges, digest)


def _index(
    connection: sqlite3.Connection, rows: Iterator[tuple[bytes, bytes, int]]
) -> tuple[dict[str, int], str]:
    connection.execute("CREATE TEMP TABLE found (class, name, size, UNIQUE (class, name))")
    connection.executemany("INSERT OR IGNORE INTO found VALUES (?, ?, ?)", rows)
    connection.execute(
        "CREATE TABLE pictures AS SELECT class, name, dense_rank() OVER (ORDER BY class) - 1 "
        "AS label FROM found ORDER BY class, name"
    )
    connection.execute("CREATE INDEX names ON pictures (name)")
    connection.execute(
        "CREATE TABLE paired AS SELECT name, rowid AS row FROM pictures WHERE name IN "
        "(SELECT name FROM pictures GROUP BY name HAVING count(*) > 1) ORDER BY rowid"
    )
    hashed = hashlib.sha256()
    for row in connection.execute("SELECT * FROM found ORDER BY class, name"):
        hashed.update(repr(row).encode())
    counts = connection.execute("SELECT class, count(*) FROM found GROUP BY class ORDER BY class")
    return {os.fsdecode(name): count for name, count in counts}, hashed.hexdigest()[:32]


def _in_folders(root: Path) -> Iterator[tuple[str, str]]:
    folders = sorted(_subfolders(root))
    if not folders:
        raise ValueError(f"{root} has no class folders. {LAYOUT}, and pass the folder above them.")
    for folder in folders:
        empty = True
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_image(folder / entry.name):
                    empty = False
                    yield folder.name, entry.name
        inner = (each for each in _subfolders(folder) if any(map(is_image, each.rglob("*"))))
        if nested := next(inner, None):
            raise ValueError(
                f"The class {folder} has pictures in a folder of its own, {nested.name!r}. "
                f"{LAYOUT}. If {folder} is the one that holds the classes, pass it instead."
            )
        if empty:
            raise ValueError(f"The class {folder} has no pictures. Add some, or remove the folder.")


def _subfolders(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith((".", "__MACOSX")):
                yield folder / entry.name


def _in_list(root: Path, listing: Path) -> Iterator[tuple[str, str]]:
    """Each line is a path under the root, and its first part is the class."""
    with listing.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(map(str.strip, lines), 1):
            if not line:
                continue
            path = PurePosixPath(line.replace("\\", "/"))
            where = f"Line {number} of {listing}, {line[:200]!r},"
            if len(path.parts) < 2 or path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{where} must have the form CLASS/PICTURE, under {root}.")
            if not (root / path).is_file():
                raise FileNotFoundError(
                    f"{where} is not in {root}. Pass the folder that the list's paths start from."
                )
            yield path.parts[0], "/".join(path.parts[1:])
