"""`leftmod compare`."""

from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.cli import common, tasks
from leftmod.store import AdapterStore
from leftmod.utils.files import replacing


@click.command(cls=common.Command)
@tasks.task_option("A task to give a row. [default: every task in the store]")
@tasks.base_option
@click.option("--count", type=click.IntRange(1, 100), default=10, help="Number of seeds.")
@tasks.sampling_options
@click.option("--out", type=common.PATH, default="comparison.png", help="The file to write.")
@common.store_option
@common.overwrite_option
@common.json_option
def compare(
    arguments: tuple[str, ...],
    base: str | None,
    count: int,
    seed: int,
    out: Path,
    store: Path,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Draw the same seeds under the base and under each task, in one picture.

    Example: leftmod compare --task sketches --task sunglasses --out comparison.png
    """
    if not out.suffix:
        raise ValueError(f"--out names one picture. Pass a file name, such as {out / 'grid.png'}.")
    common.require_absent([out], overwrite)
    generator, choices = tasks.each_alone(arguments, base, AdapterStore(store))

    from tqdm import tqdm

    from leftmod.grids import grid
    from leftmod.utils.origin import base_name

    rows = {}
    everything = {f"{base_name(generator)} (the base)": tasks.Choice(), **choices}
    for caption, choice in tqdm(everything.items(), unit="row", disable=None):
        choice.activate(generator)
        rows[caption] = leftmod.generate(generator, range(seed, seed + count), **options)
    with replacing(out) as scratch:
        grid(rows, columns=count).save(scratch)
    common.report(as_json, {"picture": out, "tasks": list(choices)}, f"Picture: {out}")
