"""`leftmod restyle`."""

from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.cli import common, tasks
from leftmod.settings import PROJECTION_STEPS, SAMPLING_STEPS, STRENGTH, TEXT_STRENGTH
from leftmod.store import AdapterStore, folder_name
from leftmod.utils.files import replacing


@click.command(cls=common.Command)
@click.argument("photo", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@tasks.task_option("A task to redraw it under. [default: every task in the store]")
@tasks.base_option
@click.option(
    "--steps",
    type=int,
    help=f"Steps. [default: {PROJECTION_STEPS} of projection, or {SAMPLING_STEPS} of sampling]",
)
@click.option(
    "--strength",
    type=float,
    help=f"How far a diffusion base may depart from the picture, up to 1. "
    f"[default: {STRENGTH}, or {TEXT_STRENGTH} for text to image]",
)
@tasks.prompt_options
@click.option(
    "--perceptual/--no-perceptual",
    default=None,
    help="Match by LPIPS too, which downloads VGG-16. [default: from 128 px up]",
)
@click.option("--force", is_flag=True, help="Go on even if the base cannot draw the picture.")
@click.option("--seed", default=0, help="Seed of the search, or of the noise.")
@click.option(
    "--out",
    type=common.PATH,
    default="restyled",
    help="A folder, for a PNG of each result, or one picture, for all of them side by side.",
)
@common.store_option
@common.overwrite_option
@common.json_option
def restyle(
    photo: Path,
    arguments: tuple[str, ...],
    base: str | None,
    out: Path,
    store: Path,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Redraw a picture of your own under each task.

    Crop it roughly as the base's own pictures are cropped. It may be mirrored or tilted.

    Example: leftmod restyle me.png --task sketches --task neon
    """
    generator, choices = tasks.each_alone(arguments, base, AdapterStore(store))
    files = {"_base": tasks.Choice()} | {folder_name(name): each for name, each in choices.items()}
    as_one = out.suffix.lower() in common.PICTURE_SUFFIXES
    paths = [out] if as_one else [out / f"{photo.stem}-{name}.png" for name in files]
    common.require_absent(paths, overwrite)

    import torch

    from leftmod.grids import grid
    from leftmod.images import to_picture

    projection, images = leftmod.project(generator, photo, **options), []
    for choice in files.values():
        choice.activate(generator)
        images.append(projection.draw(generator))
    caption = ", ".join(["photo", "base", *choices])
    sheet = grid({caption: torch.stack([projection.picture, *images])})
    for path, picture in zip(paths, [sheet] if as_one else map(to_picture, images), strict=True):
        with replacing(path) as scratch:
            picture.save(scratch)
    common.report(as_json, {"images": paths}, "\n".join(map(str, paths)))
