"""torch's random functions, on generators of the thread's own while it is in `seeded`."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class _Generators(threading.local):
    def __init__(self) -> None:
        self.made: dict[torch.device, torch.Generator] = {}  # A CUDA graph holds on to these.
        self.seeded: dict[str, torch.Generator] = {}


_generators = _Generators()


def generator_on(device: torch.device) -> torch.Generator:
    if device not in _generators.made:
        _generators.made[device] = torch.Generator(device)
    return _generators.made[device]


@contextmanager
def streams(seed: int, devices: Sequence[torch.device]) -> Iterator[None]:
    before, own = _generators.seeded, {each.type: generator_on(each) for each in devices}
    states = {generator: generator.get_state() for generator in own.values()}
    _generators.seeded = before | {kind: each.manual_seed(seed) for kind, each in own.items()}
    try:
        yield
    finally:
        _generators.seeded = before
        for generator, state in states.items():
            generator.set_state(state)


def _own(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def draw(first: Any, *others: Any, **options: Any) -> Tensor:
        if not torch.compiler.is_compiling() and _generators.seeded:
            device = first.device if isinstance(first, Tensor) else options.get("device")
            kind = torch.device(device or torch.get_default_device()).type
            options["generator"] = _generators.seeded.get(kind)
        return function(first, *others, **options)

    return draw


rand, rand_like = _own(torch.rand), _own(torch.rand_like)
randn, randn_like = _own(torch.randn), _own(torch.randn_like)
randint, randperm = _own(torch.randint), _own(torch.randperm)
normal_, kaiming_normal_ = _own(Tensor.normal_), _own(torch.nn.init.kaiming_normal_)
