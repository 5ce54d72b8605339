"""Scores of a generator's samples, or of a folder of pictures, against real ones."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from leftmod.devices import fastest_dtype
from leftmod.files import replacing
from leftmod.grids import grid
from leftmod.images import find_images, read_chunks, read_images, side_of, to_float, to_levels
from leftmod.memory import reusing_memory
from leftmod.metrics.distances import coverage, frechet_distance, kid
from leftmod.metrics.diversity import Clusters
from leftmod.metrics.features import Features
from leftmod.metrics.lpips import SCORED_AT, scoring_lpips
from leftmod.models.view import GeneratorView
from leftmod.sampling import generate_batches
from leftmod.settings import DEFAULT_FEATURES, SCORED_SAMPLES

CHUNK, SHOWN, MAX_SIDE = 64, 10, 1024
CLUSTERED = 1000  # The first samples, as I-LPIPS and B-LPIPS are defined.
MAX_SHOTS, MAX_SHOT_PIXELS = 100, 16 * SCORED_AT**2
Folder = str | Path


def evaluate(
    generator: nn.Module,
    reference: Folder,
    *,
    shots: Folder | None = None,
    count: int = SCORED_SAMPLES,
    features: str = DEFAULT_FEATURES,
    seed: int = 0,
    picture: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score `count` samples of the active task against a folder of real pictures.

    With `shots`, the training pictures, it also measures variety and copying, and can draw samples
    beside their nearest shots into `picture`. `options` go to `generate`.
    """
    view, seeds = GeneratorView(generator), range(seed, seed + count)
    _check(count, reference, shots, picture)
    sampling = {
        "seed": seed,
        **options,
        "dtype": options.get("dtype") or fastest_dtype(view.weight.device),
    }
    with closing(generate_batches(generator, seeds, **options)) as drawn:
        batches = map(to_levels, chain([next(drawn)], drawn))  # A bad option shows at once.
        scores = _scores(batches, count, view.size, reference, shots, Features(features), picture)
    return scores | {"sampling": {k: str(v) for k, v in sampling.items() if v is not None}}


def score(
    folder: Folder,
    reference: Folder,
    *,
    shots: Folder | None = None,
    features: str = DEFAULT_FEATURES,
    size: int | None = None,
    picture: str | Path | None = None,
) -> dict[str, Any]:
    """The same for a folder. All are read at `size`, by default that of its first picture."""
    paths = find_images(folder)
    _check(len(paths), reference, shots, picture)
    sides = (side := min(side_of(paths[0]), MAX_SIDE) if size is None else size, side)
    batches = read_chunks(paths, sides, CHUNK)
    return _scores(batches, len(paths), sides, reference, shots, Features(features), picture)


def _check(count: int, reference: Folder, shots: Folder | None, picture: str | Path | None) -> None:
    if min(count, real := len(find_images(reference))) < 2:
        raise ValueError(
            f"A score needs two or more samples, and two or more pictures in {reference}. "
            f"There are {count} and {real}."
        )
    if picture is not None and (shots is None or Path(picture).suffix.lower() != ".png"):
        raise ValueError(
            "The picture is a .png of samples beside shots. Pass --shots, and such a name."
        )


@torch.no_grad()
@reusing_memory()
def _scores(
    batches: Iterable[Tensor],
    count: int,
    size: tuple[int, int],
    reference: Folder,
    shots: Folder | None,
    features: Features,
    picture: str | Path | None,
) -> dict[str, Any]:
    paths = find_images(reference)
    taught = None if shots is None else _shots(shots, size)
    clusters = None if taught is None else Clusters(scoring_lpips(features.device), taught)
    real = features.cached(_with_progress(read_chunks(paths, size, CHUNK), len(paths), "reference"))

    parts, shown = [], torch.empty(0, 3, *size)
    for images in _with_progress(batches, count, "samples"):
        parts.append(features(images))
        shown = torch.cat([shown, to_float(images[: SHOWN - len(shown)])])
        if clusters and (room := CLUSTERED - len(clusters.nearest)):
            clusters.add(to_float(images[:room]))
    made = torch.cat(parts)

    scores = {
        "frechet_distance": frechet_distance(made, real),
        "kid": kid(made, real),
        "precision": coverage(made, real),
        "recall": coverage(real, made),
    }
    method = {
        "distance_name": features.distance_name,
        "features": features.name,
        "network": features.description,
        "resizing": f"centre crop, and Lanczos to {size[1]}x{size[0]} px",
        "samples": len(made),
        "references": len(real),
    }
    if clusters is None or taught is None:
        return scores | method
    if picture is not None:
        rows = {"samples": shown, "their nearest shots": taught[clusters.nearest[:SHOWN]]}
        with replacing(Path(picture).expanduser()) as scratch:
            grid(rows).save(scratch)
    method |= {"shots": len(taught), "held_out": not _same(reference, shots)}
    return scores | clusters.scores() | method


def _same(first: Folder, second: Folder | None) -> bool:
    return second is not None and Path(first).expanduser().samefile(Path(second).expanduser())


def _shots(folder: Folder, size: tuple[int, int]) -> Tensor:
    """Each shot's embedding stays in memory, so of very many, an even selection is taken."""
    paths = find_images(folder)
    most = min(MAX_SHOTS, MAX_SHOT_PIXELS // min(math.prod(size), SCORED_AT**2))
    return to_float(read_images(paths[:: math.ceil(len(paths) / most)], size))


def _with_progress(batches: Iterable[Tensor], total: int, label: str) -> Iterator[Tensor]:
    with tqdm(desc=label, total=total, unit="image", disable=None, leave=False) as bar:
        for images in batches:
            yield images
            bar.update(len(images))
