"""`leftmod generate`."""

from itertools import chain
from pathlib import Path

import click

import leftmod
from leftmod.cli import common, tasks
from leftmod.store import AdapterStore


@click.command(cls=common.Command)
@click.option(
    "--task",
    "arguments",
    multiple=True,
    metavar="TASK[:WEIGHT]",
    help="A stored task. Repeat it for a blend, or leave it out for the base alone.",
)
@tasks.base_option
@click.option("--count", type=click.IntRange(1), default=16, show_default=True, help="How many.")
@tasks.seed_option
@tasks.truncation_option
@click.option("--out", type=common.FOLDER, required=True, help="The folder to write to.")
@common.store_option
@common.overwrite_option
@common.json_option
def generate(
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
    """Write one PNG for each seed.

    Example: leftmod generate --task sketches --count 16 --out samples/sketches
    """
    adapters, seeds = AdapterStore(store), range(seed, seed + count)
    blend = tasks.blend_of(arguments, adapters)
    paths = [out / f"seed{each:06}.png" for each in seeds]
    common.require_absent(paths, overwrite)
    generator = tasks.generator_with(blend, base, adapters)
    leftmod.set_adapter(generator, blend)

    from tqdm import tqdm

    from leftmod.images import to_picture
    from leftmod.sampling import generate_batches

    images = chain.from_iterable(generate_batches(generator, seeds, truncation=truncation))
    for path, image in zip(
        paths, tqdm(images, total=count, unit="image", disable=None), strict=True
    ):
        out.mkdir(parents=True, exist_ok=True)
        to_picture(image).save(path)
    common.report(as_json, {"images": paths}, f"Wrote {count} image(s) to {out}")
