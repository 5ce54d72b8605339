"""Scores of a generator's samples, or of a folder of pictures, against real ones."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm.auto import tqdm

from leftmod.grids import grid
from leftmod.images import find_images, read_chunks, read_images, side_of, to_float, to_levels
from leftmod.inference.sampling import Noise, SamplingOptions, generate_batches
from leftmod.metrics.distances import frechet_distance, kid, precision, recall
from leftmod.metrics.diversity import Clusters
from leftmod.metrics.features import Features, in_float32
from leftmod.metrics.lpips import SCORED_AT, scoring_lpips
from leftmod.settings import DEFAULT_FEATURES, SCORED_SAMPLES
from leftmod.utils.devices import fastest_dtype
from leftmod.utils.files import replacing

logger = logging.getLogger("leftmod")
CHUNK, SHOWN, MAX_SIDE = 64, 10, 1024
CLUSTERED = 1000  # The first samples, as I-LPIPS and B-LPIPS are defined.
MAX_SHOTS, MAX_SHOT_PIXELS = 100, 16 * SCORED_AT**2
Folder = str | Path


@in_float32()
def evaluate(
    generator: nn.Module,
    reference: Folder,
    *,
    shots: Folder | None = None,
    count: int = SCORED_SAMPLES,
    features: str = DEFAULT_FEATURES,
    seed: int = 0,
    picture: str | Path | None = None,
    noise: Noise = "random",
    **options: Unpack[SamplingOptions],
) -> dict[str, Any]:
    """Score the active task's samples against real pictures.

    Args:
        generator: Any generator that `generate` takes.
        reference: A folder of real pictures.
        shots: The folder of training pictures. With it, diversity and copying are measured too.
        count: The number of samples.
        features: The network whose features are compared: "dinov2", "dinov2-112", "inception",
            "pytorch-fid" or "resnet18".
        seed: The first sample's seed.
        picture: A .png file in which to draw samples beside their nearest shots.
        noise: With "random", each sample has noise maps of its own, as in the papers. They follow
            from its seed, so a score repeats.
        **options: The other arguments of `generate`.

    Returns:
        The scores by name, such as `frechet_distance`, `kid`, `precision` and `recall`, and the
        method by which they were measured.

    Raises:
        ValueError: There are fewer than two samples or pictures, or a picture cannot be read.
        ImportError: The `metrics` extra is not installed.

    Examples:
        >>> scores = leftmod.evaluate(generator, "data/held-out/sketches", count=8)
    """
    _check(count, reference, shots, picture)
    seeds = range(seed, seed + count)
    with closing(generate_batches(generator, seeds, noise=noise, **options)) as drawn:
        first = next(drawn)  # A bad option shows at once.
        batches, size = map(to_levels, chain([first], drawn)), (first.shape[2], first.shape[3])
        scores = _scores(batches, count, size, reference, shots, Features(features), picture)
    dtype = options.get("dtype") or fastest_dtype(next(generator.parameters()).device)
    sampling = {"seed": seed, "noise": noise, **options, "dtype": dtype}
    return scores | {"sampling": {k: str(v) for k, v in sampling.items() if v is not None}}


@in_float32()
def score(
    folder: Folder,
    reference: Folder,
    *,
    shots: Folder | None = None,
    features: str = DEFAULT_FEATURES,
    size: int | None = None,
    picture: str | Path | None = None,
) -> dict[str, Any]:
    """Score a folder of pictures against real ones.

    Args:
        folder: A folder of generated pictures.
        reference: A folder of real pictures.
        shots: The folder of training pictures. With it, diversity and copying are measured too.
        features: The network whose features are compared: "dinov2", "dinov2-112", "inception",
            "pytorch-fid" or "resnet18".
        size: The side at which all pictures are read. By default it is that of the first in
            `folder`, but "pytorch-fid" then takes every picture whole.
        picture: A .png file in which to draw samples beside their nearest shots.

    Returns:
        The scores by name, such as `frechet_distance`, `kid`, `precision` and `recall`, and the
        method by which they were measured.

    Raises:
        ValueError: A folder has fewer than two pictures, or one that cannot be read.
        ImportError: The `metrics` extra is not installed.

    Examples:
        >>> scores = leftmod.score("samples/", "data/held-out/sketches")
    """
    paths = find_images(folder)
    _check(len(paths), reference, shots, picture)
    sides = (side := min(side_of(paths[0]), MAX_SIDE) if size is None else size, side)
    batches, network = read_chunks(paths, sides, CHUNK), Features(features)
    network.takes_whole_files &= size is None
    return _scores(batches, len(paths), sides, reference, shots, network, picture, paths)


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
def _scores(
    batches: Iterable[Tensor],
    count: int,
    size: tuple[int, int],
    reference: Folder,
    shots: Folder | None,
    features: Features,
    picture: str | Path | None,
    files: list[Path] | None = None,
) -> dict[str, Any]:
    """`batches` are the samples at `size`, and `files` is where they lie, if they are on disk."""
    paths, whole = find_images(reference), features.takes_whole_files
    taught = None if shots is None else _shots(shots, size)
    clusters = None if taught is None else Clusters(scoring_lpips(features.device), taught)
    chunks = _whole_chunks(paths) if whole else read_chunks(paths, size, CHUNK)
    real = features.cached(_with_progress(chunks, len(paths), "reference"))

    parts: list[Tensor] = []
    shown = torch.empty(0, 3, *size)
    if whole and files:
        parts += map(features, _with_progress(_whole_chunks(files), count, "samples"))
        batches = islice(batches, math.ceil(CLUSTERED / CHUNK) if clusters else 0)
    for images in _with_progress(batches, count, "samples"):
        if not (whole and files):
            parts.append(features(images))
        shown = torch.cat([shown, to_float(images[: SHOWN - len(shown)])])
        if clusters and (room := CLUSTERED - len(clusters.nearest)):
            clusters.add(to_float(images[:room]))
    made = torch.cat(parts)

    scores = {
        "frechet_distance": frechet_distance(made, real),
        "kid": kid(made, real),
        "precision": precision(made, real),
        "recall": recall(made, real),
    }
    method = {
        "distance_name": features.distance_name,
        "features": features.name,
        "network": features.description,
        "resizing": "none" if whole else f"centre crop, and Lanczos to {size[1]}x{size[0]} px",
        "samples": len(made),
        "references": len(real),
        "small_counts": min(len(made), len(real)) <= made.shape[1],
    }
    if method["small_counts"]:
        logger.warning(
            "%d samples and %d real pictures are too few for the covariance of %d features, so %s "
            "is biased upwards, and KID, precision and recall are unreliable. Compare it only with "
            "scores from the same counts, or score more than %d of each.",
            len(made),
            len(real),
            made.shape[1],
            features.distance_name,
            made.shape[1],
        )
    if clusters is None or taught is None:
        return scores | method
    if picture is not None:
        rows = {"samples": shown, "their nearest shots": taught[clusters.nearest[:SHOWN]]}
        with replacing(Path(picture).expanduser()) as scratch:
            grid(rows).save(scratch)
    method |= {"shots": len(taught), "held_out": not _same(reference, shots)}
    return scores | clusters.scores() | method


def _whole_chunks(paths: list[Path]) -> Iterator[Tensor]:
    """Read files at their own sizes. Neighbours of one size share a chunk [n, 3, h, w]."""
    for shape, alike in groupby(map(_stored_pixels, paths), key=lambda pixels: pixels.shape):
        most = max(1, min(CHUNK, CHUNK * MAX_SIDE**2 // shape[1:].numel()))
        while chunk := list(islice(alike, most)):
            yield torch.stack(chunk)


def _stored_pixels(path: Path) -> Tensor:
    """Decode as pytorch-fid does, which heeds no orientation, colour profile or transparency."""
    side_of(path)  # It refuses, by name, a file that is no picture or is too large.
    try:
        with Image.open(path) as image:
            return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"Cannot read the image {path} ({error}). Save it again as PNG or JPEG, or remove it."
        ) from error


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
