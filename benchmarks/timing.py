"""What the speed benchmarks share."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional as F


def median_seconds(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Run the jobs in turns, so that a change in the machine's speed touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def dense_conv(dtype: torch.dtype, device: torch.device) -> tuple[Callable[[], object], int]:
    """Return a convolution at its most efficient, and its count of operations."""
    batch, repeats = (2, 8) if device.type == "cpu" else (64, 32)
    x, weight = (
        torch.randn(shape).to(device, dtype, memory_format=torch.channels_last)
        for shape in ((batch, 256, 64, 64), (256, 256, 3, 3))
    )

    def job() -> None:
        for _ in range(repeats):
            F.conv2d(x, weight, padding=1)

    return job, repeats * 18 * 256 * x.numel()
