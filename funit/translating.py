"""Translating picture files, a batch at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path

import torch
from torch import Tensor

from funit.builtin import LOOKS
from funit.networks import Translator
from leftmod.images import find_images, read_chunks, read_whole, to_float
from leftmod.utils.devices import computing_in, fastest_dtype

Pictures = str | Path | Iterable[str | Path]  # A picture or a folder, or many of them.
MAX_SIZE, MAX_PIXELS = 2048, 4096 * 2048
# Channels times pixels in a batch: eight of the paper's images on a CPU.
_CPU_VALUES, _GPU_VALUES = 8 * 64 * 128**2, 64 * 64 * 128**2


def translate(
    translator: Translator,
    pictures: Pictures,
    like: Pictures,
    *,
    size: int | None = None,
    dtype: torch.dtype | None = None,
) -> Iterator[Tensor]:
    """Redraw pictures in a class that a few others show.

    Args:
        translator: A translator, from `funit.load`.
        pictures: A picture or a folder, or a list of them.
        like: Pictures of the target class, or the name of a built-in look.
        size: The shorter side of each result. By default it is the model's own.
        dtype: The precision to compute in. By default it is the fastest that the device has
            natively.

    Yields:
        Each translation, as [3, h, w] in [-1, 1]. It keeps its aspect ratio.

    Raises:
        FileNotFoundError: A picture or folder does not exist.
        ValueError: A picture cannot be read, or is too large.

    Examples:
        >>> images = list(funit.translate(funit.load(), "dog.jpg", like="meerkats/"))
    """
    code = class_codes(translator, shots_in(like), dtype).mean(0, keepdim=True)
    images = (_content(translator, path, size) for path in paths_in(pictures))
    for shape, alike in groupby(images, key=lambda image: image.shape):
        while batch := list(islice(alike, batch_size(translator, shape[1] * shape[2]))):
            with running(translator, dtype):
                drawn = translator.translate(torch.stack(batch), code)
            yield from drawn.cpu()


def interpolate(
    translator: Translator,
    pictures: Pictures,
    start: Pictures,
    end: Pictures,
    steps: int = 8,
    *,
    size: int | None = None,
    dtype: torch.dtype | None = None,
) -> Iterator[Tensor]:
    """Redraw pictures at even steps from one class to another.

    Args:
        translator: A translator, from `funit.load`.
        pictures: A picture or a folder, or a list of them.
        start: Pictures of the first class, or the name of a built-in look.
        end: The same for the last class.
        steps: The number of images for each picture, two or more.
        size: The shorter side of each result. By default it is the model's own.
        dtype: The precision to compute in. By default it is the fastest that the device has
            natively.

    Yields:
        Each picture's translations, as [steps, 3, h, w] in [-1, 1].

    Raises:
        FileNotFoundError: A picture or folder does not exist.
        ValueError: A picture cannot be read, or is too large.

    Examples:
        >>> rows = list(funit.interpolate(funit.load(), "me.png", "afro", "mohawk"))
    """
    if steps < 2:
        raise ValueError(f"An interpolation takes 2 steps or more, not {steps}.")
    first, last = (class_codes(translator, shots_in(each), dtype).mean(0) for each in (start, end))
    codes = first.lerp(last, torch.linspace(0, 1, steps, device=first.device)[:, None])
    for path in paths_in(pictures):
        image = _content(translator, path, size)
        parts = codes.split(batch_size(translator, image[0].numel()))
        with running(translator, dtype):
            drawn = [translator.translate(image[None], part).cpu() for part in parts]
        yield torch.cat(drawn)


def class_codes(
    translator: Translator, paths: list[Path], dtype: torch.dtype | None = None
) -> Tensor:
    """Return the code of each picture's central square, at the model's own size."""
    codes = []
    for images in read_batches(translator, paths):
        shots = to_float(images.to(translator.device))
        with running(translator, dtype):
            codes.append(translator.class_encoder(shots).float())
    return torch.cat(codes)


def read_batches(translator: Translator, paths: list[Path]) -> Iterator[Tensor]:
    """Yield the pictures' central squares as uint8, in batches that suit the translator."""
    side = translator.resolution
    return read_chunks(paths, side, batch_size(translator, side**2))


def paths_in(pictures: Pictures, subfolders: bool = False) -> list[Path]:
    paths = []
    for source in _each(pictures):
        if not (path := Path(source).expanduser()).exists():
            raise FileNotFoundError(f"{path} does not exist. Pass a picture, or a folder of them.")
        paths += find_images(path, subfolders=subfolders) if path.is_dir() else [path]
    if not paths:
        raise ValueError("No picture was given. Pass a picture, or a folder of them.")
    return paths


def shots_in(like: Pictures) -> list[Path]:
    """As `paths_in`, but a name that is no path may be that of a built-in look."""
    sources = []
    for source in _each(like):
        if not (Path(source).expanduser().exists() or str(source) in LOOKS):
            raise FileNotFoundError(
                f"{source} does not exist. Pass a folder of pictures of the class, "
                f"or a built-in look: {', '.join(LOOKS)}."
            )
        sources.append(source if Path(source).expanduser().exists() else LOOKS[str(source)])
    return paths_in(sources)


def batch_size(translator: Translator, pixels: int) -> int:
    values = _CPU_VALUES if translator.device.type == "cpu" else _GPU_VALUES
    return max(1, values // (translator.config.width * pixels))


@contextmanager
def running(translator: Translator, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Compute with no gradients, by default in the device's fastest precision."""
    device = translator.device
    with torch.no_grad(), computing_in(dtype or fastest_dtype(device), device):
        yield


def _each(pictures: Pictures) -> Iterable[str | Path]:
    return [pictures] if isinstance(pictures, str | Path) else pictures


def _content(translator: Translator, path: Path, size: int | None) -> Tensor:
    side = translator.resolution if size is None else size
    if not 1 <= side <= MAX_SIZE:
        raise ValueError(f"The size must be 1 to {MAX_SIZE}, not {side}.")
    if (image := read_whole(path, side))[0].numel() > MAX_PIXELS:
        raise ValueError(f"{path} would be over {MAX_PIXELS:,} pixels. Pass a smaller --size.")
    return to_float(image.to(translator.device))
