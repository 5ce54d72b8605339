"""Measure one-shot translation against the number of source classes (the paper's figure 4).

    python benchmarks/funit_classes.py data/looks/seen data/looks/unseen out --paired \
        --classes 30 --classes 100 --classes 1000 --size 32 --steps 1200 --batch-size 16

Every model takes the same number of steps, and is scored on the same content pictures.
A finished model is kept, and not trained again.
"""

import random
from pathlib import Path
from typing import Any

import click
from runs import print_table

import funit
from funit.catalog import catalogued
from funit.settings import CONTENT_IMAGES, FunitSettings
from leftmod.cli.common import options_from
from leftmod.utils.devices import best_device

SCORES = ("top1_test", "top5_test", "dipd", "is_test", "mfid")


def list_of(seen: Path, classes: int, path: Path) -> Path:
    """Write the list file of the first classes, in an order that is shuffled but fixed."""
    with catalogued(seen) as catalog:
        order = random.Random(0).sample(list(catalog.classes.values()), len(catalog.classes))
        pictures = (catalog[number].path for members in order[:classes] for number in members)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{each.relative_to(seen)}\n" for each in pictures), "utf-8")
    return path


@click.command(help=__doc__)
@click.argument("seen", type=click.Path(exists=True, path_type=Path))
@click.argument("unseen", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--classes", "sizes", type=int, multiple=True, required=True)
@click.option("--count", default=CONTENT_IMAGES, show_default=True, help="Content images.")
def main(
    seen: Path, unseen: Path, out: Path, sizes: tuple[int, ...], count: int, **settings: Any
) -> None:
    rows: list[list[object]] = [["Source classes", *SCORES]]
    content = list_of(seen, min(sizes), out / "content.txt")
    for size in sizes:
        if not (out / str(size) / "config.json").exists():
            listing = list_of(seen, size, out / f"{size}.txt")
            funit.train(seen, out / str(size), listing=listing, **settings)
        translator = funit.load(out / str(size)).to(best_device())
        result = funit.evaluate(translator, seen, unseen, listing=content, shots=[1], count=count)
        rows.append([size, *(result["scores"][0][name] for name in SCORES)])
    print_table(f"K = 1. The distance is {result['distance_name']}.", rows)


main.params += options_from(FunitSettings)

if __name__ == "__main__":
    main()
