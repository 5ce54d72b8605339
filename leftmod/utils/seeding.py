"""The data order and the random numbers, as functions of the step, so a run resumes exactly."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, count, islice

import numpy as np
import torch
from torch import nn

from leftmod.utils import rng

_LAYERS = ("module", "container", "linear", "conv", "normalization", "batchnorm", "pooling")
_QUIET = ("builtins", "abc", "leftmod.", "funit.", *(f"torch.nn.modules.{n}" for n in _LAYERS))


def batches(size: int | None, batch_size: int, seed: int, first_step: int) -> Iterator[list[int]]:
    """Yield each step's indices: shuffled epochs of `size` items, or with no size, 0, 1, 2..."""
    indices: Iterator[int] = count(first_step * batch_size)
    if size is not None:
        epoch, offset = divmod(first_step * batch_size, size)
        epochs = (np.random.default_rng([seed, e]).permutation(size).tolist() for e in count(epoch))
        indices = islice(chain.from_iterable(epochs), offset, None)
    while True:
        yield list(islice(indices, batch_size))


@contextmanager
def seeded(*key: int, device: torch.device | None = None, shared: bool = True) -> Iterator[None]:
    """Let the draws of `leftmod.utils.rng` follow from `key`, whatever other threads draw.

    With `shared`, torch's own generators are seeded too, for other people's code, and given their
    state back afterwards.
    """
    devices = [] if device is None or device.type == "cpu" else [device]
    own, other = map(int, np.random.SeedSequence(key).generate_state(2))
    with ExitStack() as stack:
        stack.enter_context(rng.streams(own, [torch.device("cpu"), *devices]))
        if shared:
            kind = devices[0].type if devices else "cuda"
            stack.enter_context(torch.random.fork_rng(devices, device_type=kind))
            torch.default_generator.manual_seed(other)
            for each in devices:
                torch.get_device_module(each).manual_seed(other)
        yield


def may_draw(*models: nn.Module) -> bool:
    """Tell whether models have code that may draw from torch's own generators."""
    kinds = {kind for model in models for each in model.modules() for kind in type(each).__mro__}
    return not all(kind.__module__.startswith(_QUIET) for kind in kinds)


def diffusers_noise(seeds: Iterable[int], size: int) -> torch.Tensor:
    """Return [n, size]: what diffusers draws from `torch.Generator().manual_seed(seed)`."""
    generators = (torch.Generator().manual_seed(seed) for seed in seeds)
    return torch.stack([torch.randn(size, generator=each) for each in generators])
