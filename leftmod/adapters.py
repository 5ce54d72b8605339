"""Adding adapters to a model, choosing among them, and taking them off.

A model's adapters live in its layers alone, so they follow it through copies, pickles and wrappers.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from leftmod.injection import attach, detach, freeze, is_fused, require_unfused, switches_of, thaw
from leftmod.modulators import Design, Modulator, Notes
from leftmod.packing import Packed
from leftmod.switch import Switch, compute, scopes
from leftmod.switch.scopes import Choice, Kept, Scope
from leftmod.targets import Patterns, Target, find_targets
from leftmod.utils.modes import LOCK
from leftmod.utils.names import some_of
from leftmod.utils.origin import forget_origin
from leftmod.utils.wrappers import (
    Adaptable,
    from_offload_hook,
    is_peft,
    module_of,
    named_layers,
    require_in_memory,
)
from leftmod.utils.wrappers import bare as bare

Blend = str | Mapping[str, float] | None
Resolutions = Mapping[str, tuple[int, int]] | None
_OFFLOADED = (
    "Accelerate offloads whole blocks of this model (preload_module_classes), with their active "
    "factors. Add the tasks before offloading, and choose among them with use_adapter."
)


def wrap[Model: Adaptable](
    model: Model,
    rank: int = 1,
    *,
    task: str = "default",
    include: Patterns = None,
    exclude: Patterns = None,
    additive: bool = True,
    activation: str = "relu",
) -> Model:
    """Add a task's LeFT adapter to a model, make it active, and freeze everything else.

    The model's outputs do not change until the adapter is trained. Call it again to add another
    task.

    Args:
        model: Any module with convolutions or linear layers, or a diffusers pipeline, whose
            denoiser is then adapted. It is changed in place.
        rank: The rank of each factor.
        task: The name of the new task.
        include: Glob patterns on module names. If given, only the layers that match are adapted.
        exclude: Glob patterns on the names of layers to leave out.
        additive: Whether to learn the additive terms beside the multiplicative ones.
        activation: The function inside a convolution's modulator: "relu", "identity", "sigmoid",
            "tanh", "leaky_relu", "gelu" or "silu".

    Returns:
        The same model. Its only trainable parameters are the new factors.

    Raises:
        ValueError: The name is taken, a pattern matches no layer, or a setting is out of range.

    Examples:
        >>> model = leftmod.wrap(torch.nn.Linear(8, 8), rank=1, task="mine")
        >>> optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
    """
    design = Design(int(rank) if isinstance(rank, Integral) else rank, bool(additive), activation)
    targets = find_targets(adapted_part(model), include, exclude)
    install(model, Task(task, [(each, each.modulator(design)) for each in targets], Notes()))
    return model


class Task(NamedTuple):
    """A task's finished modulators, which are yet to be put in place."""

    name: str
    modulators: Sequence[tuple[Target, Modulator | Packed]]
    notes: Notes


def install(model: Adaptable, *tasks: Task) -> None:
    """Add tasks to a model, and activate the last. If one is refused, none is added."""
    holders = {layer for task in tasks for each, _ in task.modulators for layer, _ in each.holders}
    with LOCK:
        taken = {t: m.notes.serial for switch in _switches(model) for t, m in switch.tasks.items()}
        for serial, (name, _, notes) in enumerate(tasks, 1 + max(taken.values(), default=0)):
            if not isinstance(name, str) or not name.strip():
                raise ValueError(f"A task's name must be some text, not {name!r}.")
            if name in taken:
                raise ValueError(
                    f"This model already has a task {name!r}. "
                    f"Choose another name, or call delete_adapter(model, {name!r}) first."
                )
            taken[name] = notes.serial = serial
        for attention in filter(is_fused, module_of(model).modules()):
            require_unfused(attention, holders)
        if _offloaded_blocks(model):
            raise ValueError(_OFFLOADED)
        for lora in (
            each for each in module_of(model).modules() if vars(each).get("merged_adapters")
        ):
            if is_peft(lora) and not holders.isdisjoint(lora.children()):
                raise ValueError(
                    "A LoRA is fused into this model, and could not be unfused under a task. "
                    "Unfuse it first, or unload it to keep it in the base."
                )
        freeze(module_of(model))
        switches: dict[str, Switch] = {}
        for name, modulators, notes in tasks:
            for target, modulator in modulators:
                if target.key not in switches:
                    switches[target.key] = _switch_for(target)
                switches[target.key].tasks[name], modulator.notes = modulator, notes
        set_adapter(model, tasks[-1].name)


def _switch_for(target: Target) -> Switch:
    layer, name = target.holders[0]
    switch = switches_of(layer).get(name) or Switch()
    for scope in scopes.OPEN:  # A request that is under way goes on without a new task.
        if layer in scope.layers:
            scope.choices.setdefault(switch, Choice())
    for layer, name in target.holders:
        attach(layer, name, switch)
    return switch


def copy_adapter(source: nn.Module, model: Adaptable, task: str) -> None:
    """Give `model` a task that a copy of it has, in place of its own of that name. Activate it."""
    if task in list_adapters(model):
        delete_adapter(model, task)
    targets = {target.key: target for target in find_targets(adapted_part(model), with_peft=True)}
    pairs = [(targets[key], modulator) for key, modulator in modulators_of(source, task).items()]
    copies = [(target, target.modulator(m.design, m.factors())) for target, m in pairs]
    install(model, Task(task, copies, replace(pairs[0][1].notes)))


def set_adapter(model: Adaptable, task: Blend, *, resolutions: Resolutions = None) -> None:
    """Activate a task, a blend of tasks, or the base alone.

    Under a blend, each weight W becomes W + sum of weight * (W_task - W).

    Args:
        model: A model that has adapters.
        task: A task's name, a mapping from names to weights, or None for the base.
        resolutions: For some tasks, the lowest and highest resolution of the layers that they act
            on, such as `{"neon": (32, 64)}`.

    Raises:
        ValueError: A task is unknown, a weight is not finite, or a range holds no layer.

    Examples:
        >>> leftmod.set_adapter(generator, "sketches")
        >>> leftmod.set_adapter(generator, {"sketches": 0.5, "neon": 0.5})
    """
    with LOCK:
        blends = _blends(model, task, resolutions)
        for switch in (each for block in _offloaded_blocks(model) for each in _switches(block)):
            if [task for task in blends[switch] if task in switch.tasks] != list(switch.blend):
                raise ValueError(_OFFLOADED)
        _activate(blends)


def _offloaded_blocks(model: Adaptable) -> list[nn.Module]:
    """Return the blocks in which Accelerate would overwrite one task's factors with another's."""
    hooked = (each for each in module_of(model).modules() if "_hf_hook" in vars(each))
    return [
        m for m in hooked if all(from_offload_hook(m, n) for n in ("offload", "place_submodules"))
    ]


def _activate(blends: Mapping[Switch, Mapping[str, float]]) -> None:
    for switch, blend in blends.items():
        switch.activate(blend)


def _blends(
    model: Adaptable, task: Blend, resolutions: Resolutions
) -> dict[Switch, dict[str, float]]:
    """Check a task or a blend, and return each switch's part of it."""
    blend, switches = as_weights(task), _switches(model)
    for name, weight in blend.items():
        _require(model, switches, name)
        if not math.isfinite(weight):
            raise ValueError(f"The weight of {name!r} must be a finite number, not {weight}.")
    barred = _out_of_range(model, blend, resolutions) if resolutions else set()
    return {each: {t: w for t, w in blend.items() if (each, t) not in barred} for each in switches}


@contextmanager
def use_adapter(
    model: Adaptable, task: Blend, *, resolutions: Resolutions = None
) -> Iterator[None]:
    """Run a task, a blend or the base inside a `with` block, in this thread or asyncio task alone.

    Any number of them can share a model, with no lock. What is active does not change, and
    `set_adapter` does not reach into the block. Unless the task is being trained, each adapted
    weight is computed once and kept until the block ends, so do not write through `.data` in it.

    Args:
        model: A model that has adapters.
        task: A task's name, a mapping from names to weights, or None for the base.
        resolutions: As in `set_adapter`.

    Raises:
        ValueError: A task is unknown, a weight is not finite, or a range holds no layer.

    Examples:
        >>> with leftmod.use_adapter(generator, "neon"), torch.no_grad():
        ...     images = generator(torch.randn(2, generator.z_dim))
    """
    with scope_for(model, task, resolutions) as scope, scope.entered():
        yield


def scope_for(
    model: Adaptable, task: Blend | EllipsisType, resolutions: Resolutions = None
) -> Scope:
    """Open a scope for a task, or for `...`, one that holds on to what applies now."""
    with LOCK, torch.no_grad():
        if task is ...:
            choices = {switch: switch.choice() for switch in _switches(model)}
        elif isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise ValueError("DataParallel runs in threads of its own. Call set_adapter for it.")
        else:
            blends = _blends(model, task, resolutions)
            choices = {switch: switch.choose(blend) for switch, blend in blends.items()}
        fresh = {s: replace(each, kept=Kept()) for s, each in choices.items() if each.kept is None}
        return Scope(module_of(model), choices | fresh)


def as_weights(task: Blend) -> dict[str, float]:
    return {task: 1.0} if isinstance(task, str) else {t: float(w) for t, w in (task or {}).items()}


def _out_of_range(
    model: Adaptable, blend: Mapping[str, float], resolutions: Mapping[str, tuple[int, int]]
) -> set[tuple[Switch, str]]:
    resolution_of = getattr(bare(model), "resolution_of", None)
    if resolution_of is None:
        raise ValueError(
            f"A {type(bare(model)).__name__} does not tell its layers' resolutions. Give it a "
            "method `resolution_of(name)`, from a tensor's name to pixels."
        )
    sides = {switch: resolution_of(key) for key, _, _, switch in adapted_tensors(model)}
    barred = set()
    for task, (low, high) in resolutions.items():
        if task not in blend:
            raise ValueError(f"`resolutions` names {task!r}, which is not in the blend.")
        own = sorted({side for switch, side in sides.items() if task in switch.tasks})
        if not any(low <= side <= high for side in own):
            raise ValueError(f"{task!r} has no layer of {low} to {high} px. Its sizes are {own}.")
        barred |= {(switch, task) for switch, side in sides.items() if not low <= side <= high}
    return barred


@contextmanager
def disable_adapter(model: Adaptable) -> Iterator[None]:
    """Run the base inside a `with` block, and then go back to what was active.

    Like `set_adapter`, it acts on every thread. `use_adapter(model, None)` acts on one.

    Args:
        model: A model that has adapters.

    Examples:
        >>> with leftmod.disable_adapter(generator):
        ...     images = leftmod.generate(generator, [0])
    """
    with LOCK:
        shared = [switch for switch in _switches(model) if not scopes.scope_of(switch)]
        blends = {switch: switch.blend for switch in shared}
        _activate({switch: {} for switch in shared})
        scope = Scope(module_of(model), {s: Choice() for s in _switches(model) if s not in blends})
    try:
        with scope, scope.entered():
            yield
    finally:
        with LOCK:
            _activate(blends)


def list_adapters(model: Adaptable) -> list[str]:
    """List a model's tasks.

    Args:
        model: Any module.

    Returns:
        The names, oldest first.

    Examples:
        >>> leftmod.list_adapters(generator)
        ['neon', 'sketches']
    """
    serials = {t: m.notes.serial for switch in _switches(model) for t, m in switch.tasks.items()}
    return sorted(serials, key=serials.__getitem__)


def delete_adapter(model: Adaptable, task: str) -> None:
    """Remove a task from a model.

    If the task was active alone, the base takes over. The base stays frozen.

    Args:
        model: A model that has adapters.
        task: The name of the task.

    Raises:
        ValueError: The model has no such task, or a request is using it.

    Examples:
        >>> leftmod.delete_adapter(generator, "neon")
    """
    with LOCK:
        _require(model, switches := _switches(model), task)
        chosen = (scope.choices.get(each) for scope in scopes.OPEN for each in switches)
        if any(choice and task in choice.blend for choice in chosen):
            raise ValueError(
                f"{task!r} is in use by use_adapter or generate. Delete it afterwards."
            )
        for _, layer, name, switch in list(adapted_tensors(model)):
            switch.tasks.pop(task, None)
            switch.activate(switch.blend)
            if not switch.tasks:
                detach(layer, name)


def unwrap[Model: Adaptable](model: Model) -> Model:
    """Remove every adapter from a model, in place.

    Args:
        model: Any module.

    Returns:
        The same model as it was before `wrap`, down to each `requires_grad`.

    Examples:
        >>> leftmod.list_adapters(leftmod.unwrap(generator))
        []
    """
    for _, layer, name, _ in list(adapted_tensors(model)):
        detach(layer, name)
    thaw(module_of(model))
    return model


def adapter_state_dict(model: Adaptable, task: str | None = None) -> dict[str, Tensor]:
    """Copy a task's factors out of a model.

    Args:
        model: A model that has adapters.
        task: The name of the task. By default it is the active one.

    Returns:
        The factors, under keys such as `layer.weight.m_in`.

    Raises:
        ValueError: The task is unknown, or none is named and no single task is active.

    Examples:
        >>> factors = leftmod.adapter_state_dict(generator, "neon")
    """
    require_in_memory(model)
    return {
        f"{key}.{name}": factor
        for key, modulator in modulators_of(model, chosen_task(model, task)).items()
        for name, factor in modulator.factors().items()
    }


def summary(model: Adaptable) -> str:
    """Describe a model's adapters.

    Args:
        model: Any module.

    Returns:
        A table of the adapted tensors, with each task's number of parameters.

    Examples:
        >>> table = leftmod.summary(generator)
    """
    tasks = {task: modulators_of(model, task) for task in list_adapters(model)}
    active = _active(model)

    def size(*modules: nn.Module) -> int:
        return sum(p.numel() for module in modules for p in module.parameters())

    rows = [["tensor", *(f"{task} (active)" if task in active else task for task in tasks)]]
    for key in dict.fromkeys(key for modulators in tasks.values() for key in modulators):
        rows.append([key, *(f"{size(m[key]):,}" if key in m else "-" for m in tasks.values())])
    rows.append(["total", *(f"{size(*modulators.values()):,}" for modulators in tasks.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    base = size(module_of(model)) - size(*_switches(model))
    return "\n".join(
        [*(lines if tasks else ["No adapters."]), f"The base has {base:,} parameters."]
    )


def adapted_part(model: Adaptable) -> nn.Module:
    """Return the module that takes adapters. A model can name a child, as `adapted_part`."""
    inner = bare(model)
    return bare(inner.get_submodule(getattr(type(inner), "adapted_part", "")))


def adapted_tensors(model: Adaptable) -> Iterator[tuple[str, nn.Module, str, Switch]]:
    """Yield the key, the layer, the attribute's name and the switch of each adapted tensor."""
    for path, layer in named_layers(adapted_part(model), with_peft=True):
        for name, switch in switches_of(layer).items():
            yield f"{path}.{name}".removeprefix("."), layer, name, switch


def modulators_of(model: Adaptable, task: str) -> dict[str, Modulator]:
    keys: dict[Switch, str] = {}
    for key, _, _, switch in adapted_tensors(model):
        keys.setdefault(switch, key)
    return {key: switch.modulator(task) for switch, key in keys.items() if task in switch.tasks}


def chosen_task(model: Adaptable, task: str | None) -> str:
    """Return `task` if the model has it, or the one active task for None."""
    if task is not None:
        _require(model, _switches(model), task)
        return task
    if len(active := _active(model)) != 1:
        raise ValueError(f"No single task is active, so name one with `task=`. {_tasks(model)}")
    return active.pop()


def _switches(model: Adaptable) -> list[Switch]:
    return [module for module in module_of(model).modules() if isinstance(module, Switch)]


def _active(model: Adaptable) -> set[str]:
    return {task for switch in _switches(model) for task in switch.choice().blend}


def _require(model: Adaptable, switches: list[Switch], task: str) -> None:
    if not any(task in switch.tasks for switch in switches):
        raise ValueError(f"This model has no task {task!r}. {_tasks(model)}")


def _tasks(model: Adaptable) -> str:
    names = some_of([*map(repr, list_adapters(model))])
    return f"Its tasks are {names}." if names else "It has none: call wrap or load_adapter first."


def shared_copy[Model: nn.Module](model: Model) -> Model:
    """Copy a model, but share its weights' memory. Casting or moving the copy leaves it alone."""
    factors = {p for switch in _switches(model) for p in switch.parameters()}
    weights = (p for p in model.parameters() if p not in factors and type(p) is nn.Parameter)
    return copy.deepcopy(model, {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in weights})


def merge[Model: Adaptable](model: Model) -> Model:
    """Bake the active task or blend into a copy of a model.

    A weight under spectral or weight norm becomes a plain one, since normalising it again would
    undo the adapter.

    Args:
        model: A model that has adapters. It does not change.

    Returns:
        An independent copy with no adapters.

    Raises:
        ValueError: A layer is offloaded, or a hook recomputes its weight.

    Examples:
        >>> plain = leftmod.merge(generator)
    """
    require_in_memory(model)
    merged = copy.deepcopy(model)
    pairs = zip(adapted_tensors(merged), adapted_tensors(model), strict=True)
    active = [(*entry, own[3].choice()) for entry, own in pairs if own[3].choice().modulators]
    unwrap(merged)
    baked: dict[Switch, Tensor] = {}  # Tied weights stay tied.
    for key, layer, name, switch, choice in active:
        _remove_normalisation(layer, name)
        base = getattr(layer, name)
        if base.is_meta:
            raise ValueError(f"{key} is offloaded. Load the whole model onto a device to merge it.")
        if name in vars(layer) and layer._forward_pre_hooks:
            raise ValueError(f"A hook recomputes {key}, which would undo the merge. Remove it.")
        if switch not in baked:
            with torch.no_grad():
                value = compute(base, choice)
            is_parameter = isinstance(base, nn.Parameter)
            baked[switch] = nn.Parameter(value, base.requires_grad) if is_parameter else value
        setattr(layer, name, baked[switch])
    if active:
        forget_origin(module_of(merged))
    return merged


def _remove_normalisation(layer: nn.Module, name: str) -> None:
    if parametrize.is_parametrized(layer, name):
        # Removal edits the layer's class, which a deep copy shares with its original.
        shared = type(layer)
        layer.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        layer.get_submodule("parametrizations").eval()
        with torch.enable_grad():  # Otherwise the weight would come back as a buffer.
            parametrize.remove_parametrizations(layer, name)
    for hook in list(layer._forward_pre_hooks.values()):
        if isinstance(hook, SpectralNorm) and hook.name == name:
            nn.utils.remove_spectral_norm(layer, name)
        elif isinstance(hook, WeightNorm) and hook.name == name:
            nn.utils.remove_weight_norm(layer, name)
