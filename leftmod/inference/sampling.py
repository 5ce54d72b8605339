"""Images from seeds."""

import math
import operator
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from types import EllipsisType
from typing import Any, Literal, TypedDict, Unpack, get_args

import numpy as np
import torch
from torch import Tensor, nn

from leftmod.adapters import Blend, bare, scope_for
from leftmod.inference.view import GeneratorView
from leftmod.settings import MAX_SEED, Sampler
from leftmod.utils.devices import computing_in, fastest_dtype
from leftmod.utils.modes import evaluating
from leftmod.utils.seeding import may_draw, seeded

# Pixels in a batch.
_CPU_PIXELS = 256 * 256
_GPU_PIXELS = 32 * 256 * 256
Labels = int | Sequence[int] | Tensor | None
Noise = Literal["stored", "random"]


class PromptOptions(TypedDict, total=False):
    prompt: str | None
    negative_prompt: str | None
    guidance: float | None


class SamplingOptions(PromptOptions, total=False):
    dtype: torch.dtype | None
    truncation: float
    labels: Labels
    steps: int | None
    sampler: Sampler | None
    batch_size: int | None


def generate(
    generator: nn.Module,
    seeds: Iterable[int],
    *,
    task: Blend | EllipsisType = ...,
    dtype: torch.dtype | None = None,
    truncation: float = 1.0,
    labels: Labels = None,
    steps: int | None = None,
    sampler: Sampler | None = None,
    batch_size: int | None = None,
    noise: Noise = "stored",
    **text: Unpack[PromptOptions],
) -> Tensor:
    """Draw one image for each seed.

    The generator runs in eval mode, and the caller's random state stays as it was. Any number of
    threads can draw from one generator at once, each under its own task.

    Args:
        generator: A GAN or a diffusion model from `load_generator`, or any module that maps latents
            to images.
        seeds: A whole number for each image.
        task: A task's name, a mapping from names to weights, or None for the base. By default it is
            what is active. It does not change that.
        dtype: The precision to compute in. By default it is the fastest that the device has
            natively.
        truncation: Below 1, it draws styles towards their mean, which trades variety for quality.
        labels: A class index for all images, or one for each. By default it is the seed modulo the
            number of classes.
        steps: A diffusion model's number of sampling steps.
        sampler: For diffusion on pixels, "spectral" needs fewer steps than the default, "base".
        batch_size: The number of images to draw at once. By default it suits the device.
        noise: With "stored", a StyleGAN2's images share the noise maps that it stores. With
            "random", each has its own, which follow from its seed, and a generator that draws
            random numbers itself is seeded for each batch.
        **text: For a text-to-image base: `prompt`, which by default is the one that the task was
            trained with, `negative_prompt`, and `guidance`, which by default is the pipeline's.

    Returns:
        The images, as float32 [n, 3, h, w] in [-1, 1], on the CPU.

    Raises:
        ValueError: A seed or the task is wrong, or the generator does not take an argument.

    Examples:
        >>> leftmod.generate(generator, seeds=range(4)).shape
        torch.Size([4, 3, 64, 64])
    """
    options: dict[str, Any] = {"truncation": truncation, "steps": steps, "noise": noise, **text}
    options["sampler"] = sampler
    batches = generate_batches(generator, seeds, dtype, labels, batch_size, task=task, **options)
    return torch.cat(list(batches))


def generate_batches(
    generator: nn.Module,
    seeds: Iterable[int],
    dtype: torch.dtype | None = None,
    labels: Labels = None,
    batch_size: int | None = None,
    *,
    task: Blend | EllipsisType = ...,
    noise: Noise = "stored",
    z: Tensor | None = None,
    **options: Any,
) -> Generator[Tensor, None, None]:
    """Yield `generate`'s images a batch at a time, so that memory does not grow with the count.

    `z` stands in for the seeds' own latents.
    """
    seeds = _checked(seeds)
    if noise not in get_args(Noise):
        raise ValueError(f"Unknown noise {noise!r}. Choose {' or '.join(get_args(Noise))}.")
    with _seeding(generator, noise, seeds[:1]):  # The view may run the generator once.
        view = GeneratorView(generator)
    weight = view.weight
    if batch_size is None:
        pixels = _CPU_PIXELS if weight.is_cpu else _GPU_PIXELS
        least = getattr(view.model, "least_batch", 2)
        batch_size = max(least, pixels // math.prod(view.size))
    if batch_size < 1:
        raise ValueError(f"The batch size must be 1 or more, not {batch_size}.")
    if not math.isfinite(truncation := options.pop("truncation", 1)):
        raise ValueError(f"The truncation must be a number, such as 0.7, not {truncation}.")
    options |= {"truncation": None if truncation == 1 else truncation}
    options |= {"labels": (labels := _labels(view, seeds, labels))}
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        view.require(name)
    with scope_for(generator, task) as scope:
        dtype = dtype or fastest_dtype(weight.device)
        like = weight.new_empty(0, dtype=torch.float32) if weight.dtype.itemsize == 1 else weight
        batches = [slice(start, start + batch_size) for start in range(0, len(seeds), batch_size)]
        inputs = (latents_for(view, seeds[each]) if z is None else z[each] for each in batches)
        chosen = next(inputs)
        for batch in batches:
            if labels is not None:
                options["labels"] = labels[batch]
            if z is None and getattr(view.model, "takes_seeds", False):
                options["seeds"] = seeds[batch]
            if noise == "random" and (seeded_noise := getattr(view.model, "seeded_noise", None)):
                options["noise"] = seeded_noise(seeds[batch])
            with (
                scope.entered(),
                evaluating(generator),
                torch.no_grad(),
                _seeding(generator, noise, seeds[batch]),
                computing_in(dtype, weight.device),
            ):
                images = view.images(chosen.to(like), **options)
            chosen = next(inputs, chosen)  # A GPU is still drawing meanwhile.
            yield images.float().clamp(-1, 1).contiguous().cpu()


def latents(seeds: Iterable[int], z_dim: int) -> Tensor:
    """Return [n, z_dim]: for each seed, the latent that NVIDIA's StyleGAN2 tools give it."""
    random, rows = np.random.RandomState(0), []
    for seed in seeds:
        random.seed(seed)  # A new generator would cost several times as much as its numbers.
        rows.append(random.randn(z_dim))
    return torch.from_numpy(np.stack(rows)).float()


def _seeding(generator: nn.Module, noise: Noise, seeds: list[int]) -> AbstractContextManager[None]:
    """Seed the random numbers that a generator may draw itself."""
    if noise == "stored" or hasattr(bare(generator), "seeded_noise"):
        return nullcontext()
    device = next((each.device for each in generator.parameters()), None)
    return seeded(*seeds, device=device, shared=may_draw(generator))


def latents_for(view: GeneratorView, seeds: list[int]) -> Tensor:
    seeds = _checked(seeds)
    own = getattr(view.model, "seeded_latents", None)
    return own(seeds) if own else latents(seeds, view.z_dim)


def _labels(view: GeneratorView, seeds: list[int], labels: Labels) -> Tensor | None:
    if labels is None and not view.classes:
        return None
    given = torch.tensor(seeds) % view.classes if labels is None else torch.as_tensor(labels)
    if given.numel() not in (1, len(seeds)) or given.ndim > 1 or given.is_floating_point():
        raise ValueError(f"Pass one class index, or one for each of the {len(seeds)} seeds.")
    if view.classes and not 0 <= given.min() <= given.max() < view.classes:
        raise ValueError(f"This generator's labels run from 0 to {view.classes - 1}.")
    return given.to(view.weight.device, torch.long).expand(len(seeds))


def _checked(seeds: Iterable[int]) -> list[int]:
    if isinstance(seeds, Integral):
        raise ValueError(f"`seeds` holds one seed per image. Pass [{seeds}] or range({seeds}).")
    listed = [operator.index(seed) for seed in seeds]
    if not listed or min(listed) < 0 or max(listed) > MAX_SEED:
        raise ValueError(f"Pass one or more seeds, each from 0 to {MAX_SEED}.")
    return listed
