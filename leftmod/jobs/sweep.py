"""Recipes by tasks by seeds: training and scoring each, and the table and figure of them all."""

import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import mean
from typing import Any, Unpack

from torch import Tensor, nn

from leftmod.backbones import backbone_of
from leftmod.builtin import DEFAULT_BASE
from leftmod.grids import grid
from leftmod.images import find_images, read_images, to_float
from leftmod.inference.sampling import generate
from leftmod.inference.view import GeneratorView
from leftmod.jobs.load import load_adapter, load_generator
from leftmod.jobs.running_scores import read_scores
from leftmod.jobs.score import evaluate, score
from leftmod.jobs.tables import Row, as_csv, as_latex, as_markdown
from leftmod.jobs.task_folders import Task, read_tasks
from leftmod.jobs.train import CollapseError, train
from leftmod.metrics.features import Features
from leftmod.metrics.lpips import scoring_lpips
from leftmod.settings import (
    BASELINES,
    DEFAULT_FEATURES,
    FINE_TUNING,
    GAN_SETTINGS,
    LEFT_SETTINGS,
    SCORED_SAMPLES,
    TrainOptions,
    TrainSettings,
)
from leftmod.store import AdapterStore, folder_name
from leftmod.training.model_folders import training_into
from leftmod.training.processes import leaving_no_state, processes
from leftmod.utils.devices import best_device
from leftmod.utils.digest import digest
from leftmod.utils.files import replacing, write_atomically

SHOWN = 10
COLUMNS = {
    "frechet_distance": "Distance",
    "gap_closed": "Gap closed",
    "oracle_ratio": "Over oracle",
    "b_lpips": "B-LPIPS",
    "copy_rate": "Copy rate",
    "collapsed": "Collapsed",
    "seconds": "Seconds",
}
# The gap between the base and an oracle means little unless the base's distance is this much more.
WIDE_GAP = 2
Result = dict[str, Any]


@leaving_no_state()
def sweep(
    folders: Iterable[str | Path],
    out: str | Path,
    base: str | Path = DEFAULT_BASE,
    *,
    recipes: Iterable[str] = ("fast",),
    seeds: int = 3,
    discriminator: str | Path | None = None,
    count: int = SCORED_SAMPLES,
    features: str = DEFAULT_FEATURES,
    score_every: int | None = None,
    overwrite: bool = False,
    **options: Unpack[TrainOptions],
) -> list[Result]:
    """Learn each task by each recipe with each seed, and tabulate the scores.

    Finished runs are kept in `out`. So the same call resumes, and one with more recipes, tasks or
    seeds adds to the table.

    Args:
        folders: The tasks. Each is a built-in name, a folder of shots, or a folder with `shots/`,
            `held-out/` and perhaps `oracle/`.
        out: The folder for results.md, .csv and .tex, the figures and the runs.
        base: A source that `load_generator` opens.
        recipes: The names of the recipes.
        seeds: The number of runs of each recipe on each task.
        discriminator: Where to load the base's discriminator from, if it has none.
        count: The number of samples for each score.
        features: The network whose features are compared: "dinov2", "dinov2-112", "inception",
            "pytorch-fid" or "resnet18".
        score_every: If given, the number of steps between scores during each run.
        overwrite: Whether to repeat the runs that `out` already has.
        **options: The fields of `TrainSettings`. Each goes to the recipes that take it.

    Returns:
        The scores of the base, the oracle and every run, for each task.

    Raises:
        ValueError: A task or a setting cannot be used, or `out` has runs with other settings.

    Examples:
        >>> results = leftmod.sweep(["neon"], "out", recipes=["fast", "cdc"])  # doctest: +SKIP
    """
    out, recipes = Path(out).expanduser(), list(dict.fromkeys(recipes))
    if not recipes or seeds < 1 or count < 2 or processes().num_processes > 1:
        raise ValueError("Run sweep in one process, with a recipe, a seed, and a --count over 1.")
    generator = load_generator(base)
    tasks = read_tasks(folders, None, GeneratorView(generator))
    choices = [_settings_for(recipe, recipes, options) for recipe in recipes]
    choices = [replace(each, steps=backbone_of(generator).steps_for(each)) for each in choices]
    Features(features)  # What scoring needs is found missing now, and not after hours of training.
    scoring_lpips(best_device())
    scoring = {"count": count, "features": features}
    study = Study(out, base, discriminator, scoring, score_every, overwrite)
    with training_into(out, overwrite=True):
        results = [each for task in tasks for each in study.results(task, choices, seeds)]
        write_tables(results, out)
        for task in tasks:
            draw_figure(results, task.name, task.shots, base, out)
    return results


@dataclass
class Study:
    out: Path
    base: str | Path
    discriminator: str | Path | None
    scoring: dict[str, Any]
    score_every: int | None
    overwrite: bool

    def results(self, task: Task, choices: list[TrainSettings], seeds: int) -> list[Result]:
        """Score the base, the oracle and every run of one task."""
        generator, folder = (
            opened(self.base, self.out, {}),
            self.out / "runs" / folder_name(task.name),
        )
        size = GeneratorView(generator).size
        inputs = self.scoring | {
            "base": digest(*generator.state_dict().values()),
            "images": digest(task.shots),
            "held-out": digest(read_images(find_images(task.reference), size)),
        }
        results = [self.kept(folder / "base.json", inputs, lambda: self.scores(generator, task))]
        results[0] |= {"recipe": "base"}
        if oracle := task.oracle:
            pictures = digest(read_images(find_images(oracle), size))
            options: dict[str, Any] = {
                "shots": task.folder,
                "features": inputs["features"],
                "size": size[0],
            }
            scores = self.kept(
                folder / "oracle.json",
                inputs | {"oracle": pictures},
                lambda: score(oracle, task.reference, **options),
            )
            results.append(scores | {"recipe": "oracle"})
        for first in choices:
            runs = [replace(first, seed=first.seed + index) for index in range(seeds)]
            results += [self.run(task, settings, inputs) for settings in runs]
        if oracle:
            start, goal = (each["frechet_distance"] for each in results[:2])
            for result in results:
                distance = result["frechet_distance"]
                if start > WIDE_GAP * goal:
                    result["gap_closed"] = (start - distance) / (start - goal)
                elif goal:
                    result["oracle_ratio"] = distance / goal
        return [{"task": task.name} | result for result in results]

    def run(self, task: Task, settings: TrainSettings, inputs: dict[str, Any]) -> Result:
        """Train and score one run, in a store of its own."""
        name = f"{settings.recipe}-{settings.seed}"
        store = AdapterStore(self.out / "runs" / folder_name(task.name) / name)

        def job() -> Result:
            whole = settings.recipe in FINE_TUNING
            folder = store.model_folder(task.name) if whole else store.folder(task.name)
            options = {entry.name: getattr(settings, entry.name) for entry in fields(settings)}
            if self.score_every:
                options |= self.scoring | {"reference": task.reference}
                options["score_every"] = self.score_every
            options |= {"discriminator": self.discriminator, "store": store, "overwrite": True}
            start, collapsed = time.perf_counter(), False
            try:
                train(task.name, task.folder, self.base, **options)
            except CollapseError as error:
                folder, collapsed = error.folder, True
            result: Result = {"recipe": settings.recipe, "seed": settings.seed}
            result |= {"collapsed": collapsed, "seconds": time.perf_counter() - start}
            if curve := read_scores(store.run_folder(task.name)) if self.score_every else None:
                result |= {"curve": curve, "seconds": curve[-1]["seconds"]}
            result["folder"] = folder.relative_to(self.out).as_posix()
            return result | self.scores(opened(self.base, self.out, result), task)

        source = {"discriminator": self.discriminator and str(self.discriminator)}
        return self.kept(store.path / "result.json", inputs | settings.identity() | source, job)

    def scores(self, generator: nn.Module, task: Task) -> Result:
        return evaluate(generator, task.reference, shots=task.folder, **self.scoring)

    def kept(self, record: Path, inputs: dict[str, Any], job: Callable[[], Result]) -> Result:
        """Return a job's result, from its record if that was made from the same inputs."""
        inputs = json.loads(json.dumps(inputs))
        if record.exists() and not self.overwrite:
            saved = json.loads(record.read_bytes())
            if changed := [name for name in inputs if saved["inputs"].get(name) != inputs[name]]:
                raise ValueError(
                    f"{record} was made with another {changed[0].replace('_', ' ')}. "
                    "Choose another --out, or pass --overwrite."
                )
            return dict(saved["result"])
        result = job()
        write_atomically(record, json.dumps({"inputs": inputs, "result": result}).encode())
        return result


def opened(base: str | Path, out: Path, result: Result) -> nn.Module:
    """Return the generator that a run of the sweep in `out` gave, or for no run, the base."""
    whole = result.get("recipe") in FINE_TUNING
    generator = load_generator(out / result["folder"] if whole else base)
    if "folder" in result and not whole:
        load_adapter(generator, out / result["folder"])
    return generator.to(best_device())


def draw_figure(
    results: Sequence[Result], task: str, shots: Tensor, base: str | Path, out: Path
) -> None:
    """Draw a task's uint8 shots, and the same seeds from the base and each recipe's first run."""
    rows = {"shots": to_float(shots[:SHOWN])}
    for result in results:
        if result["task"] == task and result["recipe"] not in (*rows, "oracle"):
            rows[result["recipe"]] = generate(opened(base, out, result), range(SHOWN))
    with replacing(out / "figures" / f"{folder_name(task)}.png") as scratch:
        grid(rows).save(scratch)


def write_tables(results: Sequence[Result], out: Path, columns: dict[str, str] = COLUMNS) -> None:
    """Write each recipe's scores on each task, and over all tasks, with their spread over seeds."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result["task"], result["recipe"]), []).append(result)
    rows: list[Row] = [
        {"Task": task, "Recipe": recipe}
        | {
            label: [float(run[key]) for run in runs]
            for key, label in columns.items()
            if key in runs[0]
        }
        for (task, recipe), runs in groups.items()
    ]
    tasks = len({task for task, _ in groups})
    for recipe in dict.fromkeys(recipe for _, recipe in groups) if tasks > 1 else ():
        own: list[Any] = [row for row in rows if row["Recipe"] == recipe]
        shared = [name for name in columns.values() if sum(name in row for row in own) == tasks]
        means = {n: [*map(mean, zip(*(row[n] for row in own), strict=True))] for n in shared}
        rows += [{"Task": "Mean", "Recipe": recipe, **means}] if means else []
    for suffix, form in {"md": as_markdown, "csv": as_csv, "tex": as_latex}.items():
        write_atomically(out / f"results.{suffix}", form(rows).encode())
    write_atomically(out / "results.json", json.dumps(results, indent=1).encode())


def _settings_for(recipe: str, recipes: list[str], options: Mapping[str, Any]) -> TrainSettings:
    """Leave out the options that are not for this recipe, but for another one in the sweep."""

    def takes(each: str, name: str) -> bool:
        left = name in LEFT_SETTINGS and each in BASELINES
        return GAN_SETTINGS.get(name, each) == each and not left

    own = {
        name: value
        for name, value in options.items()
        if takes(recipe, name) or not any(takes(each, name) for each in recipes)
    }
    return TrainSettings(recipe=recipe, **own)
