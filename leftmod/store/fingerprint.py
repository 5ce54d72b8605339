"""Telling whether a model is the base that an adapter was trained on.

A hash would refuse the same base in another dtype. So each parameter is summed up by its norm and
two fixed projections, which rounding barely moves and other training moves by about the norm.
"""

from functools import cache

import torch
from torch import Tensor, nn

from leftmod.modulators import Modulator
from leftmod.utils.wrappers import named_layers, require_in_memory, values_of

Fingerprint = dict[str, list[float]]
TOLERANCE = 0.02  # Of the norm. Rounding to bfloat16 moves a projection by about 0.002.


def fingerprint(model: nn.Module) -> Fingerprint:
    """Sum up the base's parameters. One in float8 has a fourth number: how far it may be off."""
    require_in_memory(model)
    sketches, seen = {}, set()
    for path, layer in named_layers(model):
        own = () if isinstance(layer, Modulator) else layer.named_parameters(path, recurse=False)
        for name, parameter in own:
            values = values_of(layer, name.rpartition(".")[2], parameter)
            if parameter not in seen and parameter.is_floating_point() and not values.is_meta:
                sketches[name] = _sketch(values)
            seen.add(parameter)
    return sketches


def first_difference(saved: Fingerprint, actual: Fingerprint) -> str | None:
    """Return the name of a parameter that both have, with other values."""
    for name, expected in saved.items():
        own = actual.get(name, expected)
        if own == expected:
            continue
        limit = TOLERANCE * expected[0] + 1e-5 + sum(own[3:])
        if not all(abs(a - b) <= limit for a, b in zip(expected, own, strict=False)):
            return name
    return None


def _sketch(parameter: Tensor) -> list[float]:
    matrix = torch.atleast_2d(parameter).flatten(1).cpu().float()
    rows, columns = map(_signs, matrix.shape)
    with torch.autocast("cpu", enabled=False):
        numbers = [matrix.norm(), *((matrix @ columns) * rows).sum(0)]
    if parameter.dtype.itemsize == 1:
        kind = torch.finfo(parameter.dtype)
        numbers.append(2 * kind.eps * matrix.abs().clamp(min=kind.tiny).norm())
    return [float(f"{number:.5g}") for number in numbers]


@cache
def _signs(length: int) -> Tensor:
    """Two columns of scattered signs, from integer arithmetic that no release can change."""
    index = torch.arange(1, 2 * length + 1, device="cpu") % 65521
    return (index**3 * 7919 % 65521 % 2 * 2 - 1).view(length, 2).float()
