"""Telling whether a model is the base that an adapter was trained on.

A hash would refuse the same base in another dtype. So each parameter is summed up by its norm and
two fixed projections, which rounding barely moves and other training moves by about the norm.
"""

from functools import cache

import torch
from torch import Tensor, nn

from leftmod.switch import Switch
from leftmod.targets import from_offload_hook

Fingerprint = dict[str, list[float]]
TOLERANCE = 0.02  # Of the norm. Rounding to bfloat16 moves a projection by about 0.002.


def fingerprint(model: nn.Module) -> Fingerprint:
    factors = {p for m in model.modules() if isinstance(m, Switch) for p in m.parameters()}
    return {
        name: _sketch(values)
        for name, parameter in model.named_parameters()
        if parameter not in factors
        and parameter.is_floating_point()
        and (values := _offloaded(model, name) if parameter.is_meta else parameter) is not None
    }


def _offloaded(model: nn.Module, name: str) -> Tensor | None:
    """Return a parameter from where Accelerate keeps it between uses."""
    path, _, leaf = name.rpartition(".")
    weights = from_offload_hook(model.get_submodule(path), "weights_map")
    return None if weights is None else weights[leaf]


def first_difference(saved: Fingerprint, actual: Fingerprint) -> str | None:
    """Return the name of a parameter that both have, with other values."""
    for name, expected in saved.items():
        gaps = (abs(a - b) for a, b in zip(expected, actual.get(name, expected), strict=True))
        if not all(gap <= TOLERANCE * expected[0] + 1e-5 for gap in gaps):
            return name
    return None


def _sketch(parameter: Tensor) -> list[float]:
    matrix = torch.atleast_2d(parameter.detach()).flatten(1).cpu().float()
    rows, columns = map(_signs, matrix.shape)
    with torch.autocast("cpu", enabled=False):
        numbers = [matrix.norm(), *((matrix @ columns) * rows).sum(0)]
    return [float(f"{number:.5g}") for number in numbers]


@cache
def _signs(length: int) -> Tensor:
    """Two columns of scattered signs, from integer arithmetic that no release can change."""
    index = torch.arange(1, 2 * length + 1, device="cpu") % 65521
    return (index**3 * 7919 % 65521 % 2 * 2 - 1).view(length, 2).float()
