"""A diffusion model's task as a LoRA, which diffusers and ComfyUI read without leftmod.

LeFT's change of a weight is not of low rank, so this is an approximation. Each layer keeps the
directions in which the task changes its outputs most, on the inputs that sampling gives it.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.func import functional_call
from tqdm.auto import tqdm

from leftmod.adapters import adapted_part, adapted_tensors, scope_for, shared_copy, unwrap
from leftmod.inference.sampling import generate
from leftmod.utils import rng
from leftmod.utils.modes import evaluating
from leftmod.utils.seeding import seeded
from leftmod.utils.wrappers import named_layers

logger = logging.getLogger("leftmod")
RANKS = (4, 8, 16, 32, 64, 128, 256)
GOAL, WORTH_FITTING = 0.15, 0.3  # Shares of the task's effect that are missed.
SEEDS, STEPS, FITTING_ROUNDS, RATE = 6, 10, 3, 0.004  # The last two seeds only measure.
ROWS, UNSEEN, RIDGE = 1024, 0.05, 1e-3
Factors = dict[str, tuple[Tensor, Tensor]]  # For each layer, B [o, r] and A [r, i * k].


@dataclass
class Call:
    """One call of the denoiser during sampling, with the task's output and the base's."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    task: Tensor
    base: Tensor

    def run(self, denoiser: nn.Module, weights: Mapping[str, Tensor]) -> Tensor:
        return functional_call(denoiser, dict(weights), self.arguments, self.options)[0].float()


def write_lora(generator: nn.Module, path: Path, rank: int | None, **sampling: Any) -> None:
    """Write the least of `RANKS` that keeps the active task's effect, or else the given `rank`."""
    denoiser = adapted_part(generator)
    base = unwrap(shared_copy(denoiser)).eval().requires_grad_(False)
    with scope_for(generator, ...) as scope, scope.entered(), evaluating(generator), seeded(0):
        seen, unseen = (
            _calls(generator, base, seeds, sampling)
            for seeds in (range(SEEDS - 2), range(SEEDS - 2, SEEDS))
        )
        full = _decomposed(denoiser, base, seen, rank or RANKS[-1])
        for each in tqdm([rank] if rank else RANKS, desc="ranks", disable=None, leave=False):
            factors = {name: (b[:, :each], a[:each]) for name, (b, a) in full.items()}
            missed = _missed(base, factors, unseen)
            if missed > GOAL and (missed < WORTH_FITTING or each in (rank, RANKS[-1])):
                fitted = _fitted(base, factors, seen)
                if (better := _missed(base, fitted, unseen)) < missed:
                    factors, missed = fitted, better
            if missed <= GOAL:
                break
    if missed > GOAL:
        logger.warning(
            "At rank %d, the LoRA misses %.0f%% of the task's effect.", each, 100 * missed
        )
    notes = {"format": "pt", "rank": str(each), "missed": f"{missed:.4f}"}
    safetensors.torch.save_file(dict(_named(base, factors)), path, notes)


@torch.no_grad()
def _calls(
    generator: nn.Module, base: nn.Module, seeds: range, sampling: dict[str, Any]
) -> list[Call]:
    recorded = []

    def note(_: nn.Module, arguments: Any, options: Any, output: Any) -> None:
        recorded.append((arguments, dict(options), output[0].float()))

    defaults: dict[str, Any] = {"steps": STEPS, "batch_size": 2, "dtype": torch.float32}
    with adapted_part(generator).register_forward_hook(note, with_kwargs=True):
        generate(generator, seeds, **defaults | sampling)
    return [Call(a, k, task, base(*a, **k)[0].float()) for a, k, task in recorded]


@torch.no_grad()
def _decomposed(denoiser: nn.Module, base: nn.Module, calls: list[Call], rank: int) -> Factors:
    """Regress each layer's change at a reduced rank. The first r directions are the best r."""
    plain: dict[str, Any] = dict(named_layers(base))
    layers: dict[str, Any] = {
        key.rpartition(".")[0]: layer
        for key, layer, _, switch in adapted_tensors(denoiser)
        if switch.choice().modulators
    }
    if not layers:
        raise ValueError("A LoRA holds a task's change. Pass a --task, or activate one.")
    inputs: dict[str, list[Tensor]] = {name: [] for name in layers}
    changes: dict[str, list[Tensor]] = {name: [] for name in layers}

    def hook(name: str) -> Any:
        def note(layer: nn.Module, arguments: Any, output: Tensor) -> None:
            x, change = arguments[0], output - plain[name](*arguments)
            for rows, tensor in ((inputs, x), (changes, change)):
                flat = (tensor if isinstance(layer, nn.Linear) else tensor.movedim(1, -1)).flatten(
                    0, -2
                )
                chosen = rng.randperm(len(flat))[: ROWS // len(calls)]
                rows[name].append(flat[chosen.to(flat.device)].float())

        return note

    handles = [layer.register_forward_hook(hook(name)) for name, layer in layers.items()]
    try:
        for call in calls:
            denoiser(*call.arguments, **call.options)
    finally:
        for handle in handles:
            handle.remove()

    factors = {}
    for name, layer in layers.items():
        if not inputs[name]:  # The model never runs it.
            continue
        x, change = torch.cat(inputs.pop(name)), torch.cat(changes.pop(name))
        delta = (layer.weight.float() - plain[name].weight.float()).flatten(1)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            delta += torch.outer(layer.bias.float() - plain[name].bias.float(), _reading_one(x))
        # Inputs that sampling did not give, such as those of other prompts, count a little too.
        spread = torch.cat(
            [change / len(change) ** 0.5, delta.T * (UNSEEN * x.square().mean()).sqrt()]
        )
        kept = min(rank, *delta.shape)
        b = torch.svd_lowrank(spread, min(kept + 8, *spread.shape))[2][:, :kept]
        factors[name] = b, b.T @ delta
    return factors


def _reading_one(x: Tensor) -> Tensor:
    """Return v with x @ v near 1, which carries a bias. No key for one suits both readers."""
    gram = x.double() @ x.double().T
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
    return x.T @ torch.linalg.solve(gram, gram.new_ones(len(x))).float()


def _weights(base: nn.Module, factors: Factors) -> dict[str, Tensor]:
    weights = {f"{name}.weight": base.get_parameter(f"{name}.weight") for name in factors}
    changes = (b @ a for b, a in factors.values())
    return {
        key: weight + change.view(weight.shape).to(weight)
        for (key, weight), change in zip(weights.items(), changes, strict=True)
    }


@torch.no_grad()
def _missed(base: nn.Module, factors: Factors, calls: list[Call]) -> float:
    """Return the distance from the task's outputs, as a share of the base's distance."""
    weights = _weights(base, factors)
    errors = sum(float((call.run(base, weights) - call.task).square().sum()) for call in calls)
    return (errors / (sum(float((c.base - c.task).square().sum()) for c in calls) + 1e-30)) ** 0.5


@torch.enable_grad()
def _fitted(base: nn.Module, start: Factors, calls: list[Call]) -> Factors:
    """Descend on the outputs, which lets layers make up for each other."""
    factors = {
        n: (b.clone().requires_grad_(), a.clone().requires_grad_()) for n, (b, a) in start.items()
    }
    tensors = [each for pair in factors.values() for each in pair]
    rates = [RATE * float(each.detach().square().mean().sqrt()) for each in tensors]
    optimizer = torch.optim.Adam(
        [{"params": [each]} for each in tensors], betas=(0.9, 0.99), eps=1e-20
    )
    order = torch.cat([rng.randperm(len(calls)) for _ in range(FITTING_ROUNDS)]).tolist()
    for done, index in enumerate(tqdm(order, desc="fitting", disable=None, leave=False)):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (1 - done / len(order))
        call = calls[index]
        (call.run(base, _weights(base, factors)) - call.task).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: (b.detach(), a.detach()) for name, (b, a) in factors.items()}


def _named(base: nn.Module, factors: Factors) -> Iterator[tuple[str, Tensor]]:
    """Of Stable Diffusion's UNet, ComfyUI knows only diffusers' older names."""
    layers: dict[str, Any] = dict(named_layers(base))
    kind = type(base).__name__
    for name, (b, a) in factors.items():
        shape = layers[name].weight.shape
        stem, down, up = f"{'unet' if 'UNet' in kind else 'transformer'}.{name}.lora", "_A", "_B"
        if kind == "UNet2DConditionModel":
            stem, down, up = (
                re.sub(r"\.(to_\w+)(\.0)?\.lora$", r".processor.\1_lora", stem),
                ".down",
                ".up",
            )
        yield f"{stem}{down}.weight", a.reshape(-1, *shape[1:]).cpu().contiguous()
        yield f"{stem}{up}.weight", b.reshape(*b.shape, *[1] * len(shape[2:])).cpu().contiguous()
