"""Training and scoring for the supplement's tables. A finished run is kept, and not repeated."""

import json
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

import leftmod
from leftmod.utils.devices import best_device
from leftmod.utils.files import write_atomically


@dataclass(frozen=True)
class Task:
    name: str
    base: str
    shots: Path
    held_out: Path


def label_of(settings: Mapping[str, Any]) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(settings.items()))


class Run:
    """One task learned with one choice of settings, in a folder of its own."""

    def __init__(self, out: Path, task: Task, **settings: Any) -> None:
        self.task, self.settings = task, settings
        self.folder = out / "runs" / task.name / label_of(settings)

    def seconds(self) -> float:
        """Train, and return how long it took. An interrupted run starts over, to be timed whole."""
        record = self.folder / "seconds.json"
        if not record.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            task, start = self.task, time.perf_counter()
            try:
                leftmod.train(task.name, task.shots, task.base, store=self.folder, **self.settings)
            except leftmod.CollapseError as error:  # An ablation that collapses is a result too.
                shutil.copytree(error.folder, leftmod.AdapterStore(self.folder).folder(task.name))
            write_atomically(record, json.dumps(time.perf_counter() - start).encode())
        return float(json.loads(record.read_bytes()))

    def generator(self) -> nn.Module:
        self.seconds()
        generator = leftmod.load_generator(self.task.base)
        leftmod.AdapterStore(self.folder).load(generator, self.task.name)
        return generator.to(best_device())

    def scores(self, count: int, features: str) -> dict[str, Any]:
        record = self.folder / f"{features}-{count}.json"
        if not record.exists():
            held_out, shots = self.task.held_out, self.task.shots
            scores = leftmod.evaluate(
                self.generator(), held_out, shots=shots, count=count, features=features
            )
            write_atomically(record, json.dumps(scores).encode())
        return {**json.loads(record.read_bytes()), "seconds": self.seconds()}


def print_table(title: str, rows: Sequence[Sequence[object]]) -> None:
    """Print Markdown. The first row is the header."""
    header, *body = ([_cell(value) for value in row] for row in rows)
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"
