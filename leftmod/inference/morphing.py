"""Animating between tasks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from leftmod.adapters import Blend, Resolutions, activating, as_weights
from leftmod.inference.sampling import generate


def morph(
    generator: nn.Module,
    stops: Sequence[Blend],
    seeds: Iterable[int],
    frames: int = 16,
    *,
    resolutions: Resolutions = None,
    **options: Any,
) -> Iterator[Tensor]:
    """Yield `generate`'s images as the blend goes from stop to stop, and back to the first.

    A stop is a task, a blend or None. Each leg takes `frames`, and starts exactly at its stop.
    """
    seeds, weights = list(seeds), [as_weights(stop) for stop in stops]
    if len(stops) < 2 or frames < 1:
        raise ValueError("Pass two or more stops, and one or more frames for each.")
    for start, end in pairwise([*weights, weights[0]]):
        for frame in range(frames):
            blend = _between(start, end, (1 - math.cos(math.pi * frame / frames)) / 2)
            limits = {task: span for task, span in (resolutions or {}).items() if task in blend}
            with activating(generator, blend, limits):
                images = generate(generator, seeds, **options)
            yield images


def _between(
    start: Mapping[str, float], end: Mapping[str, float], share: float
) -> dict[str, float]:
    blend = {t: (1 - share) * start.get(t, 0) + share * end.get(t, 0) for t in {**start, **end}}
    return {task: weight for task, weight in blend.items() if weight}
