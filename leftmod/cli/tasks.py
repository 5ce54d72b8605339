"""From `--task`, `--base` and `--store` to a generator that has those tasks."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

import leftmod
from leftmod.builtin import DEFAULT_BASE
from leftmod.store import AdapterStore

if TYPE_CHECKING:
    from torch import nn

base_option = click.option(
    "--base", help=f"The base. [default: the tasks' own, or {DEFAULT_BASE} with no task]"
)
seed_option = click.option("--seed", default=0, show_default=True, help="The first image's seed.")
truncation_option = click.option(
    "--truncation", default=1.0, show_default=True, help="Below 1, trades variety for neatness."
)


def blend_of(arguments: Iterable[str], store: AdapterStore) -> dict[str, float]:
    """Parse `TASK[:WEIGHT]` arguments. A stored task's whole name wins, even with a colon in it."""
    blend: dict[str, float] = {}
    for argument in arguments:
        task, weight = argument, 1.0
        if argument not in store and ":" in argument:
            task, _, number = argument.rpartition(":")
            try:
                weight = float(number)
            except ValueError:
                raise ValueError(
                    f"{argument!r} is not a task in {store.path}, and {number!r} is not a weight. "
                    "Write TASK or TASK:WEIGHT, as in sketches:0.5."
                ) from None
        blend[task] = blend.get(task, 0) + weight
    return blend


def generator_with(tasks: Iterable[str], base: str | None, store: AdapterStore) -> "nn.Module":
    """Open the base on the best device, with the tasks loaded."""
    bases = {task: store.base_of(task) for task in tasks}
    generator = leftmod.load_generator(base or next(iter(bases.values()), DEFAULT_BASE))
    for task in bases:
        store.load(generator, task)

    from leftmod.devices import best_device

    return generator.to(best_device())
