"""Score a translator of avatars against the renderer's true translations.

    python benchmarks/funit_truth.py data/looks/seen data/looks/unseen

The folders are those of examples/render_looks.py, and each unseen class needs every pose.
A translation's pose is that of the nearest picture of its class. Shots never have the content's
pose. With --sharpen, each class gets an adapter from its shots first.
"""

import random
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import click
import torch
from runs import print_table
from torch import Tensor

import funit
from funit.settings import SHOTS
from leftmod.images import find_images, read_images, to_float


def scores(drawn: Tensor, poses: list[str], truths: dict[str, Tensor]) -> list[float]:
    """Return the mean error in levels of 255, and the shares with the right head and face."""
    error = (drawn - torch.stack([truths[pose] for pose in poses])).abs().mean() * 127.5
    gaps = torch.cdist(drawn.flatten(1), torch.stack([*truths.values()]).flatten(1))
    nearest = [[*truths][index].split("-") for index in gaps.argmin(1)]
    pairs = list(zip(nearest, (pose.split("-") for pose in poses), strict=True))
    return [float(error), fmean(a[:2] == b[:2] for a, b in pairs), fmean(a == b for a, b in pairs)]


@click.command(help=__doc__)
@click.argument("seen", type=click.Path(exists=True, path_type=Path))
@click.argument("unseen", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="avatars", show_default=True)
@click.option("--shots", "ks", type=int, multiple=True, default=SHOTS, show_default=True)
@click.option("--count", default=100, show_default=True, help="Content images for each class.")
@click.option("--sharpen", is_flag=True)
def main(
    seen: Path, unseen: Path, model: str, ks: tuple[int, ...], count: int, sharpen: bool
) -> None:
    sources, rng = find_images(seen, subfolders=True), random.Random(0)
    results: dict[str, list[list[float]]] = {}
    for folder in sorted(unseen.glob("[!.]*/")):
        translator, paths = funit.load(model), find_images(folder)
        images = to_float(read_images(paths, translator.resolution))
        truths = {path.stem: image for path, image in zip(paths, images, strict=True)}
        shots = rng.sample(paths, max(ks))
        taken = {path.stem for path in shots}
        content = rng.sample([path for path in sources if path.stem not in taken], count)
        rows = {
            "The content, unchanged": to_float(read_images(content, translator.resolution)),
            "A shot, repeated": torch.stack([truths[shots[0].stem]] * count),
            **{
                f"K = {k}": torch.stack([*funit.translate(translator, content, shots[:k])])
                for k in ks
            },
        }
        if sharpen:
            with TemporaryDirectory() as store:
                funit.sharpen("t", shots, translator, content=rng.sample(sources, 100), store=store)
            drawn = torch.stack([*funit.translate(translator, content, shots)])
            rows[f"K = {max(ks)}, sharpened"] = drawn
        for name, drawn in rows.items():
            results.setdefault(name, []).append(scores(drawn, [p.stem for p in content], truths))
    means = ([name, *map(fmean, zip(*each, strict=True))] for name, each in results.items())
    header = ["", "Error, of 255", "Facing and tilt kept", "Expression too"]
    print_table("Against the true translations", [header, *means])


if __name__ == "__main__":
    main()
