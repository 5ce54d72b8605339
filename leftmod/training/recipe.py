"""What the loop asks of a training method."""

from abc import ABC, abstractmethod

from torch import Tensor, nn
from torch.optim import Optimizer

from leftmod.training.step import Losses, Step

__all__ = ["Losses", "Recipe"]


class Recipe(nn.Module, ABC):
    """Networks, their optimisers, and one step of learning.

    A checkpoint holds the optimisers, their parameters and the module's buffers. A recipe that
    keeps no other state, and draws its random numbers from torch, resumes exactly.

    Attributes:
        optimizers: Every optimiser that `step` uses.
        periods: If set, a GPU may replay steps as CUDA graphs. They must differ only in which of
            these numbers divide their index, take lists of tensors, and read no value on the host.

    Examples:
        >>> class Mean(leftmod.training.Recipe):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.mean = torch.nn.Parameter(torch.zeros(()))
        ...         self.optimizers = [torch.optim.SGD([self.mean], 0.1)]
        ...
        ...     def step(self, step):
        ...         step.descend(self.losses, *self.optimizers)
        ...
        ...     def losses(self, batch):
        ...         return {"error": (batch - self.mean).square().mean()}
    """

    optimizers: list[Optimizer]
    periods: tuple[int, ...] | None = None

    @abstractmethod
    def step(self, step: Step) -> None:
        """Learn from one batch, by calling `step.descend` once for each update."""

    def checks_at(self, steps_done: int) -> bool:
        """Tell whether `check` should run after this step."""
        return False

    def check(self, step: Step) -> Losses:
        """Measure the run so far, with the moving average in place. The result is logged."""
        return {}

    def finish(self) -> None:
        """Leave the networks as the run's result. The moving average is already in place."""

    def samples(self) -> dict[str, Tensor]:
        """Return captioned images [n, 3, h, w] in [-1, 1] that show how far training has come."""
        return {}

    def averaged(self) -> list[Tensor]:
        """Return the parameters that end the run, and draw its samples, as a moving average."""
        return []

    def half_life(self, steps_done: int) -> float:
        """Return the moving average's half-life in steps. It grows, so the start is forgotten."""
        return 0.05 * steps_done

    def lr_schedule(self, progress: float) -> float:
        """Return the factor on all learning rates, at a share of the run from 0 to 1."""
        return 1.0
