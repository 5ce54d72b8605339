"""The default recipe beside the published one and the baselines, on photos of cats.

    python benchmarks/cats.py path/to/cats

That folder holds AFHQ's cats and tasks.py, which makes tasks with a known right answer: a filter or
a rule, applied to the base's own samples. Finished runs are kept in --out, so remove that folder
after a change of the code. Needs `pip install ".[metrics]"`.
"""

import runpy
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image
from torch import nn

import leftmod
from leftmod.grids import grid
from leftmod.images import find_images, to_float, to_picture
from leftmod.jobs.sweep import COLUMNS, Result, draw_figure, opened, write_tables
from leftmod.settings import DEFAULT_STEPS

BASE = Path(__file__).parent / "bases" / "cats"
COUNT, TOP = 300, 0.2
SCORING: dict[str, Any] = {"count": COUNT, "features": "dinov2-112"}
CURVE_EVERY, RACE_STEPS = 300, (20, 30, 40, 60, 80, 160, 320)


def pictures(generator: nn.Module, count: int) -> list[Image.Image]:
    return [*map(to_picture, leftmod.generate(generator, range(count), noise="random"))]


def print_race(paper: Result, folder: Path, out: Path) -> None:
    """Find the shortest run of the default recipe that is as good as paper ever gets."""
    best = min(paper["curve"], key=lambda point: point["frechet_distance"])
    for steps in RACE_STEPS:
        where = out / "race" / str(steps)
        run = leftmod.sweep([folder], where, BASE, seeds=1, steps=steps, **SCORING)[-1]
        if run["frechet_distance"] <= best["frechet_distance"]:
            break
    print(
        f"{folder.name}: paper's best distance is {best['frechet_distance']:.0f}, at step "
        f"{best['step']} and {best['seconds']:.0f} s. A run of {steps} steps of fast gives "
        f"{run['frechet_distance']:.0f} in {run['seconds']:.1f} s."
    )


def draw_overview(results: list[Result], folders: list[Path], out: Path) -> None:
    """Draw the base's samples, and each task's shots above what the default recipe learned."""
    base = leftmod.generate(leftmod.load_generator(BASE), range(40))
    grid({"cats, seeds 0 to 39": base}).save(out / "figures" / "base.png")
    rows = {"the base, seeds 0 to 9": base[:10]}
    for folder in folders:
        rows[f"{folder.name}: the ten pictures"] = to_float(
            leftmod.load_images(folder / "shots", 64)
        )
        for each in results:
            if (each["task"], each["recipe"], each.get("seed")) == (folder.name, "fast", 0):
                samples = leftmod.generate(opened(BASE, out, each), range(10))
                rows[f"{folder.name}: the same seeds after leftmod-train"] = samples
    grid(rows).save(out / "figures" / "tasks.png")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--task", "names", multiple=True, help="[default: all]")
@click.option("--recipe", "recipes", multiple=True, default=list(DEFAULT_STEPS))
@click.option("--seeds", default=3, show_default=True, help="Runs of the default recipe.")
@click.option("--other-seeds", default=1, show_default=True, help="Runs of each other recipe.")
@click.option("--out", type=click.Path(path_type=Path), default="runs/cats", show_default=True)
def main(
    data: Path, names: list[str], recipes: list[str], seeds: int, other_seeds: int, out: Path
) -> None:
    tasks = runpy.run_path(str(data / "tasks.py"))
    pool = pictures(leftmod.load_generator(BASE), round(COUNT / tasks["SUBSET_SHARE"]))
    if not (out / "tasks").exists():
        tasks["write"](scratch := out / "tasks.partial", pool)
        for folder in scratch.glob("*/oracle"):  # Distances compare only at equal counts.
            for path in find_images(folder)[COUNT:]:
                path.unlink()
        scratch.rename(out / "tasks")
    folders = [out / "tasks" / name for name in names or [*tasks["STYLES"], *tasks["SUBSETS"]]]

    runs: dict[tuple[Any, ...], Result] = {}
    for recipe in recipes:
        options: dict[str, Any] = SCORING | {
            "score_every": CURVE_EVERY if recipe == "paper" else None
        }
        options["seeds"] = seeds if recipe == "fast" else other_seeds
        for each in leftmod.sweep(folders, out, BASE, recipes=[recipe], **options):
            runs[each["task"], each["recipe"], each.get("seed")] = each
    results = sorted(runs.values(), key=lambda each: each["task"])
    for each in results:
        if (rule := tasks["SUBSETS"].get(each["task"])) and each["recipe"] != "oracle":
            least = np.quantile([*map(rule, pool)], 1 - TOP)
            samples = pictures(opened(BASE, out, each), COUNT)
            each["in_subset"] = float(np.mean([rule(sample) >= least for sample in samples]))
    write_tables(results, out, COLUMNS | {"in_subset": "In subset"})
    for folder in folders:
        draw_figure(results, folder.name, leftmod.load_images(folder / "shots", 64), BASE, out)
    draw_overview(results, folders, out)
    print((out / "results.md").read_text(encoding="utf-8"))
    for each in results:
        if each["recipe"] == "paper":
            print_race(each, out / "tasks" / each["task"], out)


if __name__ == "__main__":
    main()
