"""`leftmod lifelong`."""

from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.cli import common, scores
from leftmod.settings import TrainSettings


@click.command(cls=common.Command)
@click.argument("folders", nargs=-1, required=True)
@common.base_option
@click.option(
    "--method",
    "methods",
    multiple=True,
    default=["left"],
    help="left, finetune or lora. Repeat it to compare them.",
)
@common.discriminator_option
@click.option("--references", type=common.PATH, help="A folder of each task's held-out pictures.")
@click.option("--reorder/--in-order", default=True, help="Take the farthest task next, by default.")
@scores.count_option
@scores.features_option
@click.option("--out", type=common.FOLDER, default="lifelong", help="The folder for the results.")
@common.overwrite_option
@common.json_option
def lifelong(out: Path, as_json: bool, **options: Any) -> None:
    """Learn tasks in turn, and report each one's score when it was learned and at the end.

    Each of FOLDERS is a built-in task, a folder of pictures, or one with shots/ and held-out/.
    The same command resumes an interrupted run.

    Example: leftmod lifelong sketches neon manga --method left --method finetune
    """
    report = leftmod.lifelong(out=out, **options)
    rows = [["METHOD", "TASK", "LEARNED", "FINAL", "FORGETTING", "B-LPIPS", "AGAINST"]]
    for method, tasks in report["methods"].items():
        for task, row in tasks.items():
            distances = [row[when]["frechet_distance"] for when in ("learned", "final")]
            numbers = [f"{x:.4g}" for x in (*distances, row["forgetting"], row["final"]["b_lpips"])]
            rows.append(
                [method, task, *numbers, "held-out" if row["final"]["held_out"] else "shots"]
            )
    about = f"Distances are {row['final']['distance_name']}. The report and a plot are in {out}."
    common.report(as_json, report, f"{common.table(rows)}\n{about}")


lifelong.params += common.options_from(TrainSettings)
