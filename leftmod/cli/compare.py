"""`leftmod compare`."""

from pathlib import Path

import click

import leftmod
from leftmod.cli import common, tasks
from leftmod.files import replacing
from leftmod.store import AdapterStore


@click.command(cls=common.Command)
@click.option(
    "--task",
    "arguments",
    multiple=True,
    metavar="TASK[:WEIGHT]",
    help="A task to give a row. [default: every task in the store]",
)
@tasks.base_option
@click.option("--count", type=click.IntRange(1, 100), default=10, show_default=True, help="Seeds.")
@tasks.seed_option
@tasks.truncation_option
@click.option(
    "--out", type=common.PATH, default="comparison.png", show_default=True, help="The picture."
)
@common.store_option
@common.overwrite_option
@common.json_option
def compare(
    arguments: tuple[str, ...],
    base: str | None,
    count: int,
    seed: int,
    truncation: float,
    out: Path,
    store: Path,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Draw the same seeds under the base and under each task, in one picture.

    Example: leftmod compare --task sketches --task sunglasses --out comparison.png
    """
    adapters = AdapterStore(store)
    blends = {each: tasks.blend_of([each], adapters) for each in arguments or adapters.tasks()}
    if not blends:
        raise ValueError(f"{store} holds no tasks. Run leftmod-train, or pass another --store.")
    bases = {task: adapters.base_of(task) for blend in blends.values() for task in blend}
    if base is None and len(set(bases.values())) > 1:
        listed = ", ".join(f"{task} ({source})" for task, source in bases.items())
        raise ValueError(f"These tasks have different bases: {listed}. Choose some with --task.")
    if not out.suffix:
        raise ValueError(f"--out names one picture. Pass a file name, such as {out / 'grid.png'}.")
    common.require_absent([out], overwrite)
    generator = tasks.generator_with(bases, base, adapters)

    from tqdm import tqdm

    from leftmod.grids import grid
    from leftmod.origin import base_name

    rows = {}
    everything = {f"{base_name(generator)} (the base)": {}, **blends}
    for caption, blend in tqdm(everything.items(), unit="row", disable=None):
        leftmod.set_adapter(generator, blend)
        rows[caption] = leftmod.generate(
            generator, range(seed, seed + count), truncation=truncation
        )
    with replacing(out) as scratch:
        grid(rows, columns=count).save(scratch)
    common.report(as_json, {"picture": out, "tasks": list(blends)}, f"Picture: {out}")
