"""Muon (Jordan et al., 2024): momentum, with each weight matrix's update made orthogonal.

`torch.optim.Muon` takes no convolution weights, and iterates in bfloat16, which most CPUs emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring the singular values of [rows, columns] near one, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """`lr` is the root mean square of an update, and `decay` is decoupled weight decay."""

    def __init__(self, parameters: Iterable[Any], lr: float, decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "decay": decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.lerp_(weight.grad, 1 - group["momentum"])
                update = orthogonalise(weight.grad.lerp(velocity, group["momentum"]).flatten(1))
                weight.mul_(1 - group["lr"] * group["decay"])
                weight.sub_(update.mul_(group["lr"] * max(update.shape) ** 0.5).reshape_as(weight))
