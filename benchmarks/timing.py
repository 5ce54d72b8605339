"""Timing contenders in turns, each in a process of its own, whose peak memory is then its own."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from leftmod.utils.devices import best_device
from leftmod.utils.memory import keep_freed_memory

# Calls, each with a weight. One unit of a job takes the weighted sum of their times.
Work = Sequence[tuple[float, Callable[[], object]]]
Contender = Callable[[torch.device], Work]
_works: dict[str, Work] = {}


@dataclass
class Result:
    seconds: float
    first: float  # Of the first round, which any compilation is part of.
    peak: int  # Bytes: of the process on a CPU, and of its tensors on a GPU.


def race(contenders: Mapping[str, Contender], rounds: int, apart: bool = True) -> dict[str, Result]:
    """Taking turns lets a change in the machine's speed touch all alike.

    A first round warms up. With no `rounds` after it, it is the one that counts.
    Processes differ by a few percent, so to tell finer gaps, contenders share one: `apart=False`.
    """
    with ExitStack() as stack:
        groups = [{name: each} for name, each in contenders.items()] if apart else [contenders]
        workers: dict[str, ProcessPoolExecutor] = {}
        for group in groups:
            workers |= dict.fromkeys(group, stack.enter_context(_worker(group)))
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(1 + rounds):
            for name, worker in workers.items():
                times[name].append(worker.submit(_seconds, name).result())
        return {
            name: Result(
                statistics.median(each[1:] or each), each[0], workers[name].submit(_peak).result()
            )
            for name, each in times.items()
        }


def operations(contender: Contender) -> float:
    """Count a unit's multiplications and additions, as direct convolution would do them."""
    with _worker({"": contender}) as worker:
        return worker.submit(_operations).result()


def dense_conv(dtype: torch.dtype, device: torch.device) -> Work:
    """A convolution at its most efficient. Its unit is one operation."""
    batch, repeats = (2, 4) if device.type == "cpu" else (64, 32)
    x, weight = (
        torch.randn(shape).to(device, dtype, memory_format=torch.channels_last)
        for shape in ((batch, 256, 64, 64), (256, 256, 3, 3))
    )

    def convolve() -> None:
        for _ in range(repeats):
            F.conv2d(x, weight, padding=1)

    return [(1 / (repeats * 18 * 256 * x.numel()), convolve)]


def _worker(contenders: Mapping[str, Contender]) -> ProcessPoolExecutor:
    worker = ProcessPoolExecutor(1, get_context("spawn"))
    worker.submit(_prepare, contenders).result()
    return worker


def _prepare(contenders: Mapping[str, Contender]) -> None:
    keep_freed_memory()  # For every contender alike.
    torch.manual_seed(0)
    _works.update({name: each(best_device()) for name, each in contenders.items()})


def _seconds(name: str) -> float:
    total = 0.0
    for weight, call in _works[name]:
        start = time.perf_counter()
        call()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        total += weight * (time.perf_counter() - start)
    return total


def _peak() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _Counter(TorchDispatchMode):
    """torch's own counter follows modules, which fails in a gradient penalty."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        twin = getattr(torch.ops.aten, op.overloadpacket.__name__.replace("_for_cpu", ""), None)
        if formula := flop_registry.get(twin):
            self.count += formula(*args, **kwargs, out_val=result)
        return result


def _operations() -> float:
    total = 0.0
    for weight, call in _works[""]:
        with _Counter() as counter:
            call()
        total += weight * counter.count
    return total
