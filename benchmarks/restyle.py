"""Held-out photos of cats, restyled, against each task's filter applied to the photo itself.

    python benchmarks/cats.py path/to/cats --recipe fast
    python benchmarks/restyle.py path/to/cats

"Recognised" is the share of results whose nearest filtered photo, by LPIPS, is their own. The floor
is the adapter's distance from the filter on the base's own samples, which need no search.
"""

import runpy
import time
from pathlib import Path

import click
import numpy as np
import torch
from cats import BASE
from PIL import Image
from runs import print_table
from torch import Tensor

import leftmod
from leftmod.images import to_float, to_picture
from leftmod.metrics.lpips import LPIPS

FIRST = 200  # The first held-out photos are the tasks' shots.


def stacked(pictures: list[Image.Image]) -> Tensor:
    return to_float(torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2))


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="runs/cats", show_default=True)
@click.option("--count", default=50, show_default=True)
def main(data: Path, out: Path, count: int) -> None:
    tasks, generator = runpy.run_path(str(data / "tasks.py")), leftmod.load_generator(BASE)
    photos, start = tasks["cats"]("held-out.zip")[FIRST : FIRST + count], time.process_time()
    found = [leftmod.project(generator, each) for each in stacked(photos)]
    print(f"The search takes {(time.process_time() - start) / count:.1f} s a photo.")

    samples, lpips = [*map(to_picture, leftmod.generate(generator, range(count)))], LPIPS()
    table: list[list[object]] = [["Task", "LPIPS", "Floor", "Recognised"]]
    rows = {"photos that the base never saw": stacked(photos)}
    for task, redraw in tasks["STYLES"].items():
        leftmod.AdapterStore(out / "runs" / task / "fast-0").load(generator, task)
        rows[task] = torch.stack([each.draw(generator) for each in found])
        gaps = torch.cdist(lpips(rows[task]), lpips(stacked([*map(redraw, photos)]))).square()
        own = lpips(leftmod.generate(generator, range(count))) - lpips(
            stacked([*map(redraw, samples)])
        )
        right = (gaps.argmin(1) == torch.arange(count)).float()
        table.append([task, *(float(x.mean()) for x in (gaps.diag(), own.square().sum(1), right))])
    print_table("Restyled photos", table)
    leftmod.grid({name: x[:10] for name, x in rows.items()}).save(out / "figures" / "restyle.png")


if __name__ == "__main__":
    main()
