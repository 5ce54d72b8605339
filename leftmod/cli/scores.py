"""`leftmod evaluate` and `leftmod score`."""

from functools import partial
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
count_option = click.option("--count", default=SCORED_SAMPLES, help="Samples for each score.")
features_option = click.option(
    "--features",
    default=DEFAULT_FEATURES,
    help="dinov2; dinov2-112 or resnet18 for speed; inception or pytorch-fid for FID.",
)


@click.command(cls=common.Command)
@tasks.task_option("A stored task. Repeat it to score each, or leave it out for the base alone.")
@click.option("--blend", is_flag=True, help="Score the tasks as one blend, as generate draws them.")
@tasks.base_option
@click.option("--reference", type=common.PATH, help="Held-out pictures. [default: the shots]")
@click.option("--shots", type=common.PATH, help="The training pictures. [default: the task's own]")
@count_option
@features_option
@partial(tasks.sampling_options, noise="random")
@click.option(
    "--picture",
    type=common.PATH,
    help="Draw samples beside their nearest shots here. [default: in a plain task's run folder]",
)
@common.store_option
@common.overwrite_option
@common.json_option
def evaluate(
    arguments: tuple[str, ...],
    blend: bool,
    base: str | None,
    reference: Path | None,
    shots: Path | None,
    picture: Path | None,
    store: Path,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Score each task's quality, variety and copying, and draw samples beside their nearest shots.

    Example: leftmod evaluate --task sketches --reference held-out/sketches
    """
    adapters = AdapterStore(store)
    if blend and not arguments:
        raise ValueError("--blend needs tasks. Pass --task for each, as in --task sketches:0.5.")
    groups = [arguments] if blend or not arguments else [(each,) for each in arguments]
    choices = {" + ".join(group): tasks.result_of(group, adapters) for group in groups}
    if picture and len(choices) > 1:
        raise ValueError("--picture holds one score's samples. Pass one --task, or leave it out.")
    common.require_absent([picture] if picture else [], overwrite, "--picture")

    # A mistake in the last task shows before the first is scored.
    folders = {n: _folders(n, each, reference, shots, adapters) for n, each in choices.items()}
    generators = tasks.generators_for(choices, base, adapters)
    results = []
    for name, choice in choices.items():
        (against, taught), drawn = folders[name], picture
        if not picture and taught and name in (choice.model, *choice.weights):
            drawn = adapters.run_folder(name) / "nearest.png"
        choice.activate(generators[name])
        scores = leftmod.evaluate(generators[name], against, shots=taught, picture=drawn, **options)
        results.append(scores | {"task": name or None, "picture": drawn})
    result = {"scores": results} if len(groups) > 1 else results[0]
    common.report(as_json, result, "\n\n".join(map(_table, results)))


def _folders(
    name: str, choice: tasks.Choice, reference: Path | None, shots: Path | None, store: AdapterStore
) -> tuple[Path, Path | None]:
    """Return the real pictures and the shots. Only a task alone has shots of its own."""
    own = [store.shots_of(task) for task in ([choice.model] if choice.model else choice.weights)]
    shots = shots or (own[0] if len(own) == 1 else None)
    if against := reference or shots:
        return against, shots
    if len(own) == 1:
        raise ValueError(f"The pictures of {name!r} are not here. Pass --reference, or --shots.")
    if own:
        raise ValueError("A blend has no pictures of its own. Pass --reference, or --shots.")
    raise ValueError("Pass --task, or to score the base alone, --reference or --shots.")


@click.command(cls=common.Command)
@click.argument("folder", type=common.PATH)
@click.option("--reference", type=common.PATH, required=True, help="A folder of real pictures.")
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
    scores = leftmod.score(picture=picture, **options) | {"picture": picture}
    common.report(as_json, scores, _table(scores))


def _table(scores: dict[str, Any]) -> str:
    labels = {"frechet_distance": scores["distance_name"]} | LABELS
    rows = [["Task", scores["task"] or "none: the base alone"]] if "task" in scores else []
    rows += [[label, f"{scores[key]:.4g}"] for key, label in labels.items() if key in scores]
    own = "" if scores.get("held_out", True) else " (the shots themselves, which rewards copying)"
    rows += [["Samples", scores["samples"]], ["Real pictures", f"{scores['references']}{own}"]]
    if scores["small_counts"]:
        rows += [["Caution", "The counts are small, so the distance is biased upwards"]]
    rows += [["Resizing", scores["resizing"]], ["Features", scores["network"]]]
    rows += [["Picture", scores["picture"]]] if scores["picture"] else []
    return common.table(rows)
