"""`leftmod generate`."""

from itertools import chain
from pathlib import Path
from typing import Any

import click

from leftmod.cli import common, tasks
from leftmod.store import AdapterStore
from leftmod.utils.files import replacing


@click.command(cls=common.Command)
@tasks.blend_option
@tasks.base_option
@click.option("--count", type=click.IntRange(1), default=16, help="Number of images.")
@tasks.sampling_options
@click.option(
    "--label",
    "labels",
    type=int,
    help="The class, if the base has classes. [default: each in turn]",
)
@click.option("--out", type=common.FOLDER, required=True, help="The folder to write to.")
@common.store_option
@common.overwrite_option
@common.json_option
def generate(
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
    """Write one PNG for each seed.

    Example: leftmod generate --task sketches --count 16 --out samples/sketches
    """
    adapters, seeds = AdapterStore(store), range(seed, seed + count)
    paths = [out / f"seed{each:06}.png" for each in seeds]
    common.require_absent(paths, overwrite)
    generator = tasks.blended_generator(arguments, base, adapters)

    from tqdm import tqdm

    from leftmod.images import to_picture
    from leftmod.inference.sampling import generate_batches

    images = chain.from_iterable(generate_batches(generator, seeds, **options))
    for path, image in zip(
        paths, tqdm(images, total=count, unit="image", disable=None), strict=True
    ):
        with replacing(path) as scratch:
            to_picture(image).save(scratch)
    common.report(as_json, {"images": paths}, f"Wrote {count} image(s) to {out}")
