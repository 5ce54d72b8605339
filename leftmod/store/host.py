"""Fitting stored adapters to a model."""

import re
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from leftmod.adapters import Task, adapted_part
from leftmod.modulators import Design, Modulator, Notes
from leftmod.packing import Packed
from leftmod.store.adapter import Adapter
from leftmod.store.factors import Entry, Table
from leftmod.store.fingerprint import Fingerprint, fingerprint, first_difference
from leftmod.targets import Target, find_targets
from leftmod.utils.origin import base_name
from leftmod.utils.wrappers import Adaptable

# Release 0.1 stored the names that wrappers add.
_WRAPPERS = re.compile(r"^base_model\.model\.|\b(_orig_mod|_\w+_wrapped_module|base_layer)\.")


@dataclass
class _Plan:
    """How an adapter's numbers are reordered and scaled, to give each target's packed values."""

    targets: list[Target]
    sizes: list[int]
    places: Tensor
    scales: Tensor


class Host:
    """A model that is about to take adapters. It is examined once, however many there are."""

    def __init__(self, model: Adaptable) -> None:
        self.part = adapted_part(model)
        self.plans: dict[tuple[Table, Design], _Plan] = {}

    @cached_property
    def targets(self) -> dict[str, Target]:
        return {target.key: target for target in find_targets(self.part, with_peft=True)}

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.part)

    @torch.inference_mode(False)
    def fit(
        self, adapter: Adapter, label: object, task: str | None, trainable: bool, check_base: bool
    ) -> Task:
        """Return an adapter as a task for the model, if it fits. Errors call it `label`."""
        config, table = adapter.config, adapter.factors.table
        design = Design(config.rank, config.additive, config.activation)
        if (table, design) not in self.plans:
            self.plans[table, design] = self._plan(adapter, design, label)
        if check_base and (odd := first_difference(config.fingerprint, self.fingerprint)):
            raise ValueError(
                f"The adapter {label} was trained on {config.base!r}, and this model, "
                f"{base_name(self.part)!r}, has other weights (such as {odd}). Load that base. "
                "In Python, check_base=False transfers an adapter on purpose."
            )
        plan, notes = self.plans[table, design], Notes(0, config.training, config.checksum)
        values = adapter.factors.flat().index_select(0, plan.places).mul_(plan.scales)
        modulators: list[tuple[Target, Modulator | Packed]] = []
        # Copies, since a pickle would hold the whole of `values` for each view of it.
        parts = torch.ops.aten.split_with_sizes_copy(values, plan.sizes)
        for target, part in zip(plan.targets, parts, strict=True):
            own = part.to(target.device, target.dtype)
            packed = Packed(target.kind, target.layout, design, notes, own)
            modulators.append((target, packed.unpack().requires_grad_() if trainable else packed))
        return Task(config.task if task is None else task, modulators, notes)

    def _plan(self, adapter: Adapter, design: Design, label: object) -> _Plan:
        by_tensor: dict[str, dict[str, Entry]] = {}
        for full_key, entry in adapter.factors.table.entries.items():
            key, _, leaf = full_key.rpartition(".")
            by_tensor.setdefault(key, {})[leaf] = entry
        one = sum(entry.shape.numel() for entry in adapter.factors.table.entries.values())
        targets, sizes, pieces = [], [], []
        for key, saved in by_tensor.items():
            target = self.targets.get(key) or self.targets.get(_WRAPPERS.sub("", key))
            shapes = target.kind.shapes(target.layout, design) if target else {}
            if target is None or shapes != {name: entry.shape for name, entry in saved.items()}:
                raise ValueError(
                    f"The adapter {label} was made for {adapter.config.base!r}, and does not fit "
                    f"{key} of this model, {base_name(self.part)!r}. Load it onto its own base."
                )
            targets.append(target)
            sizes.append(1 + sum(shape.numel() for shape in shapes.values()))
            pieces.append((one, 1, target.unit))
            pieces += [(saved[n].start, shapes[n].numel(), target.scale_of(n)) for n in shapes]
        places = [torch.arange(start, start + size, device="cpu") for start, size, _ in pieces]
        scales = [torch.full((n,), x, dtype=torch.float32, device="cpu") for _, n, x in pieces]
        return _Plan(targets, sizes, torch.cat(places), torch.cat(scales))
