"""Idle modulators as one flat tensor each. As modules, they would take twice the memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from leftmod.modulators import Design, Layout, Modulator, Notes


@dataclass(slots=True)
class Packed:
    kind: type[Modulator]
    layout: Layout
    design: Design
    notes: Notes
    values: Tensor  # The unit, and then each factor.

    @classmethod
    def of(cls, modulator: Modulator) -> Self:
        with torch.inference_mode(False):
            values = torch.cat([x.flatten() for x in (modulator.unit, *modulator.parameters())])
        return cls(type(modulator), modulator.layout, modulator.design, modulator.notes, values)

    def unpack(self, kept: Mapping[str, Tensor] | None = None) -> Modulator:
        """Return a frozen modulator. It takes the parameters in `kept` as they are."""
        shapes = self.kind.shapes(self.layout, self.design)
        with torch.inference_mode(False):
            unit, *parts = self.values.split([1, *(shape.numel() for shape in shapes.values())])
            # Copies, because kernels round differently on memory that is not aligned.
            values = {n: x.view(shapes[n]).clone() for n, x in zip(shapes, parts, strict=True)}
            modulator = self.kind(
                self.layout, self.design, unit[0].clone(), {**values, **(kept or {})}
            )
        modulator.notes = self.notes
        return modulator
