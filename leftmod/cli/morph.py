"""`leftmod morph`."""

from itertools import islice, starmap
from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.cli import common, tasks
from leftmod.store import AdapterStore
from leftmod.utils.extras import optional
from leftmod.utils.files import replacing

SUFFIXES = (".gif", ".webp", ".png", ".mp4")
COLUMNS, PAUSE = 8, 0.6  # The pause at each task is in seconds.


@click.command(cls=common.Command)
@tasks.task_option("A stop. One alone is paired with the base. [default: every task in the store]")
@tasks.base_option
@click.option("--count", type=click.IntRange(1, 64), default=8, help="Number of seeds.")
@click.option("--frames", type=click.IntRange(1), default=16, help="Frames between two stops.")
@click.option(
    "--walk",
    type=click.IntRange(2, 1000),
    help="Pass through this many sets of seeds. With no --task, it shows the base.",
)
@click.option("--fps", type=click.FloatRange(1, 50), default=16, help="Frames a second.")
@click.option(
    "--size",
    type=click.IntRange(8, 2048),
    help="Pixels a side of each image. [default: the base's]",
)
@click.option("--loop/--no-loop", default=True, help="Return to the start, and repeat.")
@tasks.sampling_options
@click.option(
    "--out", type=common.PATH, default="morph.gif", help="The GIF, WebP, PNG or MP4 to write."
)
@common.store_option
@common.overwrite_option
@common.json_option
def morph(
    arguments: tuple[str, ...],
    base: str | None,
    count: int,
    frames: int,
    walk: int | None,
    fps: float,
    size: int | None,
    loop: bool,
    seed: int,
    out: Path,
    store: Path,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Animate from task to task, or from seed to seed.

    Example: leftmod morph --task sketches --task neon --out morph.gif
    """
    if (suffix := out.suffix.lower()) not in SUFFIXES:
        raise ValueError(f"--out names an animation. End it in {', '.join(SUFFIXES)}.")
    if suffix == ".mp4":
        optional("av")
    common.require_absent([out], overwrite)
    if walk and not arguments:
        generator, stops = tasks.generator_with([], base, AdapterStore(store)), [tasks.Choice()]
    else:
        generator, choices = tasks.each_alone(arguments, base, AdapterStore(store))
        stops = [tasks.Choice()] * (len(choices) == 1 and not walk)
        stops += [choices[each] for each in arguments or choices]
    spans = {task: stop.resolutions.get(task) for stop in stops for task in stop.weights}
    if any(stop.resolutions.get(task) != spans[task] for stop in stops for task in stop.weights):
        raise ValueError("A task is given two ranges of layers. Give it one, at every stop.")

    from PIL import Image
    from tqdm import tqdm

    from leftmod.grids import grid
    from leftmod.inference.animation import write_pictures, write_video

    weights, seeds = [stop.weights for stop in stops], range(seed, seed + count)
    resolutions = {task: span for task, span in spans.items() if span}
    options |= {"walk": walk or 0, "resolutions": resolutions}
    total = frames * max(len(stops), walk or 0)
    # An animation that does not loop ends at its last stop.
    total = total if loop else total - frames + 1
    drawn = islice(leftmod.morph(generator, weights, seeds, frames, **options), total)

    def timed(index: int, images: Any) -> tuple[Image.Image, int]:
        sheet = grid({"": images}, COLUMNS)
        if size:
            zoom = size / max(images.shape[2:])
            sharp = Image.Resampling.NEAREST if zoom.is_integer() else Image.Resampling.LANCZOS
            sheet = sheet.resize((round(zoom * sheet.width), round(zoom * sheet.height)), sharp)
        return sheet, 1 if walk or index % frames else max(1, round(PAUSE * fps))

    shown = starmap(timed, enumerate(tqdm(drawn, total=total, unit="frame", disable=None)))
    with replacing(out) as scratch:
        if suffix == ".mp4":
            write_video(shown, scratch, fps)
        else:
            write_pictures(shown, scratch, fps, loop)
    common.report(as_json, {"animation": out, "frames": total}, f"Animation: {out}")
