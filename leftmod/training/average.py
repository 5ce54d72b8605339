"""An exponential moving average of parameters."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from leftmod.utils.private import lerp_all


class MovingAverage:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.values = [parameter.detach().clone() for parameter in parameters]

    @torch.no_grad()
    def update(self, half_life: float) -> None:
        if self.values:
            lerp_all(self.values, self.parameters, 1 - 0.5 ** (1 / half_life))

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the parameters' values with their averages."""
        for parameter, value in zip(self.parameters, self.values, strict=True):
            current = parameter.clone()
            parameter.copy_(value)
            value.copy_(current)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
