"""Help a one-shot classifier with translated pictures, as in the FUNIT paper's appendix H.

    python examples/few_shot_classification.py data/looks/seen data/looks/unseen

Each unseen class gives one real picture. Source pictures are translated to look like it, and a
linear classifier on frozen features learns from both. It is tested on the class's other pictures.
Needs `pip install ".[metrics]"`.
"""

import random
from pathlib import Path
from statistics import fmean

import click
import torch
from torch import Tensor

import funit
from funit.metrics.classifier import Classifier
from leftmod.images import find_images, read_images, to_levels
from leftmod.metrics.features import Features


def accuracy(real: list[Tensor], made: list[Tensor], tests: list[Tensor]) -> float:
    """A class's translations together weigh as much as its one real picture."""
    weights = torch.tensor([1.0] + [1 / len(made[0]) for _ in made[0]]).repeat(len(real))
    classifier = Classifier([torch.cat(pair) for pair in zip(real, made, strict=True)], weights)
    return fmean(
        float((classifier(features).argmax(1) == label).double().mean())
        for label, features in enumerate(tests)
    )


@click.command(help=__doc__)
@click.argument("seen", type=click.Path(exists=True, path_type=Path))
@click.argument("unseen", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="avatars", show_default=True)
@click.option("--made", "counts", multiple=True, default=(0, 10, 50, 100), show_default=True)
@click.option("--splits", default=5, show_default=True, help="Choices of the one real picture.")
def main(seen: Path, unseen: Path, model: str, counts: tuple[int, ...], splits: int) -> None:
    translator, features = funit.load(model), Features("resnet18")
    sources = find_images(seen, subfolders=True)
    classes = [find_images(folder) for folder in sorted(unseen.glob("[!.]*/"))]
    embedded = [features(read_images(paths, translator.resolution)) for paths in classes]
    scores: dict[int, list[float]] = {count: [] for count in counts}
    for rng in map(random.Random, range(splits)):
        real, made, tests = [], [], []
        for paths, own in zip(classes, embedded, strict=True):
            shot = rng.randrange(len(paths))
            drawn = funit.translate(translator, rng.choices(sources, k=max(counts)), paths[shot])
            made.append(torch.cat([features(to_levels(image[None])) for image in drawn]))
            real.append(own[shot : shot + 1])
            tests.append(own[torch.arange(len(own)) != shot])
        for count in counts:
            scores[count].append(accuracy(real, [each[:count] for each in made], tests))
    for count, each in scores.items():
        click.echo(
            f"{count:3} translations: {fmean(each):.1%} ({min(each):.1%} to {max(each):.1%})"
        )


if __name__ == "__main__":
    main()
