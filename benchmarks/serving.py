"""Many tasks on one 256 px StyleGAN2: the memory that they add, and the cost of switching.

python benchmarks/serving.py
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace

import click
import psutil
import torch

import leftmod
from leftmod.models.stylegan2 import Generator, GeneratorConfig
from leftmod.store.adapter import Adapter


def base() -> Generator:
    torch.manual_seed(0)
    return Generator(GeneratorConfig(widths=(512, 512, 512, 512, 512, 256, 128))).eval()


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def serve(store: leftmod.AdapterStore) -> None:
    generator, memory = base(), psutil.Process().memory_info
    leftmod.generate(generator, [0])
    before = memory().rss
    loading = seconds(lambda: store.load_all(generator))
    loaded, tasks = memory().rss, store.tasks()
    order = random.Random(0).sample(tasks, len(tasks))
    switches = [seconds(lambda: leftmod.set_adapter(generator, order.pop())) for _ in tasks]
    switched = memory().rss
    image = statistics.median(seconds(lambda: leftmod.generate(generator, [0])) for _ in range(7))
    switch = statistics.median(switches)
    print(f"{len(tasks):,} tasks load in {loading:.1f} s, and add {(loaded - before) / 1e6:.0f} MB")
    print(f"After a switch to each one, they add {(switched - before) / 1e6:.0f} MB")
    print(f"A switch takes {switch * 1e3:.1f} ms: {switch / image:.3f} of an image ({image:.2f} s)")


@click.command(help=__doc__)
@click.option("--tasks", default=1000, show_default=True)
@click.option("--store", hidden=True)
def main(tasks: int, store: str | None) -> None:
    if store:
        return serve(leftmod.AdapterStore(store))
    with tempfile.TemporaryDirectory() as folder:
        adapter = Adapter.of(leftmod.wrap(base()), None)
        for name in map(str, range(tasks)):
            named = Adapter(replace(adapter.config, task=name), adapter.factors)
            leftmod.AdapterStore(folder).add(named, name, overwrite=False)
        # A new process, so that no memory that this one has freed hides the tasks' cost.
        subprocess.run([sys.executable, __file__, "--store", folder], check=True)


if __name__ == "__main__":
    main()
