"""`leftmod-train`, which is also `leftmod train`."""

import shlex
from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.builtin import TASKS
from leftmod.cli import common, scores
from leftmod.settings import RUNNING_SAMPLES, SCORE_EVERY, TrainSettings
from leftmod.store import AdapterStore


@click.command(cls=common.Command)
@click.option("--task", required=True, help=f"The task's name. Built in: {', '.join(TASKS)}.")
@click.option("--data", type=common.PATH, help="A folder of pictures, for a task of your own.")
@common.base_option
@common.discriminator_option
@click.option("--reference", type=common.PATH, help="Held-out pictures, to score during training.")
@click.option("--score-every", default=SCORE_EVERY, help="Steps between scores.")
@click.option("--count", default=RUNNING_SAMPLES, help="Samples for each score.")
@scores.features_option
@common.store_option
@common.overwrite_option
@common.json_option
def train(task: str, store: Path, as_json: bool, **options: Any) -> None:
    """Learn one task into the store. The same command resumes an interrupted run.

    \b
    Examples:
      leftmod-train --task sketches
      leftmod-train --task mine --data photos/ --base ffhq256
    """
    adapters = AdapterStore(store)
    leftmod.train(task, store=adapters, **options)
    folder, picture = adapters.folder(task), adapters.picture(task)
    kind, kept = ("adapter", folder) if task in adapters else ("model", adapters.model_folder(task))
    where = common.store_arguments(store)
    out = str(Path("samples", folder.name))
    following = shlex.join(["leftmod", "generate", "--task", task, *where, "--out", out])
    common.report(
        as_json,
        {"task": task, kind: kept, "picture": picture, "next": following},
        f"{kind.title() + ':':8} {kept}\nPicture: {picture} (the shots, the base, the result)\n"
        f"Next:    {following}",
    )


train.params += common.options_from(TrainSettings)
