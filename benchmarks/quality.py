"""The default recipe beside the published one, scored on held-out pictures.

    python benchmarks/quality.py --cifar data/

It takes the five built-in tasks, and with --cifar three CIFAR-100 tasks on a base that it pretrains
on CIFAR-10. Finished runs are kept in --out, so remove that folder after a change of the code.
Needs `pip install ".[metrics,avatars]"`.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from statistics import mean
from typing import Any

import click
import torch
from runs import Run, Task, print_table

import leftmod
from leftmod.builtin import DEFAULT_BASE, TASKS
from leftmod.devices import best_device
from leftmod.files import replacing
from leftmod.grids import grid
from leftmod.images import to_float
from leftmod.metrics.distances import frechet_distance
from leftmod.metrics.features import Features
from leftmod.metrics.lpips import scoring_lpips
from leftmod.scoring import CHUNK
from leftmod.settings import DEFAULT_FEATURES

CIFAR_TASKS = ("sunflower", "apple", "castle")
CIFAR_BASE: dict[str, Any] = {"size": 32, "width": 32, "w_dim": 128, "mapping_depth": 2}
CIFAR_STEPS, PAPER_STEPS, HELD_OUT, SHOWN = 9000, 1000, 500, 10
RENDERER = Path(__file__).parents[1] / "examples" / "render_avatars.py"


def built_in_task(name: str, out: Path) -> Task:
    if not (held_out := out / "held-out").exists():
        scratch = held_out.with_suffix(".partial")
        arguments = ["held-out", str(scratch), "--count", str(HELD_OUT)]
        subprocess.run([sys.executable, RENDERER, *arguments], check=True)
        scratch.rename(held_out)
    return Task(name, DEFAULT_BASE, TASKS[name], held_out / name)


def cifar_task(name: str, archives: Path, out: Path) -> Task:
    if not (base := out / "cifar10").joinpath("config.json").exists():
        for archive in ("cifar10-test", "cifar100"):
            shutil.unpack_archive(archives / f"{archive}.zip", out / archive)
        leftmod.pretrain(out / "cifar10-test", base, steps=CIFAR_STEPS, **CIFAR_BASE)
    folder = out / "cifar100" / "tasks" / name
    return Task(name, str(base), folder / "shots", folder / "held-out")


def repeated_shots(task: Task, count: int, network: str) -> float:
    """Return the Frechet distance of a generator that only repeats the shots."""
    size, features = leftmod.load_generator(task.base).resolution, Features(network)
    shots, real = (
        features.cached(leftmod.load_images(folder, size).split(CHUNK))
        for folder in (task.shots, task.held_out)
    )
    return frechet_distance(shots[torch.arange(count) % len(shots)], real)


def draw(paper: Run, fast: Run, path: Path) -> None:
    task = fast.task
    rows = {
        f"{task.name}: {run.settings['recipe']}": leftmod.generate(run.generator(), range(SHOWN))
        for run in (paper, fast)
    }
    shots = to_float(leftmod.load_images(task.shots, next(iter(rows.values())).shape[2]))
    with replacing(path) as scratch:
        grid({f"{task.name}: the shots": shots} | rows).save(scratch)


def measure(task: Task, out: Path, seeds: int, count: int, features: str) -> dict[str, float]:
    paper = Run(out, task, recipe="paper", steps=PAPER_STEPS, seed=0)
    fast = [Run(out, task, recipe="fast", seed=seed) for seed in range(seeds)]
    published, *ours = (run.scores(count, features) for run in (paper, *fast))
    draw(paper, fast[0], out / "pictures" / f"{task.name}.png")

    def both(key: str, label: str) -> dict[str, float]:
        return {f"{label}: paper": published[key], f"{label}: fast": mean(s[key] for s in ours)}

    distances = [scores["frechet_distance"] for scores in ours]
    return {
        "Distance: shots": repeated_shots(task, count, features),
        **both("frechet_distance", "Distance"),
        "Range over seeds": max(distances) - min(distances),
        **both("b_lpips", "B-LPIPS"),
        **both("copy_rate", "Copy rate"),
        **both("seconds", "Seconds"),
    }


@click.command(help=__doc__)
@click.option(
    "--cifar",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of cifar10-test.zip and cifar100.zip.",
)
@click.option("--task", "names", multiple=True, type=click.Choice([*TASKS, *CIFAR_TASKS]))
@click.option("--out", type=click.Path(path_type=Path), default="runs/quality", show_default=True)
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="For fast.")
@click.option("--count", default=200, show_default=True, help="Samples for each score.")
@click.option("--features", default=DEFAULT_FEATURES, show_default=True)
def main(cifar: Path | None, names: tuple[str, ...], out: Path, **options: Any) -> None:
    scoring_lpips(best_device())  # Its download is no part of a run's time.
    tasks = []
    for name in names or [*TASKS, *(CIFAR_TASKS if cifar else ())]:
        if name in TASKS:
            tasks.append(built_in_task(name, out))
        elif cifar:
            tasks.append(cifar_task(name, cifar, out))
        else:
            raise click.UsageError(f"The task {name} needs --cifar.")
    rows = {task.name: measure(task, out, **options) for task in tasks}
    means = {column: mean(row[column] for row in rows.values()) for column in rows[tasks[0].name]}
    lines = [[name, *row.values()] for name, row in (rows | {"Mean": means}).items()]
    name = Features(options["features"]).distance_name
    title = f"{name} of {options['count']} samples. The paper's recipe ran {PAPER_STEPS} steps."
    print_table(title, [["Task", *means], *lines])
    print()
    for label in ("Distance", "B-LPIPS", "Seconds"):
        print(f"{label}, fast over paper: {means[f'{label}: fast'] / means[f'{label}: paper']:.3f}")
    print(f"Pictures: {out / 'pictures'}")


if __name__ == "__main__":
    main()
