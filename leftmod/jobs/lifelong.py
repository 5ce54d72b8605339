"""Learning tasks one after another, and measuring what is forgotten."""

import copy
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from leftmod.adapters import bare, unwrap
from leftmod.backbones import backbone_of
from leftmod.builtin import DEFAULT_BASE
from leftmod.images import to_float
from leftmod.inference.sampling import generate
from leftmod.inference.view import GeneratorView
from leftmod.jobs.lifelong_methods import METHODS, Method
from leftmod.jobs.load import load_generator
from leftmod.jobs.plots import plot_forgetting, require_plotting
from leftmod.jobs.recovery import recover_adapter
from leftmod.jobs.score import evaluate
from leftmod.jobs.task_folders import Task, read_tasks
from leftmod.jobs.train import recipe_for, store_trained
from leftmod.metrics.diversity import hardest_order
from leftmod.metrics.features import Features
from leftmod.metrics.lpips import scoring_lpips
from leftmod.settings import (
    BASELINES,
    DEFAULT_FEATURES,
    SCORED_SAMPLES,
    TrainOptions,
    TrainSettings,
)
from leftmod.store import AdapterStore
from leftmod.training import fit
from leftmod.training.model_folders import training_into
from leftmod.training.processes import leaving_no_state, processes
from leftmod.utils.devices import best_device
from leftmod.utils.digest import digest
from leftmod.utils.files import write_atomically
from leftmod.utils.seeding import seeded

REPORT_NAME, PLOT_NAME = "report.json", "forgetting.png"
BASE_SAMPLES = 16
HISTORY = "base and earlier images"


@leaving_no_state()
def lifelong(
    folders: Iterable[str | Path],
    out: str | Path,
    base: str | Path | nn.Module = DEFAULT_BASE,
    *,
    methods: Iterable[str] = ("left",),
    discriminator: str | Path | nn.Module | None = None,
    references: str | Path | None = None,
    reorder: bool = True,
    count: int = SCORED_SAMPLES,
    features: str = DEFAULT_FEATURES,
    overwrite: bool = False,
    **options: Unpack[TrainOptions],
) -> dict[str, Any]:
    """Learn tasks one after another, and measure how much of each is forgotten.

    Each task is scored when it has been learned, and again at the end. The same call resumes.

    Args:
        folders: The tasks. Each is a built-in name, a folder of shots, or a folder with `shots/`
            and `held-out/`.
        out: The folder for the report, its plot and the runs.
        base: A source that `load_generator` opens, or any module that maps latents to images.
        methods: Any of "left", "finetune" and "lora".
        discriminator: A discriminator, or where to load it from. By default it is the one that came
            with the base. It is copied, and never changed.
        references: A folder that has a folder of held-out pictures under each task's name.
        reorder: Whether to put the tasks in the hardest order, as the paper does.
        count: The number of samples for each score.
        features: The network whose features are compared: "dinov2", "dinov2-112", "inception",
            "pytorch-fid" or "resnet18".
        overwrite: Whether to replace a report, or runs with other settings.
        **options: The fields of `TrainSettings`.

    Returns:
        The report, as it is written to `out`.

    Raises:
        FileExistsError: `out` holds a report, and `overwrite` is False.
        ValueError: A task, a method or a setting cannot be used.

    Examples:
        >>> report = leftmod.lifelong(["sketches", "neon"], "report")  # doctest: +SKIP
    """
    settings, out, methods = TrainSettings(**options), Path(out).expanduser(), list(methods)
    if (out / REPORT_NAME).exists() and not overwrite:
        raise FileExistsError(f"{out} holds a report. Choose another --out, or pass --overwrite.")
    if unknown := [name for name in methods if name not in METHODS]:
        raise ValueError(f"Unknown method {unknown[0]!r}. Choose {', '.join(METHODS)}.")
    if settings.recipe in BASELINES:
        raise ValueError("Choose lifelong's baselines with --method. Pass --recipe fast or paper.")
    if count < 2 or processes().num_processes > 1:
        raise ValueError("Run lifelong in one process, with a --count of 2 or more.")
    generator = load_generator(base) if isinstance(base, str | Path) else base
    generator = unwrap(copy.deepcopy(bare(generator))).float().to(best_device())
    tasks = read_tasks(folders, references, GeneratorView(generator))
    steps = backbone_of(generator).steps_for(settings)
    settings = replace(settings, steps=steps)
    learners = {name: METHODS[name](copy.deepcopy(generator), settings) for name in methods}
    # What scoring and plotting need is found missing now, and not after hours of training.
    require_plotting()
    Features(features)
    embed = scoring_lpips(best_device())
    if reorder:
        sets = [generate(generator, range(BASE_SAMPLES)), *(to_float(t.shots) for t in tasks)]
        order = hardest_order(embed, sets)
        tasks = [tasks[index - 1] for index in order[1:]]

    scoring = {"count": count, "features": features}
    with training_into(out, overwrite=True):
        report = {
            "order": [task.name for task in tasks],
            "training": settings.identity(),
            "baseline_rates": {name: each.rate for name, each in learners.items() if each.rate},
            "methods": {
                name: _sequence(
                    learner, tasks, discriminator, steps, out / name, overwrite, scoring
                )
                for name, learner in learners.items()
            },
        }
        plot_forgetting(report["methods"], out / PLOT_NAME)
        write_atomically(out / REPORT_NAME, (json.dumps(report, indent=1) + "\n").encode())
    return report


def _sequence(
    method: Method,
    tasks: list[Task],
    discriminator: Any,
    steps: int,
    out: Path,
    overwrite: bool,
    scoring: Any,
) -> dict[str, Any]:
    """Each run keeps its last checkpoint, so the same call resumes the whole sequence."""
    model, settings, learned, rows = method.model, method.settings, {}, {}
    store = AdapterStore(out)  # LeFT's adapters are kept in it, and every method's runs.
    history = digest(*model.state_dict().values())

    def scores(task: Task, when: str) -> dict[str, Any]:
        method.activate(task.name)
        picture = store.run_folder(task.name) / f"{when}.png"
        return evaluate(model, task.reference, shots=task.folder, picture=picture, **scoring)

    for task in tasks:
        history = digest(task.shots, label=history)
        with seeded(settings.seed, device=best_device()):
            method.begin(task.name)
            recipe, identity = recipe_for(model, discriminator, task.shots, settings)
        method.adjust(recipe)
        identity[HISTORY] = history
        if type(method) is Method:
            recover_adapter(store.run_folder(task.name), model, {HISTORY: history})
        fit(recipe, recipe.data, steps, settings, store.run_folder(task.name), identity, overwrite)
        if type(method) is Method:
            count = len(task.shots)
            store_trained(store, model, task.name, settings, task.folder, count, overwrite=True)
        learned[task.name] = scores(task, "learned")
    for task in tasks:
        first, last = learned[task.name], scores(task, "final")
        forgetting = last["frechet_distance"] - first["frechet_distance"]
        rows[task.name] = {"learned": first, "final": last, "forgetting": forgetting}
    return rows
