"""`funit train` and `funit sharpen`."""

import shlex
from pathlib import Path
from typing import Any

import click

import funit
from funit.builtin import DEFAULT_MODEL, MODELS
from funit.cli import models
from funit.settings import FunitSettings, SharpenSettings
from leftmod.cli import common
from leftmod.store import AdapterStore

data_option = click.option(
    "--data", type=common.PATH, required=True, help="One folder of pictures for each source class."
)
list_option = click.option(
    "--list", "listing", type=common.PATH, help="Use only these: CLASS/PICTURE on each line."
)


@click.command(cls=common.Command)
@data_option
@list_option
@click.option("--out", type=common.FOLDER, required=True, help="The new translator's folder.")
@click.option("--from", "start", help="A translator to go on from, as --model names one.")
@common.overwrite_option
@common.json_option
def train(out: Path, as_json: bool, **options: Any) -> None:
    """Train a translator on many classes. The same command resumes, and more --steps go on.

    \b
    Examples:
      funit train --data animals/ --out my-translator
      accelerate launch -m funit train --data animals/ --out my-translator --preset paper
    """
    funit.train(out=out, **options)
    model = f"./{out}" if str(out) in MODELS else str(out)
    following = (
        f"funit translate IMAGE --like DIR {shlex.join(['--model', model])} --out translated"
    )
    samples = out / "run" / "samples"
    common.report(
        as_json,
        {"model": out, "samples": samples, "next": following},
        f"Model:   {out}\nSamples: {samples}\nNext:    {following}",
    )


@click.command(cls=common.Command)
@click.option("--task", required=True, help="A name for the class.")
@click.option(
    "--like", multiple=True, required=True, help="A folder of its pictures, or a built-in look."
)
@click.option(
    "--content",
    type=common.PATH,
    help="Pictures of the kind that you translate. The built-in model has its own.",
)
@models.model_option
@common.store_option
@common.overwrite_option
@common.json_option
def sharpen(task: str, model: str | None, store: Path, as_json: bool, **options: Any) -> None:
    """Teach a translator one class better, with a LeFT adapter that is kept in the store.

    Example: funit sharpen --task martian --like martian
    """
    adapters = AdapterStore(store)
    funit.sharpen(task, model=model or DEFAULT_MODEL, store=adapters, **options)
    where = common.store_arguments(store)
    images = ["IMAGE"] if model else []
    like = [] if adapters.shots_of(task) else [f"--like={each}" for each in options["like"]]
    following = shlex.join(
        ["funit", "translate", *images, "--task", task, *like, *where, "--out", "translated"]
    )
    folder, samples = adapters.folder(task), adapters.run_folder(task) / "samples"
    common.report(
        as_json,
        {"task": task, "adapter": folder, "samples": samples, "next": following},
        f"Adapter: {folder}\nSamples: {samples}\nNext:    {following}",
    )


train.params += common.options_from(FunitSettings)
sharpen.params += common.options_from(SharpenSettings)
