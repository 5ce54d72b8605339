"""Which tensors of a model take modulators, and how their axes lie."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from leftmod.injection import base_tensor
from leftmod.modulators import (
    BiasModulator,
    Design,
    KernelModulator,
    Layout,
    MatrixModulator,
    Modulator,
    unit_of,
)
from leftmod.utils.modes import evaluating
from leftmod.utils.wrappers import from_offload_hook, named_layers, require_in_memory

Patterns = str | Iterable[str] | None

# Each weight's name, and the name of the bias that goes with it.
_WEIGHTS = {
    "weight": "bias",
    "in_proj_weight": "in_proj_bias",
    "q_proj_weight": "",
    "k_proj_weight": "",
    "v_proj_weight": "",
}
_NOT_LAYERS = re.compile(r"(Embedding(Bag)?|(Layer|Batch|Group|Instance|RMS)Norm(\dd)?)$")


@dataclass
class Target:
    """One tensor to adapt. A tied one has several holders, and goes by the first one's key."""

    key: str
    kind: type[BiasModulator | MatrixModulator | KernelModulator]
    layout: Layout
    weight: Tensor
    device: torch.device
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)
    layer_names: list[str] = field(default_factory=list)

    @cached_property
    def unit(self) -> float:
        return unit_of(self.weight)

    @cached_property
    def dtype(self) -> torch.dtype:
        """Factors are in float32 at least: smaller types would round away their steps."""
        return torch.float64 if self.weight.dtype == torch.float64 else torch.float32

    def scale_of(self, factor: str) -> float:
        """Return what a stored factor is multiplied by, to give the one that a modulator holds."""
        return 1 / self.unit if factor == self.kind.scaled_factor else 1.0

    def modulator(self, design: Design, factors: Mapping[str, Tensor] | None = None) -> Modulator:
        """Return a trainable modulator, which holds `factors` or else changes nothing."""
        with torch.inference_mode(False):
            factors = factors or self.kind.start(self.layout, design)
            values = {name: factor * self.scale_of(name) for name, factor in factors.items()}
            modulator = self.kind(self.layout, design, torch.tensor(self.unit), values)
            return modulator.requires_grad_().to(self.device, self.dtype)


def find_targets(
    model: nn.Module, include: Patterns = None, exclude: Patterns = None, with_peft: bool = False
) -> list[Target]:
    """Return the weights, and linear layers' biases, whose layers' names the patterns admit."""
    require_in_memory(model)
    found: dict[Tensor, Target] = {}
    for path, layer in named_layers(model, with_peft):
        for name, tensor, target in _tensors_of(path, layer):
            target = found.setdefault(tensor, target)
            target.holders.append((layer, name))
            target.layer_names.append(path)
    if not found:
        raise ValueError(f"{type(model).__name__} has no conv or linear layer to adapt.")
    names = [name for name, _ in named_layers(model)]
    layers = list(dict.fromkeys(name for each in found.values() for name in each.layer_names))
    wanted = None if include is None else _matching(include, layers, layers)
    unwanted = _matching(exclude or (), names, layers)  # A norm may be named, needlessly.
    targets = [
        target
        for target in found.values()
        if (wanted is None or wanted.intersection(target.layer_names))
        and unwanted.isdisjoint(target.layer_names)
    ]
    if not targets:
        raise ValueError(f"No layer matches include={include!r} and exclude={exclude!r}.")
    return targets


def _matching(patterns: str | Iterable[str], names: list[str], examples: list[str]) -> set[str]:
    """Return the names of the modules that match, and of those inside them.

    A pattern is a glob on whole names. If it matches none, it may match their ends, as in PEFT.
    """
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        for glob in (pattern, f"*.{pattern}"):
            if own := {n for n in names if fnmatchcase(n, glob) or fnmatchcase(n, f"{glob}.*")}:
                break
        else:
            shown = ", ".join(map(repr, examples[:: -(-len(examples) // 4)]))
            raise ValueError(
                f"No layer matches {pattern!r}. The patterns are globs on module names, or on "
                f"their ends, and the names are such as {shown}."
            )
        found |= own
    return found


def _tensors_of(path: str, layer: nn.Module) -> Iterator[tuple[str, Tensor, Target]]:
    named_otherwise = any(_NOT_LAYERS.search(kind.__name__) for kind in type(layer).__mro__)
    if named_otherwise and not isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
        return
    prefix = f"{path}." if path else ""
    for name, bias_name in _WEIGHTS.items():
        weight = _owned(layer, name)
        if weight is None:
            continue
        if isinstance(layer, torch.jit.ScriptModule):
            raise ValueError(f"The layer {path!r} is TorchScript. Wrap the Python model instead.")
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"The layer {path!r} is lazy. Run the model once, and then wrap it.")
        if not (weight.is_floating_point() and 2 <= weight.ndim <= 5 and weight.numel()):
            continue
        layout, device = _layout(layer, weight.shape), _device(layer, weight)
        kind = KernelModulator if layout.positions else MatrixModulator
        yield name, weight, Target(prefix + name, kind, layout, weight, device)
        bias = None if layout.positions else _owned(layer, bias_name)
        if bias is not None and bias.shape == (layout.outputs,):
            yield bias_name, bias, Target(prefix + bias_name, BiasModulator, layout, weight, device)


def _owned(layer: nn.Module, name: str) -> Tensor | None:
    if name and parametrize.is_parametrized(layer, name):
        with evaluating(layer):  # In training mode, reading a spectral norm would update it.
            return base_tensor(layer, name)
    tensor = {**layer._buffers, **layer._parameters, **vars(layer)}.get(name)
    return tensor if isinstance(tensor, Tensor) else None


def _layout(layer: nn.Module, shape: Sequence[int]) -> Layout:
    if len(shape) == 2:
        transposed = getattr(layer, "nf", None) == shape[1]  # The Conv1D of transformers.
        outputs, inputs = reversed(shape) if transposed else shape
        return Layout(outputs, inputs, transposed=transposed)
    if len(shape) == 5 and shape[0] == 1 and not isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
        shape = shape[1:]  # rosinality's modulated convolution has an axis for the batch.
    groups = getattr(layer, "groups", 1)
    groups = groups if isinstance(groups, int) and groups > 0 and shape[0] % groups == 0 else 1
    transposed = getattr(layer, "transposed", None) is True or "Transpose" in type(layer).__name__
    sides = (shape[0], shape[1] * groups)
    outputs, inputs = reversed(sides) if transposed else sides
    return Layout(outputs, inputs, math.prod(shape[2:]), groups, transposed)


def _device(layer: nn.Module, weight: Tensor) -> torch.device:
    """Return where the layer computes. Under Accelerate's offload, its weight is elsewhere."""
    if not weight.is_meta:
        return weight.device
    device = from_offload_hook(layer, "execution_device")
    return torch.device("cpu" if device is None else device)
