"""The tables and ablations of LFS-GAN's supplement, by the paper's recipe and pytorch-fid's FID.

    python benchmarks/supplement.py data/ffhq-tasks --base ffhq256

DATA has a folder for each task, which holds `shots/` and `held-out/`. The paper's tasks are
sketches, female, sunglasses, male and babies. All parts take 28 runs a task, so they want a GPU.
Finished runs are kept in --out. Needs `pip install ".[metrics,fid]"`.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

import click
from runs import Run, Task, label_of, print_table

import leftmod
from leftmod.backbones import backbone_of
from leftmod.images import find_images, to_float
from leftmod.jobs.lifelong import REPORT_NAME
from leftmod.metrics.diversity import MAX_MEMBERS, mean_distances
from leftmod.metrics.lpips import scoring_lpips
from leftmod.modulators import ACTIVATIONS
from leftmod.settings import DEFAULT_STEPS, MODE_TERMS, TrainSettings
from leftmod.utils.devices import best_device
from leftmod.utils.files import write_atomically

Scores = Mapping[str, Any]
SHOT_COUNTS = (1, 5)
ABLATIONS: dict[str, tuple[str, list[dict[str, Any]]]] = {
    "lambda": ("Table 5", [{"mode_weight": weight} for weight in (0, 0.25, 0.5, 2, 4)]),
    "rank": ("Table 6", [{"rank": rank} for rank in (2, 4, 8, 16)]),
    "additive": ("Table 6", [{"additive": False, "rank": rank} for rank in (1, 2, 4, 8, 16)]),
    "activation": ("Table 7", [{"activation": name} for name in ACTIVATIONS if name != "relu"]),
    "terms": ("Table 8", [{"mode_weight": 0}, *({"mode_terms": term} for term in MODE_TERMS)]),
}


@dataclass
class Study:
    tasks: list[Task]
    out: Path
    settings: dict[str, Any]
    count: int
    features: str

    def scores(self, tasks: list[Task] | None = None, **changes: Any) -> list[Scores]:
        """Learn each task with LeFT. A change to a default value is no change, and no new run."""
        changes = {k: v for k, v in changes.items() if v != getattr(TrainSettings, k)}
        runs = (Run(self.out, task, **self.settings, **changes) for task in tasks or self.tasks)
        return [run.scores(self.count, self.features) for run in runs]

    def fine_tuned(self, tasks: list[Task]) -> dict[str, Scores]:
        """Learn the tasks in turn with every weight, and return their scores at the end."""
        scoring: dict[str, Any] = {"count": self.count, "features": self.features}
        names = "+".join(task.name for task in tasks)
        out = self.out / "fine-tuning" / names / label_of(self.settings | scoring)
        if not (out / REPORT_NAME).exists():
            folders, base = [task.shots.parent for task in tasks], tasks[0].base
            leftmod.lifelong(folders, out, base, methods=["finetune"], **self.settings, **scoring)
        report = json.loads((out / REPORT_NAME).read_bytes())
        return {name: report["methods"]["finetune"][name]["final"] for name in report["order"]}

    def show(self, title: str, rows: Mapping[str, list[Scores]], variety: bool = True) -> None:
        distance = next(iter(rows.values()))[0]["distance_name"]
        columns = {"frechet_distance": distance}
        if variety:
            columns |= {"b_lpips": "B-LPIPS", "i_lpips": "I-LPIPS"}
        for key, name in columns.items():
            values = {label: [scores[key] for scores in row] for label, row in rows.items()}
            lines = [[label, *row, mean(row)] for label, row in values.items()]
            print_table(f"{title}: {name}", [["", *(t.name for t in self.tasks), "Mean"], *lines])


def distances(study: Study) -> None:
    """The base's samples stand in for its training set."""
    base = leftmod.generate(leftmod.load_generator(study.tasks[0].base), range(MAX_MEMBERS))
    sets = {t.name: to_float(leftmod.load_images(t.shots, base.shape[2])) for t in study.tasks}
    gaps = mean_distances(scoring_lpips(best_device()), [base, *sets.values()]).tolist()
    rows = [[name, *row] for name, row in zip(["base", *sets], gaps, strict=True)]
    print_table("Table 1: mean LPIPS between domains", [["", "base", *sets], *rows])


def forgetting(study: Study) -> None:
    """LeFT's scores are the same alone and in turn, since each task has factors of its own."""
    in_turn = study.fine_tuned(study.tasks)
    rows = {
        "Fine-tuning, each task alone": [study.fine_tuned([t])[t.name] for t in study.tasks],
        "Fine-tuning, after all tasks": [in_turn[task.name] for task in study.tasks],
        "LeFT": study.scores(),
    }
    study.show(f"Tables 2 and 3, in the order {', '.join(in_turn)}", rows)


def shots(study: Study) -> None:
    """Variety is clustered around the shots that a run saw, so it does not compare across rows."""
    rows = {}
    for count in SHOT_COUNTS:
        fewer = []
        for task in study.tasks:
            name = f"{task.name}-{count}"
            (folder := study.out / "shots" / name).mkdir(parents=True, exist_ok=True)
            for path in find_images(task.shots)[:count]:
                shutil.copy(path, folder)
            fewer.append(replace(task, name=name, shots=folder))
        rows[f"{count} shot(s)"] = study.scores(fewer)
    study.show("Figure 14", rows | {"all shots": study.scores()}, variety=False)


def ablation(name: str) -> Callable[[Study], None]:
    title, variants = ABLATIONS[name]
    return lambda study: study.show(
        title, {label_of(each) or "default": study.scores(**each) for each in [{}, *variants]}
    )


PARTS: dict[str, Callable[[Study], None]] = {
    part.__name__: part for part in (distances, forgetting, shots)
}
PARTS |= {name: ablation(name) for name in ABLATIONS}
MODE_PARTS = ("lambda", "terms")


def claim(out: Path, subject: str) -> None:
    """Keep the runs of other data, or of another base, from being taken for these."""
    if not (note := out / "subject.txt").exists():
        write_atomically(note, subject.encode())
    if (held := note.read_text(encoding="utf-8")) != subject:
        raise click.UsageError(f"{out} holds the runs of {held}. Choose another --out.")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--base", default="ffhq256", show_default=True, help="Also a StyleSwin or an LDM.")
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), help="[default: all]")
@click.option("--recipe", type=click.Choice(DEFAULT_STEPS), default="paper", show_default=True)
@click.option("--steps", type=int, help="[default: the recipe's]")
@click.option("--count", default=5000, show_default=True, help="Samples for each score.")
@click.option("--features", default="pytorch-fid", show_default=True, help="As in the paper.")
@click.option("--out", type=click.Path(path_type=Path), help="[default: runs/supplement/BASE]")
def main(
    data: Path,
    base: str,
    parts: tuple[str, ...],
    count: int,
    features: str,
    out: Path | None,
    **settings: Any,
) -> None:
    folders = sorted(folder.parent for folder in data.glob("*/shots"))
    if not folders:
        raise click.UsageError(f"{data} holds no task. Each needs TASK/shots and TASK/held-out.")
    tasks = [Task(each.name, base, each / "shots", each / "held-out") for each in folders]
    settings = {name: value for name, value in settings.items() if value is not None} | {"seed": 0}
    out = out or Path("runs/supplement", Path(base).name)
    claim(out, f"{data.resolve()} on {Path(base).resolve() if Path(base).exists() else base}")
    study = Study(tasks, out, settings, count, features)
    gan = backbone_of(leftmod.load_generator(base)).adversarial
    seeks_modes = gan and settings["recipe"] == "paper"
    for part in parts or [name for name in PARTS if seeks_modes or name not in MODE_PARTS]:
        PARTS[part](study)


if __name__ == "__main__":
    main()
