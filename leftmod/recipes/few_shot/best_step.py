"""A run's watch on itself, which needs no held-out pictures."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

ENOUGH_VARIETY, PENALTY = 0.6, 10
SOME_COPIES = 0.3  # In a narrow domain, such as cartoons, this many samples resemble a shot anyway.


class BestStep(nn.Module):
    """Keeps the parameters of the check that came closest to the shots, with variety, uncopied."""

    values: Tensor
    score: Tensor
    step: Tensor

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.watched = parameters
        self.register_buffer("values", parameters_to_vector(parameters).detach().clone())
        self.register_buffer("score", torch.zeros(()))
        self.register_buffer("step", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def consider(self, step: int, closeness: Tensor, variety: Tensor, copying: Tensor) -> None:
        """`closeness` is a distance, so lower is better."""
        faults = (1 - variety / ENOUGH_VARIETY).clamp(min=0) + (copying - SOME_COPIES).clamp(min=0)
        score = closeness * (1 + PENALTY * faults)
        if score.isfinite() and (not self.step or score < self.score):
            self.values.copy_(parameters_to_vector(self.watched))
            self.score.copy_(score)
            self.step.fill_(step)

    @torch.no_grad()
    def restore(self) -> None:
        if not self.step:
            return
        parts = self.values.split([parameter.numel() for parameter in self.watched])
        for parameter, part in zip(self.watched, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))
