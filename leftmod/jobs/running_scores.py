"""Scores against held-out pictures, taken while a task trains."""

import json
import time
from pathlib import Path
from typing import Any

from leftmod.images import find_images
from leftmod.jobs.score import evaluate
from leftmod.metrics.features import Features
from leftmod.training import Progress
from leftmod.utils.files import write_atomically

FILE_NAME = "scores.json"
LOGGED = ("frechet_distance", "kid", "precision", "recall")


class RunningScores:
    """A callback that scores every so many steps, for the trackers and for `scores.json`.

    Each row has the step, and the seconds since this object was made, apart from scoring.
    """

    def __init__(
        self, folder: Path, reference: str | Path, every: int, count: int, features: str
    ) -> None:
        if every < 1 or min(count, len(find_images(reference))) < 2:
            raise ValueError(
                "Scores need a --score-every of 1 or more, a --count of 2 or more, "
                f"and two or more pictures in {reference}."
            )
        Features(features)  # A wrong name or a failed download shows before training.
        self.path, self.reference, self.every = folder / FILE_NAME, reference, every
        self.options: dict[str, Any] = {"count": count, "features": features}
        self.rows: list[dict[str, float]] | None = None
        self.start = time.perf_counter()

    def __call__(self, progress: Progress) -> None:
        if self.rows is None:  # A resumed run goes on from its earlier rows.
            self.rows = [
                row for row in read_scores(self.path.parent) if row["step"] < progress.step
            ]
            self.start -= self.rows[-1]["seconds"] if self.rows else 0
        if progress.step % self.every and progress.step < progress.steps:
            return
        seconds = time.perf_counter() - self.start
        with progress.generator() as generator:
            scores = evaluate(generator, self.reference, **self.options)
        progress.log(kept := {name: scores[name] for name in LOGGED})
        self.rows.append({"step": progress.step, "seconds": seconds, **kept})
        write_atomically(self.path, json.dumps(self.rows, indent=1).encode())
        self.start = time.perf_counter() - seconds


def read_scores(folder: Path) -> list[dict[str, float]]:
    """Return the rows that the run in a folder has written."""
    path = folder / FILE_NAME
    return json.loads(path.read_bytes()) if path.exists() else []
