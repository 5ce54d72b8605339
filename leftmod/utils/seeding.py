"""The data order and the random numbers, as functions of the step, so a run resumes exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count, islice

import numpy as np
import torch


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
def seeded(*key: int, device: torch.device | None = None) -> Iterator[None]:
    """Let torch's random numbers follow from `key`, and give the caller's back afterwards."""
    devices = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        for each in devices:
            torch.get_device_module(each).manual_seed(seed)
        yield
