"""One step's updates, over any number of processes and accumulated passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from leftmod.utils.devices import computing_in

Losses = dict[str, Tensor]
Game = Callable[[Any], Sequence[Losses]]


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


@dataclass
class Step:
    """What a recipe is given for one step, with which it updates its networks.

    Attributes:
        index: The number of steps before this one.
        losses: The losses so far in this step, by name.

    Examples:
        >>> def step(self, step):
        ...     step.descend(self.discriminator_losses, self.d_optimizer)
        ...     step.descend(self.generator_losses, self.g_optimizer)
    """

    index: int
    passes: list[tuple[Any, float]]  # This process's parts of the batch, each with its share.
    state: PartialState
    dtype: torch.dtype
    scaler: GradScaler
    losses: Losses = field(default_factory=dict)

    def descend(self, objective: Callable[[Any], Losses], *optimizers: Optimizer) -> None:
        """Step some optimisers once, down the sum of some losses over the whole batch.

        Args:
            objective: A function from one part of the batch to named means over that part.
            *optimizers: The optimisers. Gradients are computed for their parameters alone.
        """
        self.play(lambda batch: [objective(batch)], optimizers)

    def play(self, game: Game, *players: Sequence[Optimizer]) -> None:
        """Step several players at once, each down its own losses, from one forward pass.

        Args:
            game: A function from one part of the batch to each player's named losses.
            *players: For each player, its optimisers.
        """
        owned = [parameters_of(player) for player in players]
        for batch, share in self.passes:
            self._accumulate(game, batch, share, owned)
        optimizers = [optimizer for player in players for optimizer in player]
        self._sum_over_processes([p.grad for p in parameters_of(optimizers) if p.grad is not None])
        for optimizer in optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

    def mean_over_processes(self, value: Tensor) -> Tensor:
        """Average a statistic, so that a recipe's running state stays the same everywhere.

        Args:
            value: This process's value.

        Returns:
            The mean over all processes.
        """
        return reduce(value.detach(), "mean")

    def _accumulate(self, game: Game, batch: Any, share: float, owned: list[list[Tensor]]) -> None:
        with computing_in(self.dtype, self.state.device):
            results = game(batch)
        for losses, parameters in zip(results, owned, strict=True):
            total = share * torch.stack([loss.float() for loss in losses.values()]).sum()
            more = parameters is not owned[-1]
            self.scaler.scale(total).backward(inputs=parameters, retain_graph=more)
            for name, loss in losses.items():
                self.losses[name] = self.losses.get(name, 0) + share * loss.detach().float()

    def _sum_over_processes(self, gradients: list[Tensor]) -> None:
        # DistributedDataParallel would need to know of each second derivative and unused layer.
        # One reduction per update needs no wrapper, and every process reaches the same weights.
        if self.state.num_processes == 1:
            return
        total = reduce(torch.cat([g.flatten() for g in gradients]), "sum")
        parts = total.split([g.numel() for g in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))
