"""`leftmod sweep`."""

from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.cli import common, scores
from leftmod.settings import DEFAULT_STEPS, TrainSettings


@click.command(cls=common.Command)
@click.argument("folders", nargs=-1, required=True)
@common.base_option
@click.option(
    "--recipe",
    "recipes",
    type=click.Choice(list(DEFAULT_STEPS)),
    multiple=True,
    default=["fast"],
    help="A recipe. Repeat it to compare several.",
)
@click.option("--seeds", default=3, help="Runs of each recipe, with seeds from --seed on.")
@common.discriminator_option
@scores.count_option
@scores.features_option
@click.option("--score-every", type=int, help="Also score during training, every so many steps.")
@click.option("--out", type=common.FOLDER, default="sweep", help="The folder for the results.")
@common.overwrite_option
@common.json_option
def sweep(out: Path, as_json: bool, **options: Any) -> None:
    """Learn each task by each recipe with several seeds, and tabulate their scores.

    Each of FOLDERS is a built-in task, a folder of pictures, or one with shots/, held-out/ and
    perhaps oracle/. The same command resumes an interrupted sweep.

    Example: leftmod sweep tasks/pencil tasks/ginger --recipe fast --recipe finetune
    """
    results = leftmod.sweep(out=out, **options)
    table = (out / "results.md").read_text(encoding="utf-8")
    about = f"Distances are {results[0]['distance_name']}. The tables and figures are in {out}."
    common.report(as_json, {"results": results}, f"{table}\n{about}")


sweep.params += [each for each in common.options_from(TrainSettings) if each.name != "recipe"]
