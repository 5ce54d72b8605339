"""LeFT (Seo et al., 2023): low-rank factors that multiply a frozen tensor and add to it.

A new modulator changes nothing, yet every factor can learn. Of each product that must start at
zero, one factor is zero and the other random. The columns after the first start that way too, so
they differ from the first step on, and rank r is really rank r.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod import rank_one
from leftmod.utils import rng
from leftmod.utils.limits import MAX_RANK
from leftmod.utils.private import is_eager
from leftmod.utils.seeding import seeded
from leftmod.utils.wrappers import values_of, whole

ADDITIVE = (".b_add", ".a_out", ".a2_in")  # The name endings of the factors that scale a sum.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "gelu": F.gelu,
    "silu": F.silu,
}


@dataclass(frozen=True)
class Design:
    """The choices that all modulators of one task share."""

    rank: int = 1
    additive: bool = True
    activation: str = "relu"

    def __post_init__(self) -> None:
        if type(self.rank) is not int or not 1 <= self.rank <= MAX_RANK:
            raise ValueError(
                f"The rank must be a whole number from 1 to {MAX_RANK}, not {self.rank!r}."
            )
        if self.activation not in ACTIVATIONS:
            raise ValueError(
                f"Unknown activation {self.activation!r}. Choose {', '.join(ACTIVATIONS)}."
            )


@dataclass(frozen=True)
class Layout:
    """How a stored weight maps onto a layer's channels. A matrix has no kernel `positions`."""

    outputs: int
    inputs: int
    positions: int | None = None
    groups: int = 1
    transposed: bool = False  # The inputs come first in storage.


@dataclass
class Notes:
    """What all modulators of one task know about it."""

    serial: int = 0  # Its place among the model's tasks, in order of arrival.
    training: dict[str, Any] = field(default_factory=dict)
    checksum: str = ""  # Of the factors that `training` describes.


class Modulator(nn.Module):
    """Maps a base tensor to the one that a task uses.

    The additive term is learned in multiples of `unit`, the size of the base's weights, so that
    one learning rate suits every layer. The unit is a power of two: folding it into a factor for
    storage, and taking it out again, loses nothing.
    """

    unit: Tensor
    scaled_factor: str

    def __init__(
        self, layout: Layout, design: Design, unit: Tensor, values: Mapping[str, Tensor]
    ) -> None:
        """It is frozen, unless `values` are trainable parameters."""
        super().__init__()
        self.layout, self.design, self.notes = layout, design, Notes()
        # A buffer, so that it follows the factors into a state dict, or to other processes.
        self.register_buffer("unit", unit)
        self._parameters |= {
            name: value if isinstance(value, nn.Parameter) else nn.Parameter(value, False)
            for name, value in values.items()
        }

    @staticmethod
    def start(layout: Layout, design: Design) -> dict[str, Tensor]:
        """Return the factors of a modulator that changes nothing."""
        raise NotImplementedError

    @classmethod
    @cache
    def shapes(cls, layout: Layout, design: Design) -> dict[str, torch.Size]:
        with seeded(0, shared=False):
            return {name: factor.shape for name, factor in cls.start(layout, design).items()}

    def factors(self) -> dict[str, Tensor]:
        """Return copies of the factors, as they stand in the paper's formulas."""
        factors = {name: values_of(self, name, each) for name, each in self.named_parameters()}
        unit = values_of(self, "unit", self.unit)
        if any(each.is_meta for each in factors.values()):
            raise ValueError("This task's factors are offloaded. Save it before offloading.")
        return {n: x * (unit.to(x) if n == self.scaled_factor else 1) for n, x in factors.items()}

    def _unit_of(self, name: str) -> Tensor | float:
        # A copy, since DistributedDataParallel rewrites buffers that a gradient may still need.
        return self.unit.clone() if name == self.scaled_factor else 1.0


class BiasModulator(Modulator):
    """Computes b * b_mul + b_add: equation 2 of the LFS-GAN supplement."""

    b_mul: Tensor
    b_add: Tensor
    scaled_factor = "b_add"

    @staticmethod
    def start(layout: Layout, design: Design) -> dict[str, Tensor]:
        factors = {"b_mul": torch.ones(layout.outputs)}
        return factors | {"b_add": torch.zeros(layout.outputs)} if design.additive else factors

    def forward(self, bias: Tensor) -> Tensor:
        bias = bias * self.b_mul
        return bias + self._unit_of("b_add") * self.b_add if self.design.additive else bias


class MatrixModulator(Modulator):
    """Computes W * (m_out m_in^T) + a_out a_in^T: equation 1 of the LFS-GAN supplement."""

    m_out: Tensor
    m_in: Tensor
    a_out: Tensor
    a_in: Tensor
    scaled_factor = "a_out"

    @staticmethod
    def start(layout: Layout, design: Design) -> dict[str, Tensor]:
        factors = {
            "m_out": _ones_first(torch.zeros(layout.outputs, design.rank)),
            "m_in": _ones_first(_random(layout.inputs, design.rank)),
        }
        if design.additive:
            factors["a_out"] = torch.zeros(layout.outputs, design.rank)
            factors["a_in"] = _random(layout.inputs, design.rank)
        return factors

    def forward(self, weight: Tensor) -> Tensor:
        base, gamma = weight.T if self.layout.transposed else weight, self.m_out @ self.m_in.T
        weight = torch.mul(base, gamma, out=_spare(gamma, base))
        if self.design.additive:
            a_out = self._unit_of("a_out") * self.a_out
            a_out, a_in = a_out.to(weight), self.a_in.T.to(weight)
            weight = torch.addmm(weight, a_out, a_in, out=_spare(weight, weight, a_out, a_in))
        return weight.T if self.layout.transposed else weight

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Compute `F.linear(x, self(weight), bias)` at rank 1, without forming that weight."""
        factors = [self.m_in, self.m_out]
        if self.design.additive:
            factors += [self.a_in, self._unit_of("a_out") * self.a_out]
        return rank_one.linear(x, weight, bias, *factors)


class KernelModulator(Modulator):
    """Modulates a convolution's weight. It computes

    W[o, i, k] * sum_s m_in[i, s] act(m_out m_inst[s] + a1_out a1_inst^T)[o, k] + a2[i, k],

    where a2 = a2_in a2_inst^T, and k runs over the kernel's positions.
    """

    m_out: Tensor
    m_inst: Tensor
    m_in: Tensor
    a1_out: Tensor
    a1_inst: Tensor
    a2_in: Tensor
    a2_inst: Tensor
    scaled_factor = "a2_in"

    @staticmethod
    def start(layout: Layout, design: Design) -> dict[str, Tensor]:
        rank, positions = design.rank, layout.positions or 1
        m_out = _ones_first(_random(layout.outputs, rank))
        m_inst = rng.randn(rank, rank, positions) / 2
        m_inst[0], m_inst[:, 0] = 0, 1  # Slice 0 is all ones. The rest lie around one, alive.
        m_in = _ones_first(torch.zeros(layout.inputs, rank))
        m_in /= ACTIVATIONS[design.activation](torch.ones(layout.inputs, 1))
        factors = {"m_out": m_out, "m_inst": m_inst, "m_in": m_in}
        if design.additive:
            factors["a1_out"] = torch.zeros(layout.outputs, rank)
            factors["a1_inst"] = _random(positions, rank)
            factors["a2_in"] = torch.zeros(layout.inputs, rank)
            factors["a2_inst"] = _random(positions, rank)
        return factors

    def forward(self, weight: Tensor) -> Tensor:
        groups, rank = self.layout.groups, self.design.rank
        inner = self._inner().unflatten(1, (groups, -1))
        stored = "giok" if self.layout.transposed else "goik"
        simple = rank == groups == 1 and stored == "goik"
        # It works in the order of memory. In any other, the gradients' sums are many times slower.
        last = simple and not weight.is_contiguous()
        if last:
            weight, gamma = weight.movedim(1, -1), inner[0, ..., None] * self.m_in.T
        elif simple and weight.is_cpu:
            # Broadcasting over a short last axis is slow, so a product spreads m_in over it.
            spread = torch.eye(inner.shape[3], dtype=inner.dtype, device="cpu")[:, None] * self.m_in
            gamma = (inner[0] @ spread.flatten(1)).unflatten(2, spread.shape[1:])
        else:
            gamma = torch.einsum(f"sgok,gis->{stored}", inner, self.m_in.view(groups, -1, rank))
        base = weight.reshape(gamma.shape)
        if self.design.additive:
            a2_in = self._unit_of("a2_in") * self.a2_in
            if last:
                offset = self.a2_inst @ a2_in.T
            else:
                offset = (a2_in @ self.a2_inst.T).unflatten(0, (groups, -1))
                offset = offset.unsqueeze(stored.index("o"))
            result = torch.addcmul(offset, base, gamma, out=_spare(gamma, base, offset))
        else:
            result = torch.mul(base, gamma, out=_spare(gamma, base))
        return result.reshape(weight.shape).movedim(-1, 1) if last else result.reshape(weight.shape)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve [n, h, w, channels] by a 1x1 `self(weight)` at rank 1, without forming it."""
        with torch.autocast(x.device.type, enabled=False):
            factors = [self.m_in, self._inner()[0]]
        if self.design.additive:
            a_in = self._unit_of("a2_in") * self.a2_in * self.a2_inst
            factors += [a_in, torch.ones_like(self.m_out)]
        return rank_one.linear(x, weight, bias, *factors)

    def _inner(self) -> Tensor:
        inner = torch.einsum("oq,sqk->sok", self.m_out, self.m_inst)
        if self.design.additive:
            inner = inner + self.a1_out @ self.a1_inst.T
        return ACTIVATIONS[self.design.activation](inner)


def _spare(gamma: Tensor, base: Tensor, *others: Tensor) -> Tensor | None:
    """Return `gamma` if a result may overwrite it, since fresh memory is slow to touch."""
    if not is_eager() or type(base) is not Tensor or base.dtype != gamma.dtype:
        return None
    needed = any(each.requires_grad for each in (gamma, base, *others))
    return None if needed or gamma.stride()[1:] != base.stride()[1:] else gamma


def unit_of(weight: Tensor) -> float:
    """Return the power of two nearest to a weight's root mean square."""
    if weight.is_meta:  # Offloaded: assume the usual initialisation.
        size = math.sqrt(len(weight) / weight.numel())
    else:
        size = float(whole(weight.detach()).float().norm()) / math.sqrt(weight.numel())
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 2.0**-6


def _random(rows: int, rank: int) -> Tensor:
    """Random columns of equal length, whose rows have a mean squared norm of one."""
    return F.normalize(rng.randn(rows, rank), dim=0) * math.sqrt(rows / rank)


def _ones_first(columns: Tensor) -> Tensor:
    columns[:, 0] = 1
    return columns
