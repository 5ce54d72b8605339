"""Adding adapters to a model, choosing among them, and taking them off.

A model's adapters live in its layers alone, so they follow it through copies, pickles and wrappers.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor, nn

from leftmod.freezing import freeze, thaw
from leftmod.injection import attach, detach, switches_of
from leftmod.modulators import Design, Modulator
from leftmod.switch import Switch
from leftmod.targets import Patterns, Target, find_targets

Model = TypeVar("Model", bound=nn.Module)


def wrap(
    model: Model,
    rank: int = 1,
    *,
    task: str = "default",
    include: Patterns = None,
    exclude: Patterns = None,
    additive: bool = True,
    activation: str = "relu",
) -> Model:
    """Add a task's adapter in place, make it active, freeze all else, and return the model.

    The outputs are as the base's until the adapter is trained. `include` and `exclude` are glob
    patterns on module names. Call it again to add another task.
    """
    design = Design(int(rank) if isinstance(rank, Integral) else rank, bool(additive), activation)
    targets = find_targets(bare(model), include, exclude)
    install(model, task, [(target, target.modulator(design)) for target in targets])
    return model


def install(model: nn.Module, task: str, modulators: list[tuple[Target, Modulator]]) -> None:
    """Put a task's finished modulators in place and activate them."""
    if not isinstance(task, str) or not task.strip():
        raise ValueError(f"A task's name must be some text, not {task!r}.")
    if task in list_adapters(model):
        raise ValueError(
            f"This model already has a task {task!r}. "
            f"Choose another name, or call delete_adapter(model, {task!r}) first."
        )
    freeze(model)
    serial = 1 + max(_serials(model).values(), default=0)
    for target, modulator in modulators:
        layer, name = target.holders[0]
        switch = switches_of(layer).get(name, Switch())
        switch.tasks[task], modulator.serial = modulator, serial
        for layer, name in target.holders:
            attach(layer, name, switch)
    set_adapter(model, task)


def copy_adapter(source: nn.Module, model: nn.Module, task: str) -> None:
    """Give `model` a task that a copy of it has, and activate it."""
    targets = {target.key: target for target in find_targets(model)}
    pairs = [(targets[key], modulator) for key, modulator in modulators_of(source, task).items()]
    install(model, task, [(t, t.modulator(m.design, m.factors())) for t, m in pairs])


def set_adapter(model: nn.Module, task: str | Mapping[str, float] | None) -> None:
    """Activate a task, the base (None), or a blend: W + sum of weight * (W_task - W)."""
    blend = {task: 1.0} if isinstance(task, str) else {t: float(w) for t, w in (task or {}).items()}
    switches = _switches(model)
    for name, weight in blend.items():
        _require(model, switches, name)
        if not math.isfinite(weight):
            raise ValueError(f"The weight of {name!r} must be a finite number, not {weight}.")
    for switch in switches:
        switch.activate(blend)


@contextmanager
def disable_adapter(model: nn.Module) -> Iterator[None]:
    """Run the base inside the block."""
    blends = {switch: switch.blend for switch in _switches(model)}
    set_adapter(model, None)
    try:
        yield
    finally:
        for switch in _switches(model):
            switch.activate(blends.get(switch, {}))


@contextmanager
def holding_weights(model: nn.Module) -> Iterator[None]:
    """Compute each adapted parameter once for a block in which nothing trains or moves.

    No weight is cached outside such a block: torch cannot tell when `.data` has been changed.
    """
    try:
        for _, layer, name, switch in adapted_tensors(model):
            if name in layer._parameters:  # Others are computed afresh by the layer's hooks.
                with torch.no_grad():
                    weight = getattr(layer, name)
                switch.held = None if weight.is_meta else weight.detach()
        yield
    finally:
        for switch in _switches(model):
            switch.held = None


def list_adapters(model: nn.Module) -> list[str]:
    """Return the tasks' names, oldest first."""
    serials = _serials(model)
    return sorted(serials, key=serials.__getitem__)


def delete_adapter(model: nn.Module, task: str) -> None:
    """Remove a task. If it was active alone, the base takes over, and it stays frozen."""
    _require(model, _switches(model), task)
    for _, layer, name, switch in list(adapted_tensors(model)):
        switch.tasks.pop(task, None)
        switch.activate(switch.blend)
        if not switch.tasks:
            detach(layer, name)


def unwrap(model: Model) -> Model:
    """Remove every adapter in place, and return the base as it was, `requires_grad` included."""
    for _, layer, name, _ in list(adapted_tensors(model)):
        detach(layer, name)
    thaw(model)
    return model


def adapter_state_dict(model: nn.Module, task: str | None = None) -> dict[str, Tensor]:
    """Return copies of a task's factors (the active one's by default), as `layer.weight.m_in`."""
    return {
        f"{key}.{name}": factor
        for key, modulator in modulators_of(model, chosen_task(model, task)).items()
        for name, factor in modulator.factors().items()
    }


def summary(model: nn.Module) -> str:
    """Return a table of the adapted tensors, with each task's parameter count."""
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
    base = size(model) - size(*_switches(model))
    return "\n".join(
        [*(lines if tasks else ["No adapters."]), f"The base has {base:,} parameters."]
    )


def bare(model: nn.Module) -> nn.Module:
    """Look through torch's parallel and compiled wrappers, whose names are not the model's."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else bare(inner)


def adapted_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Switch]]:
    """Yield the key, the layer, the attribute's name and the switch of each adapted tensor."""
    for path, layer in bare(model).named_modules():
        for name, switch in switches_of(layer).items():
            yield f"{path}.{name}".removeprefix("."), layer, name, switch


def modulators_of(model: nn.Module, task: str) -> dict[str, Modulator]:
    keys: dict[Switch, str] = {}
    for key, _, _, switch in adapted_tensors(model):
        keys.setdefault(switch, key)
    return {key: switch.tasks[task] for switch, key in keys.items() if task in switch.tasks}


def chosen_task(model: nn.Module, task: str | None) -> str:
    """Return `task` if the model has it, or the one active task for None."""
    if task is not None:
        _require(model, _switches(model), task)
        return task
    if len(active := _active(model)) != 1:
        raise ValueError(f"No single task is active, so name one with `task=`. {_tasks(model)}")
    return active.pop()


def _switches(model: nn.Module) -> list[Switch]:
    return [module for module in model.modules() if isinstance(module, Switch)]


def _serials(model: nn.Module) -> dict[str, int]:
    return {task: m.serial for switch in _switches(model) for task, m in switch.tasks.items()}


def _active(model: nn.Module) -> set[str]:
    return {task for switch in _switches(model) for task in switch.blend}


def _require(model: nn.Module, switches: list[Switch], task: str) -> None:
    if not any(task in switch.tasks for switch in switches):
        raise ValueError(f"This model has no task {task!r}. {_tasks(model)}")


def _tasks(model: nn.Module) -> str:
    names = ", ".join(map(repr, list_adapters(model)))
    return f"Its tasks are {names}." if names else "It has none: call wrap or load_adapter first."
