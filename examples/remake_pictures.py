"""Remake the docs' pictures of `portraits`, by training the built-in tasks with default settings.

    python examples/remake_pictures.py

Needs `pip install ".[avatars]"`. The adapters are kept in `--store`, so a second run only redraws.
"""

import random
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image
from render_avatars import portrait, render
from torch import Tensor

import leftmod
from leftmod.adapters import Resolutions
from leftmod.builtin import DEFAULT_BASE, TASKS
from leftmod.grids import grid
from leftmod.images import to_float

PICTURES = Path(__file__).parents[1] / "docs" / "pictures"
SEEDS = range(10)
BLENDS: list[tuple[str, dict[str, float], Resolutions]] = [
    ("sunglasses", {"sunglasses": 1}, None),
    ("martians:0.5", {"martians": 0.5}, None),
    ("sunglasses + martians", {"sunglasses": 1, "martians": 1}, None),
    (
        "sunglasses@4-32 + martians@64-64",
        {"sunglasses": 1, "martians": 1},
        {"sunglasses": (4, 32), "martians": (64, 64)},
    ),
]


def save(name: str, blocks: dict[str, Tensor], columns: int = 10) -> None:
    sheet = grid(blocks, columns)
    sheet = sheet.resize((sheet.width * 3 // 2, sheet.height * 3 // 2), Image.Resampling.LANCZOS)
    PICTURES.mkdir(exist_ok=True)
    sheet.save(PICTURES / f"{name}.png", optimize=True)


def real_avatars(count: int, size: int) -> Tensor:
    seeds = (f"docs/{number}" for number in range(count))
    pictures = [render("open-peeps", seed, portrait(random.Random(seed)), size) for seed in seeds]
    return to_float(torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2))


@click.command(help=__doc__)
@click.option("--store", "folder", default="runs/docs", show_default=True)
def main(folder: str) -> None:
    store, generator = leftmod.AdapterStore(folder), leftmod.load_generator(DEFAULT_BASE)
    size, base = generator.resolution, leftmod.generate(generator, range(40))
    save("base", {"real avatars": real_avatars(20, size), "portraits, seeds 0 to 39": base})

    shots, results = {}, {}
    for task, data in TASKS.items():
        if task in store:
            store.load(generator, task)
        else:
            leftmod.train(task, base=generator, store=store)
        shots[task] = to_float(leftmod.load_images(data, size))
        results[task] = leftmod.generate(generator, SEEDS)

    before = {"the base, seeds 0 to 9": base[: len(SEEDS)]}
    for task in TASKS:
        before |= {f"{task}: the shots": shots[task], f"{task}: the result": results[task]}
    save("tasks", before)

    rows = []
    for avatar in real_avatars(4, size):
        projection = leftmod.project(generator, avatar)
        rows.append(avatar)
        for each in (None, *TASKS):
            leftmod.set_adapter(generator, each)
            rows.append(projection.draw(generator))
    save("restyle", {f"avatar, base, {', '.join(TASKS)}": torch.stack(rows)}, len(TASKS) + 2)

    blends = {}
    for caption, weights, resolutions in BLENDS:
        leftmod.set_adapter(generator, weights, resolutions=resolutions)
        blends[caption] = leftmod.generate(generator, SEEDS)
    save("blends", blends)


if __name__ == "__main__":
    main()
