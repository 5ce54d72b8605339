"""The tasks of a study, each with its shots and the pictures that it is scored against."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from leftmod.builtin import TASKS
from leftmod.images import find_images
from leftmod.inference.view import GeneratorView
from leftmod.jobs.train import read_shots


@dataclass
class Task:
    name: str
    folder: Path
    reference: Path
    shots: Tensor
    oracle: Path | None  # What a perfect adapter would draw.


def read_tasks(
    folders: Iterable[str | Path], references: str | Path | None, view: GeneratorView
) -> list[Task]:
    tasks = []
    for given in folders:
        root = Path(given).expanduser()
        root = (root if root.exists() else TASKS.get(str(given), root)).resolve()
        folder = root / "shots" if (root / "shots").is_dir() else root
        reference = root / "held-out" if (root / "held-out").is_dir() else folder
        reference = Path(references).expanduser() / root.name if references else reference
        if len(find_images(reference)) < 2:
            raise ValueError(f"A score needs two or more pictures in {reference}.")
        shots, oracle = read_shots(find_images(folder), view), root / "oracle"
        tasks.append(Task(root.name, folder, reference, shots, oracle if oracle.is_dir() else None))
    if not tasks or len({task.name for task in tasks}) < len(tasks):
        raise ValueError("Pass one or more tasks, whose folders have different names.")
    return tasks
