"""Taking a recipe's steps, which on a GPU are recorded once and then replayed."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import PartialState
from torch import nn
from torch.amp import GradScaler

from leftmod.training.recipe import Recipe
from leftmod.training.step import Step
from leftmod.utils import rng

# Other code may read a value, or draw a number, on the host, and a replay would leave that out.
_REPLAYABLE = {"abc", "builtins", "diffusers", "leftmod", "torch"}


class Stepper:
    """Sets the learning rates, and takes steps.

    A step at a small batch launches thousands of short kernels, and the GPU mostly waits for
    Python. So each kind of step runs once as usual, and from then on as a CUDA graph.
    Build it before the optimisers have any state.
    """

    def __init__(
        self, recipe: Recipe, state: PartialState, dtype: torch.dtype, cuda_graphs: bool
    ) -> None:
        self.recipe, self.state, self.dtype = recipe, state, dtype
        device = state.device
        self.scaler = GradScaler(device.type, enabled=dtype == torch.float16)
        self.rates = [group["lr"] for group in self._groups()]
        alone = device.type == "cuda" and state.num_processes == 1
        self.replays = cuda_graphs and alone and dtype != torch.float16 and is_replayable(recipe)
        if self.replays:
            # A graph reads the rates from the device, since it would keep a number as it was.
            self.full_rates = torch.tensor(self.rates, device=device)
            self.current_rates = self.full_rates.clone()
            self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
            self.recordings: dict[tuple[bool, ...], _Recording | None] = {}
            for group in self._groups():
                group["capturable"] = True

    def __call__(self, index: int, passes: list[tuple[Any, float]], lr_factor: float = 1.0) -> Step:
        """Learn from a batch, at `lr_factor` times the recipe's rates."""
        step = Step(index, passes, self.state, self.dtype, self.scaler)
        if not self.replays:
            self._set_rates([rate * lr_factor for rate in self.rates])
            self.recipe.step(step)
            return step
        torch.mul(self.full_rates, lr_factor, out=self.current_rates)
        kind = tuple(index % period == 0 for period in self.recipe.periods or ())
        if kind not in self.recordings:
            self._warm_up(step)
            self.recordings[kind] = None
        else:
            recording = self.recordings[kind] = self.recordings[kind] or self._record(step)
            recording.replay(step)
        return step

    def _warm_up(self, step: Step) -> None:
        """Take a step on the recording stream, so that the libraries and optimisers are set up."""
        self._set_rates(list(self.current_rates))
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            self.recipe.step(step)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _record(self, step: Step) -> "_Recording":
        passes = [([each.clone() for each in batch], share) for batch, share in step.passes]
        graph, recorded = torch.cuda.CUDAGraph(), replace(step, passes=passes, losses={})
        graph.register_generator_state(rng.generator_on(self.state.device))
        try:
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                self.recipe.step(recorded)
        except RuntimeError as error:
            error.add_note("The step was being recorded. Leave --cuda-graphs out.")
            raise
        return _Recording(graph, recorded)

    def _set_rates(self, rates: list[Any]) -> None:
        for group, rate in zip(self._groups(), rates, strict=True):
            group["lr"] = rate

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.recipe.optimizers for group in optimizer.param_groups]


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    step: Step  # The graph reads this step's batch, and writes its losses.

    def replay(self, step: Step) -> None:
        for (inputs, _), (batch, _) in zip(self.step.passes, step.passes, strict=True):
            for own, given in zip(inputs, batch, strict=True):
                own.copy_(given)
        self.graph.replay()
        losses = torch.stack(list(self.step.losses.values()))
        step.losses = dict(zip(self.step.losses, losses, strict=True))


def is_replayable(recipe: Recipe) -> bool:
    """Tell whether a recipe's steps repeat, and run only code that is known to allow a replay."""
    declared = next(each for each in type(recipe).__mro__ if "periods" in vars(each))
    used = {_package(each) for module in recipe.modules() for each in type(module).__mro__}
    known = used <= _REPLAYABLE | {_package(declared)}
    return recipe.periods is not None and known and not any(map(_is_hooked, recipe.modules()))


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
