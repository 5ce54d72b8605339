"""`funit translate` and `funit interpolate`."""

from collections import Counter
from pathlib import Path

import click

import funit
from funit.builtin import CONTENT, LOOKS
from funit.cli import models
from leftmod.cli import common
from leftmod.store import AdapterStore
from leftmod.utils.files import replacing

LIKE_HELP = (
    f"A folder of the class's pictures, one picture, or a built-in look: {', '.join(LOOKS)}."
)
AVATARS_ONLY = "The built-in translator draws only cartoon avatars. For photos, pass a --model."
images_argument = click.argument("images", nargs=-1, type=common.PATH)
size_option = click.option("--size", type=int, help="Of the shorter side. [default: the model's]")


@click.command(cls=common.Command)
@images_argument
@click.option(
    "--like", multiple=True, help=f"{LIKE_HELP} Repeat it for more. [default: the task's]"
)
@models.model_option
@models.task_option
@size_option
@click.option("--out", type=common.FOLDER, required=True, help="A folder for the PNGs.")
@common.store_option
@common.overwrite_option
@common.json_option
def translate(
    images: tuple[Path, ...],
    like: tuple[str | Path, ...],
    model: str | None,
    task: str | None,
    size: int | None,
    out: Path,
    store: Path,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Redraw IMAGES, which are pictures or folders, in the class that --like shows.

    Without IMAGES, it takes the built-in avatars.

    \b
    Examples:
      funit translate --like mohawk --out translated
      funit translate dog.jpg --like meerkats/ --model animal149_gen.pt --out translated
    """
    if not like and task and (folder := AdapterStore(store).shots_of(task)):
        like = (folder,)
    if not like:
        raise ValueError("Pass --like: a folder of pictures of the class to translate into.")

    from tqdm import tqdm

    from funit.translating import paths_in, shots_in
    from leftmod.images import to_picture

    paths, shots = paths_in(images or CONTENT), shots_in(like)
    if len(shots) == 1 and shots[0].parent in {path.parent for path in paths[1:]}:
        click.echo(f"{shots[0]} is the only shot. For more, pass --like their folder.", err=True)
    if images and not (model or task):
        click.echo(AVATARS_ONLY, err=True)
    targets = _targets(paths, out)
    if inputs := {*map(Path.resolve, paths + shots)}.intersection(map(Path.resolve, targets)):
        raise ValueError(f"A result would replace the input {min(inputs)}. Choose another --out.")
    common.require_absent(targets, overwrite)
    translator = models.on_best_device(models.translator_with(model, task, store))
    drawn = funit.translate(translator, paths, shots, size=size)
    for target, image in zip(tqdm(targets, unit="image", disable=None), drawn, strict=True):
        with replacing(target) as scratch:
            to_picture(image).save(scratch)
    text = f"Wrote {len(targets)} picture(s) to {out}, from {len(shots)} shot(s)."
    common.report(as_json, {"images": targets, "shots": len(shots)}, text)


def _targets(paths: list[Path], out: Path) -> list[Path]:
    """Name each result after its picture, and number those whose names clash."""
    taken = {path.stem.casefold() for path in paths}
    seen: Counter[str] = Counter()
    targets = []
    for path in paths:
        name, key = path.stem, path.stem.casefold()
        seen[key] += 1
        if seen[key] > 1:
            while (name := f"{path.stem}-{seen[key]}").casefold() in taken:
                seen[key] += 1
        targets.append(out / f"{name}.png")
    return targets


@click.command(cls=common.Command)
@images_argument
@click.option(
    "--like", multiple=True, required=True, help=f"Give it twice, for the two ends. {LIKE_HELP}"
)
@click.option(
    "--steps", type=click.IntRange(2, 256), default=8, help="Number of images, ends included."
)
@models.model_option
@size_option
@click.option(
    "--out",
    type=common.PATH,
    default="interpolation.png",
    help="One picture, with a row for each image.",
)
@common.overwrite_option
@common.json_option
def interpolate(
    images: tuple[Path, ...],
    like: tuple[str, ...],
    steps: int,
    model: str | None,
    size: int | None,
    out: Path,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Redraw IMAGES at even steps from one class to another.

    Example: funit interpolate --like mohawk --like turban --out between.png
    """
    if len(like) != 2:
        raise ValueError("Pass --like twice: the class to start from, and the one to end on.")
    common.require_picture(out, overwrite)
    if images and not model:
        click.echo(AVATARS_ONLY, err=True)

    from leftmod.grids import stacked

    translator = models.on_best_device(models.translator_with(model))
    rows = funit.interpolate(translator, images or CONTENT, like[0], like[1], steps, size=size)
    sheet = stacked(rows)
    with replacing(out) as scratch:
        sheet.save(scratch)
    common.report(as_json, {"picture": out}, f"Picture: {out}")
