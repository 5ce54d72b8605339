"""Scores of a generator's samples, or of a folder of pictures, against real ones."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from leftmod.files import replacing
from leftmod.grids import grid
from leftmod.images import find_images, read_images, side_of, to_float, to_levels
from leftmod.metrics.distances import coverage, frechet_distance, kid
from leftmod.metrics.diversity import Clusters
from leftmod.metrics.features import Features
from leftmod.metrics.lpips import LPIPS
from leftmod.models.view import GeneratorView
from leftmod.sampling import generate_batches
from leftmod.settings import DEFAULT_FEATURES, SCORED_SAMPLES

CHUNK, MAX_SHOTS, SHOWN = 64, 100, 10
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
    batches = map(to_levels, generate_batches(generator, range(seed, seed + count), **options))
    size = GeneratorView(generator).size
    return _scores(batches, count, size, reference, shots, Features(features), picture)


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
    sides = (side := side_of(paths[0]) if size is None else size, side)
    batches = _chunks(paths, sides)
    return _scores(batches, len(paths), sides, reference, shots, Features(features), picture)


@torch.no_grad()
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
    if min(count, len(paths)) < 2:
        raise ValueError(
            f"A score needs two or more samples, and two or more pictures in {reference}. "
            f"There are {count} and {len(paths)}."
        )
    if picture is not None and shots is None:
        raise ValueError("The picture shows samples beside their nearest shots. Pass --shots too.")
    taught = None if shots is None else _shots(shots, size)
    clusters = None
    if taught is not None:
        clusters = Clusters(LPIPS().to(features.device), taught.to(features.device))
    real = features.cached(_with_progress(_chunks(paths, size), len(paths), "reference"))

    parts, shown = [], torch.empty(0, 3, *size)
    for images in _with_progress(batches, count, "samples"):
        parts.append(features(images))
        shown = torch.cat([shown, to_float(images[: SHOWN - len(shown)])])
        if clusters:
            clusters.add(to_float(images).to(features.device))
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
    return scores | clusters.scores() | method | {"shots": len(taught)}


def _shots(folder: Folder, size: tuple[int, int]) -> Tensor:
    """Each shot's embedding stays in memory, so of very many, an even selection is taken."""
    paths = find_images(folder)
    return to_float(read_images(paths[:: -(-len(paths) // MAX_SHOTS)], size))


def _chunks(paths: Sequence[Path], size: tuple[int, int]) -> Iterator[Tensor]:
    return (
        read_images(paths[start : start + CHUNK], size) for start in range(0, len(paths), CHUNK)
    )


def _with_progress(batches: Iterable[Tensor], total: int, label: str) -> Iterator[Tensor]:
    with tqdm(desc=label, total=total, unit="image", disable=None, leave=False) as bar:
        for images in batches:
            yield images
            bar.update(len(images))
