"""`leftmod evaluate` and `leftmod score`."""

from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.cli import common, tasks
from leftmod.settings import DEFAULT_FEATURES, SCORED_SAMPLES
from leftmod.store import AdapterStore

LABELS = {
    "kid": "KID",
    "precision": "Precision",
    "recall": "Recall",
    "lpips": "LPIPS to the nearest shot",
    "i_lpips": "I-LPIPS",
    "b_lpips": "B-LPIPS",
    "copy_rate": "Copy rate",
}
count_option = click.option(
    "--count", default=SCORED_SAMPLES, show_default=True, help="Samples for each score."
)
features_option = click.option(
    "--features",
    default=DEFAULT_FEATURES,
    show_default=True,
    help="dinov2, resnet18 for speed, or inception for the standard FID.",
)


@click.command(cls=common.Command)
@click.option("--task", required=True, help="A stored task.")
@tasks.base_option
@click.option("--reference", type=common.PATH, help="Held-out pictures. [default: the shots]")
@click.option("--shots", type=common.PATH, help="The training pictures. [default: the task's own]")
@count_option
@features_option
@tasks.sampling_options
@common.store_option
@common.json_option
def evaluate(
    task: str,
    base: str | None,
    reference: Path | None,
    shots: Path | None,
    store: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Score a task's quality, variety and copying, and draw samples beside their nearest shots.

    Example: leftmod evaluate --task sketches --reference held-out/sketches
    """
    adapters = AdapterStore(store)
    shots = shots or adapters.shots_of(task)
    if not (against := reference or shots):
        raise ValueError(f"The pictures of {task!r} are not here. Pass --reference, or --shots.")
    generator = tasks.generator_with([task], base, adapters)
    picture = adapters.run_folder(task) / "nearest.png" if shots else None
    scores = leftmod.evaluate(generator, against, shots=shots, picture=picture, **options)
    _report(as_json, scores | {"task": task, "picture": picture})


@click.command(cls=common.Command)
@click.argument("folder", type=common.PATH)
@click.option("--reference", type=common.PATH, required=True, help="Real pictures.")
@click.option("--shots", type=common.PATH, help="Training pictures, to score variety and copying.")
@features_option
@click.option(
    "--size", type=int, help="Read all pictures at this size. [default: the first's, to 1024]"
)
@click.option("--picture", type=common.PATH, help="Draw samples beside their nearest shots here.")
@common.overwrite_option
@common.json_option
def score(picture: Path | None, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Score any folder of pictures against another.

    Example: leftmod score samples/ --reference held-out/
    """
    common.require_absent([picture] if picture else [], overwrite, "--picture")
    _report(as_json, leftmod.score(picture=picture, **options) | {"picture": picture})


def _report(as_json: bool, scores: dict[str, Any]) -> None:
    labels = {"frechet_distance": scores["distance_name"]} | LABELS
    rows = [[label, f"{scores[key]:.4g}"] for key, label in labels.items() if key in scores]
    own = "" if scores.get("held_out", True) else " (the shots themselves, which rewards copying)"
    rows += [["Samples", scores["samples"]], ["Real pictures", f"{scores['references']}{own}"]]
    rows += [["Resizing", scores["resizing"]], ["Features", scores["network"]]]
    rows += [["Picture", scores["picture"]]] if scores["picture"] else []
    common.report(as_json, scores, common.table(rows))
