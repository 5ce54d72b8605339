"""How a run reports on itself: to Accelerate's trackers, and to callbacks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, filter_trackers
from accelerate.utils import is_tensorboard_available
from torch import nn

from leftmod.settings import RunSettings
from leftmod.training.average import MovingAverage
from leftmod.training.recipe import Losses, Recipe

PROJECT = "leftmod"


@dataclass
class Progress:
    """What a callback is told after each step.

    Attributes:
        step: The number of steps done, from 1.
        steps: The number of steps in the run.
        losses: This process's share of the step's losses. They are tensors on the device, so a
            callback that reads none does not make the host wait.

    Examples:
        >>> seen = []
        >>> model = leftmod.train("mine", "photos/", steps=2, callback=seen.append)
        >>> [progress.step for progress in seen]
        [1, 2]
    """

    step: int
    steps: int
    losses: Losses
    _recipe: Recipe
    _average: MovingAverage
    _trackers: list[GeneralTracker]

    @contextmanager
    def generator(self) -> Iterator[nn.Module]:
        """Lend the generator for the length of a `with` block.

        Yields:
            The generator as it would be if the run ended now.
        """
        with self._average.applied():
            yield self._recipe.get_submodule("generator")

    def log(self, values: Mapping[str, float]) -> None:
        """Send values to the run's trackers.

        Args:
            values: Numbers by name.
        """
        log(self._trackers, values, self.step)


Callback = Callable[[Progress], object]


def trackers(settings: RunSettings, folder: Path) -> list[GeneralTracker]:
    """Build the trackers that the settings name. Accelerate would pass over a missing one."""
    built = []
    for each in settings.log_with or (["tensorboard"] if is_tensorboard_available() else []):
        if not (found := filter_trackers([each], folder)):
            raise ValueError(f"The tracker {each} is not installed. Install it, or leave it out.")
        for tracker in found:
            if not isinstance(tracker, GeneralTracker):
                kind, name = LOGGER_TYPE_TO_CLASS[str(tracker)], str(tracker)
                where = [folder] if kind.requires_logging_directory else []
                tracker = kind(name if name == "tensorboard" else PROJECT, *where)
            built.append(tracker)
    return built


def log(trackers: list[GeneralTracker], values: Mapping[str, Any], step: int) -> None:
    for tracker in trackers:
        tracker.log({name: float(value) for name, value in values.items()}, step=step)
