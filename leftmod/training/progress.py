"""How a run reports on itself: to Accelerate's trackers, and to callbacks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker, filter_trackers

from leftmod.settings import RunSettings
from leftmod.training.average import MovingAverage
from leftmod.training.recipe import Losses, Recipe

PROJECT = "leftmod"


@dataclass
class Progress:
    """What a callback is told after a step.

    `step` counts from 1 to `steps`. `losses` are this process's share of the step's losses. They
    are tensors on the device, so a callback that reads none does not make the host wait.
    """

    step: int
    steps: int
    losses: Losses
    _recipe: Recipe
    _average: MovingAverage
    _accelerator: Accelerator

    @contextmanager
    def generator(self) -> Iterator[Any]:
        """Give the generator as it would be if the run ended now, for use inside the block."""
        with self._average.applied():
            yield self._recipe.generator

    def log(self, values: Mapping[str, float]) -> None:
        """Send values to the run's trackers."""
        self._accelerator.log(dict(values), step=self.step)


Callback = Callable[[Progress], object]


def trackers(settings: RunSettings, folder: Path) -> list[Any]:
    """Return Accelerate's `log_with`. It would pass over a missing tracker in silence."""
    chosen = settings.log_with or ("tensorboard",)
    for each in chosen:
        if not filter_trackers([each], folder):
            raise ValueError(f"The tracker {each} is not installed. Install it, or leave it out.")
    return [TensorBoardTracker(each, folder) if each == "tensorboard" else each for each in chosen]
