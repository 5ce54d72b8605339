"""Animating between tasks, and between seeds."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Unpack

import torch
from torch import Tensor, nn

from leftmod.adapters import Blend, Resolutions, as_weights, use_adapter
from leftmod.inference.sampling import Noise, SamplingOptions, generate_batches, latents_for
from leftmod.inference.view import GeneratorView
from leftmod.utils.seeding import seeded


def morph(
    generator: nn.Module,
    stops: Sequence[Blend],
    seeds: Iterable[int],
    frames: int = 16,
    *,
    walk: int = 0,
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
        walk: The number of sets of seeds to pass through in the loop, each following on from the
            one before. With two or more, one stop is enough.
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
    legs, view = max(len(stops), walk), GeneratorView(generator)
    if not stops or legs < 2 or frames < 1:
        raise ValueError("Pass two or more stops, or a walk, and one or more frames for each.")
    visited = [latents_for(view, [s + n * len(seeds) for s in seeds]) for n in range(walk)]
    # A pipeline that is given latents takes any further noise from torch's shared generator.
    draws = bool(walk) and getattr(view.model, "takes_seeds", False)
    for frame in range(total := legs * frames):
        start, end, share = _leg(weights, frame, total)
        blend, z = _between(start, end, share), None
        if walk > 1:  # On this arc, every latent is as likely as those at its ends.
            here, there, share = _leg(visited, frame, total)
            z = math.cos(share * math.pi / 2) * here + math.sin(share * math.pi / 2) * there
        limits = {task: span for task, span in (resolutions or {}).items() if task in blend}
        with (
            use_adapter(generator, blend, resolutions=limits),
            seeded(0, device=view.weight.device, shared=True) if draws else nullcontext(),
        ):
            images = torch.cat([*generate_batches(generator, seeds, noise=noise, z=z, **options)])
        yield images


def _leg[Stop](stops: Sequence[Stop], frame: int, total: int) -> tuple[Stop, Stop, float]:
    """Return the stops that a frame of a loop lies between, and its eased share of the way."""
    index, rest = divmod(frame * len(stops), total)
    return stops[index], stops[(index + 1) % len(stops)], (1 - math.cos(math.pi * rest / total)) / 2


def _between(
    start: Mapping[str, float], end: Mapping[str, float], share: float
) -> dict[str, float]:
    blend = {t: (1 - share) * start.get(t, 0) + share * end.get(t, 0) for t in {**start, **end}}
    return {task: weight for task, weight in blend.items() if weight}
