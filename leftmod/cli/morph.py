"""`leftmod morph`."""

from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.cli import common, tasks
from leftmod.store import AdapterStore
from leftmod.utils.files import replacing

SUFFIXES = (".gif", ".webp", ".png")
FRAME_MS, PAUSE_MS = 60, 600


@click.command(cls=common.Command)
@tasks.task_option("A stop. One alone is paired with the base. [default: every task in the store]")
@tasks.base_option
@click.option("--count", type=click.IntRange(1, 64), default=8, help="Number of seeds.")
@click.option("--frames", type=click.IntRange(1), default=16, help="Frames between two tasks.")
@tasks.sampling_options
@click.option("--out", type=common.PATH, default="morph.gif", help="The GIF, WebP or PNG to write.")
@common.store_option
@common.overwrite_option
@common.json_option
def morph(
    arguments: tuple[str, ...],
    base: str | None,
    count: int,
    frames: int,
    seed: int,
    out: Path,
    store: Path,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Animate the same seeds from task to task, in a loop.

    Example: leftmod morph --task sketches --task neon --out morph.gif
    """
    if out.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--out names an animation. End it in {', '.join(SUFFIXES)}.")
    common.require_absent([out], overwrite)
    generator, choices = tasks.each_alone(arguments, base, AdapterStore(store))
    stops = [tasks.Choice()] * (len(choices) == 1) + [choices[a] for a in arguments or choices]
    spans = {task: stop.resolutions.get(task) for stop in stops for task in stop.weights}
    if any(stop.resolutions.get(task) != spans[task] for stop in stops for task in stop.weights):
        raise ValueError("A task is given two ranges of layers. Give it one, at every stop.")

    from tqdm import tqdm

    from leftmod.grids import grid

    weights, seeds = [stop.weights for stop in stops], range(seed, seed + count)
    resolutions = {task: span for task, span in spans.items() if span}
    drawn = leftmod.morph(generator, weights, seeds, frames, resolutions=resolutions, **options)
    total = frames * len(stops)
    first, *rest = (grid({"": x}, 8) for x in tqdm(drawn, total=total, unit="frame", disable=None))
    durations = [FRAME_MS if index % frames else PAUSE_MS for index in range(total)]
    with replacing(out) as scratch:
        first.save(scratch, save_all=True, append_images=rest, duration=durations, loop=0)
    common.report(as_json, {"animation": out, "frames": total}, f"Animation: {out}")
