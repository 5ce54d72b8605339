"""Images from seeds."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leftmod.adapters import bare, holding_weights
from leftmod.devices import computing_in, fastest_dtype
from leftmod.modes import evaluating
from leftmod.settings import MAX_SEED

# Pixels in a batch.
_CPU_PIXELS = 256 * 256
_GPU_PIXELS = 32 * 256 * 256


def generate(
    generator: nn.Module,
    seeds: Iterable[int],
    *,
    dtype: torch.dtype | None = None,
    truncation: float = 1.0,
    labels: int | Sequence[int] | Tensor | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Return one image per seed, as float32 [n, 3, h, w] in [-1, 1] on the CPU.

    `dtype` is the precision to compute in, by default the fastest that the device has natively.
    `labels` is a class index for all images or for each. The generator runs in eval mode.
    """
    batches = generate_batches(
        generator, seeds, dtype=dtype, truncation=truncation, labels=labels, batch_size=batch_size
    )
    return torch.cat(list(batches))


def generate_batches(
    generator: nn.Module,
    seeds: Iterable[int],
    *,
    dtype: torch.dtype | None = None,
    truncation: float = 1.0,
    labels: int | Sequence[int] | Tensor | None = None,
    batch_size: int | None = None,
) -> Iterator[Tensor]:
    """Yield `generate`'s images a batch at a time, so that memory does not grow with the count."""
    seeds, model = _checked(seeds), bare(generator)
    z_dim, resolution = getattr(model, "z_dim", None), getattr(model, "resolution", 256)
    if z_dim is None:
        raise ValueError(f"Set `z_dim`, the size of a latent, on this {type(model).__name__}.")
    weight = next(model.parameters())
    if batch_size is None:
        batch_size = max(8, (_CPU_PIXELS if weight.is_cpu else _GPU_PIXELS) // resolution**2)
    if batch_size < 1:
        raise ValueError(f"The batch size must be 1 or more, not {batch_size}.")
    if not math.isfinite(truncation):
        raise ValueError(f"The truncation must be a number, such as 0.7, not {truncation}.")
    if labels is not None:
        labels = torch.as_tensor(labels, device=weight.device).expand(len(seeds))
    options: dict[str, Any] = {} if truncation == 1 else {"truncation": truncation}
    with evaluating(generator), holding_weights(generator):
        for start in range(0, len(seeds), batch_size):
            batch = slice(start, start + batch_size)
            if labels is not None:
                options["labels"] = labels[batch]
            with (
                torch.no_grad(),
                computing_in(dtype or fastest_dtype(weight.device), weight.device),
            ):
                images = generator(latents(seeds[batch], z_dim).to(weight), **options)
            yield images.to("cpu", torch.float32).clamp(-1, 1).contiguous()


def latents(seeds: Iterable[int], z_dim: int) -> Tensor:
    """Return [n, z_dim]: for each seed, the latent that NVIDIA's StyleGAN2 tools give it."""
    rows = [np.random.RandomState(seed).randn(z_dim) for seed in seeds]
    return torch.from_numpy(np.stack(rows)).float()


def _checked(seeds: Iterable[int]) -> list[int]:
    if isinstance(seeds, Integral):
        raise ValueError(f"`seeds` holds one seed per image. Pass [{seeds}] or range({seeds}).")
    listed = [operator.index(seed) for seed in seeds]
    if not listed or min(listed) < 0 or max(listed) > MAX_SEED:
        raise ValueError(f"Pass one or more seeds, each from 0 to {MAX_SEED}.")
    return listed
