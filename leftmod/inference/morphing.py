"""Animating between tasks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Unpack

from torch import Tensor, nn

from leftmod.adapters import Blend, Resolutions, as_weights, use_adapter
from leftmod.inference.sampling import Noise, SamplingOptions, generate


def morph(
    generator: nn.Module,
    stops: Sequence[Blend],
    seeds: Iterable[int],
    frames: int = 16,
    *,
    resolutions: Resolutions = None,
    noise: Noise = "stored",
    **options: Unpack[SamplingOptions],
) -> Iterator[Tensor]:
    """Animate from task to task, and back to the first.

    Args:
        generator: A model that has adapters.
        stops: Two or more of: a task's name, a mapping from names to weights, or None for the base.
        seeds: A whole number for each image in a frame.
        frames: The number of frames from one stop to the next.
        resolutions: For some tasks, the lowest and highest resolution of the layers that they act
            on, such as `{"neon": (32, 64)}`.
        noise: As in `generate`.
        **options: The other arguments of `generate`.

    Yields:
        Each frame, as `generate` returns it. A leg starts exactly at its stop.

    Raises:
        ValueError: There are fewer than two stops, or a task is unknown.

    Examples:
        >>> frames = list(leftmod.morph(generator, ["sketches", "neon"], seeds=[0], frames=2))
    """
    seeds, weights = list(seeds), [as_weights(stop) for stop in stops]
    if len(stops) < 2 or frames < 1:
        raise ValueError("Pass two or more stops, and one or more frames for each.")
    for start, end in pairwise([*weights, weights[0]]):
        for frame in range(frames):
            blend = _between(start, end, (1 - math.cos(math.pi * frame / frames)) / 2)
            limits = {task: span for task, span in (resolutions or {}).items() if task in blend}
            with use_adapter(generator, blend, resolutions=limits):
                images = generate(generator, seeds, noise=noise, **options)
            yield images


def _between(
    start: Mapping[str, float], end: Mapping[str, float], share: float
) -> dict[str, float]:
    blend = {t: (1 - share) * start.get(t, 0) + share * end.get(t, 0) for t in {**start, **end}}
    return {task: weight for task, weight in blend.items() if weight}
