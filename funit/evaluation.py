"""The paper's protocol: translate source pictures into each unseen class, from K shots."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from funit.catalog import Catalog, catalogued
from funit.metrics.classifier import Classifier, Tally
from funit.metrics.dipd import dipd, structure
from funit.metrics.plots import plot_codes
from funit.networks import Translator
from funit.settings import CONTENT_IMAGES, FEATURES, OTHER_FEATURES, SHOTS
from funit.translating import batch_size, class_codes, read_batches, running
from leftmod.images import to_float, to_levels
from leftmod.jobs.plots import require_plotting
from leftmod.metrics.distances import frechet_distance
from leftmod.metrics.features import Features, in_float32
from leftmod.metrics.lpips import LPIPS
from leftmod.utils.extras import optional

# The most pictures that are taken of a class.
SOURCE_PICTURES, TEST_PICTURES, PLOTTED_PICTURES = 100, 1000, 100
# A fifth of a test class, or K pictures if that is more, is kept from the classifiers. Those are
# the shots, and the real pictures that the classifiers are checked on.
HELD_OUT, LEAST_TAUGHT = 5, 4


@in_float32()
def evaluate(
    translator: Translator,
    data: str | Path,
    test: str | Path,
    *,
    listing: str | Path | None = None,
    test_listing: str | Path | None = None,
    shots: Sequence[int] = SHOTS,
    count: int = CONTENT_IMAGES,
    features: str | None = None,
    seed: int = 0,
    plot: str | Path | None = None,
) -> dict[str, Any]:
    """Score a translator on unseen classes, by the paper's measures.

    Args:
        translator: A translator, from `funit.load`.
        data: The folder of source classes, from which the content comes.
        test: The folder of unseen classes to translate into.
        listing: A file that names the pictures of `data` to use.
        test_listing: The same for `test`.
        shots: The values of K to score.
        count: The number of content pictures for each class.
        features: The network that the classifiers and distances use, as in `leftmod.evaluate`.
            By default it is "resnet18", or "dinov2-112" for a translator that uses that one itself.
        seed: The seed that chooses the pictures.
        plot: A file in which to draw the class codes.

    Returns:
        A report. `scores` has a row for each K, and `real` has the classifiers' own scores on real
        pictures that they did not see.

    Raises:
        ValueError: The classes overlap, or have too few pictures.
        ImportError: The `metrics` extra is not installed.

    Examples:
        >>> report = funit.evaluate(funit.load(), "seen/", "unseen/")  # doctest: +SKIP
    """
    if count < 2 or not shots or min(shots) < 1:
        raise ValueError("Pass a --count of 2 or more, and --shots of 1 or more.")
    optional("sklearn.linear_model")
    if plot:
        require_plotting()
    rng, shots = np.random.default_rng(seed), sorted(set(shots))
    with catalogued(data, listing) as sources, catalogued(test, test_listing) as targets:
        _require_fit(sources, targets, max(shots))
        content = _chosen(sources, range(len(sources)), count, rng)
        seen = [_chosen(sources, each, SOURCE_PICTURES, rng) for each in sources.classes.values()]
        unseen = [_chosen(targets, each, TEST_PICTURES, rng) for each in targets.classes.values()]
    held = [max(len(paths) // HELD_OUT, *shots) for paths in unseen]
    features = features or (OTHER_FEATURES if translator.config.pose_dim else FEATURES)
    scorer = _Scorer(Features(features), translator, seen, unseen, held)
    codes = [class_codes(translator, paths, torch.float32) for paths in unseen]

    rows = {k: _Row() for k in shots}
    for label, own in enumerate(tqdm(codes, desc="translating", unit="class", disable=None)):
        found: dict[int, list[Tensor]] = {k: [] for k in shots}
        for numbers, images in scorer.batches(content):
            # Each picture has its own shots, and a smaller K takes the first of a larger one's.
            picks = [rng.choice(held[label], max(shots), False) for _ in numbers]
            chosen = own[torch.from_numpy(np.stack(picks))]
            # DIPD costs the most, so it takes each picture in one class alone.
            turn = (numbers * len(codes) // len(content) == label).nonzero()[:, 0]
            before = structure(scorer.vgg, images[turn]) if len(turn) else None
            for k, drawn in _translations(translator, images, chosen, shots):
                found[k].append(scorer.features(to_levels(drawn)))
                if before is not None:
                    rows[k].dipds += dipd(before, structure(scorer.vgg, drawn[turn])).tolist()
        for k, parts in found.items():
            scorer.add(rows[k], embedded := torch.cat(parts), label)
            rows[k].distances.append(frechet_distance(embedded, scorer.real[label]))

    if plot:
        shown = {n: own[:PLOTTED_PICTURES] for n, own in zip(targets.classes, codes, strict=True)}
        plot_codes(shown, Path(plot).expanduser(), seed)
    return {
        "scores": [{"k": k, **row.scores()} for k, row in rows.items()],
        "real": scorer.on_held_out(),
        "content_images": len(content),
        "source_classes": len(seen),
        "test_classes": len(unseen),
        "distance_name": f"m{scorer.features.distance_name}",
        "network": scorer.features.description,
    }


def _translations(
    translator: Translator, images: Tensor, codes: Tensor, shots: Sequence[int]
) -> list[tuple[int, Tensor]]:
    """`codes` are [image, shot, code_dim]. The content is encoded once for all K."""
    with running(translator, torch.float32):
        layout = translator.encode(images)
        return [(k, translator.draw(layout, codes[:, :k].mean(1), images.shape[2:])) for k in shots]


class _Row:
    def __init__(self) -> None:
        self.tallies = {"all": Tally(), "test": Tally()}
        self.dipds: list[float] = []
        self.distances: list[float] = []

    def accuracies(self) -> dict[str, float]:
        tallies = self.tallies.items()
        return {f"{name}_{of}": v for of, tally in tallies for name, v in tally.scores().items()}

    def scores(self) -> dict[str, float]:
        return self.accuracies() | {"dipd": fmean(self.dipds), "mfid": fmean(self.distances)}


class _Scorer:
    """The feature networks, and the two classifiers. The unseen classes come first in both."""

    def __init__(
        self,
        features: Features,
        translator: Translator,
        seen: list[list[Path]],
        unseen: list[list[Path]],
        held: list[int],
    ) -> None:
        self.features, self.translator = features, translator
        self.vgg = LPIPS().to(translator.device)
        # In one stream, since a batch of one small class would be slow.
        paths, sizes = [*chain(*unseen, *seen)], [*map(len, (*unseen, *seen))]
        count = math.ceil(len(paths) / batch_size(translator, translator.resolution**2))
        batches = tqdm(read_batches(translator, paths), "real pictures", count, disable=None)
        real = features.cached(batches).split(sizes)
        self.real = real[: len(unseen)]
        self.held_out = [each[:count] for each, count in zip(self.real, held, strict=True)]
        taught = [each[count:] for each, count in zip(self.real, held, strict=True)]
        self.classifiers = {
            "all": Classifier([*taught, *real[len(unseen) :]]),
            "test": Classifier(taught),
        }

    def batches(self, paths: list[Path]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the pictures' numbers, and the pictures on the translator's device."""
        start = 0
        for images in read_batches(self.translator, paths):
            yield start + torch.arange(len(images)), to_float(images.to(self.translator.device))
            start += len(images)

    def add(self, row: _Row, features: Tensor, label: int) -> None:
        for name, classifier in self.classifiers.items():
            row.tallies[name].add(classifier(features), label)

    def on_held_out(self) -> dict[str, float]:
        row = _Row()
        for label, each in enumerate(self.held_out):
            self.add(row, each, label)
        return row.accuracies()


def _chosen(catalog: Catalog, numbers: range, most: int, rng: np.random.Generator) -> list[Path]:
    places = rng.choice(len(numbers), min(most, len(numbers)), replace=False)
    return [catalog[numbers[place]].path for place in places]


def _require_fit(sources: Catalog, targets: Catalog, shots: int) -> None:
    if shots > TEST_PICTURES // 2:
        raise ValueError(f"--shots can be {TEST_PICTURES // 2} at most, not {shots}.")
    if shared := sources.classes.keys() & targets.classes.keys():
        raise ValueError(
            f"The class {targets.root / min(shared)} is a source class too. "
            "Pass --test only classes that were not trained on."
        )
    for name, members in targets.classes.items():
        if len(members) < (least := shots + LEAST_TAUGHT):
            raise ValueError(
                f"The class {targets.root / name} has {len(members)} picture(s), and needs "
                f"{least}. Add some, or pass fewer --shots."
            )
