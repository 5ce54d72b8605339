"""Pictures in and out."""

import io
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pi_heif
import torch
from PIL import Image, ImageCms, ImageFile, ImageOps
from torch import Tensor

from leftmod.utils.endings import stops_short
from leftmod.utils.files import raise_if_out_of_memory
from leftmod.utils.limits import MAX_HELD_BYTES, MAX_PICTURES, MAX_PIXELS

logger = logging.getLogger("leftmod")
# Pillow registers these too, but EPS is a program, and the others are not pictures that it decodes.
_NOT_READ = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
# Photos that would otherwise be left out of training without a word.
_UNDECODED_SUFFIXES = {".jxl"}
# Pillow would take these for TIFFs, and read the small preview.
_RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2"}
MAX_ASPECT = 50
_opening = threading.Lock()


def load_images(folder: str | Path, size: int) -> Tensor:
    """Read a folder's pictures, in the order of their names.

    Each is turned upright, converted to sRGB, laid over white and centre-cropped. Files that are
    not pictures are ignored.

    Args:
        folder: A folder of pictures.
        size: The side to resize them to, in pixels.

    Returns:
        The pictures, as uint8 [n, 3, size, size].

    Raises:
        FileNotFoundError: There is no such folder.
        ValueError: The folder has no pictures, or one that cannot be read.

    Examples:
        >>> leftmod.load_images("photos/", 64).shape
        torch.Size([10, 3, 64, 64])
    """
    return read_images(find_images(folder), size)


def find_images(folder: str | Path, *, subfolders: bool = False) -> list[Path]:
    """List the pictures directly inside a folder, in name order.

    If it has none, `subfolders` takes those of its subfolders, such as one for each class.
    """
    folder = Path(folder).expanduser()
    if not folder.exists():
        raise FileNotFoundError(f"The folder {folder} does not exist. Pass a folder of images.")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Pass the folder that holds the images.")
    entries = _entries(folder)
    paths = [path for path in entries if is_image(path)]
    inner = (entry for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    nested = (path for entry in inner for path in _entries(entry) if is_image(path))
    if subfolders and not paths:
        paths = list(nested)
    elif subfolders and (count := len(list(nested))) > len(paths):
        logger.warning(
            "Taking the %d picture(s) directly in %s. Move them out to take the %d in subfolders.",
            len(paths),
            folder,
            count,
        )
    if paths:
        return paths
    if first := next(chain(nested, filter(is_image, folder.glob("[!.]*/*/*"))), None):
        raise ValueError(
            f"{folder} holds no images, but its subfolder {first.parent} does. Pass that folder."
        )
    raise ValueError(f"{folder} holds no images. Put pictures in it, such as PNG or JPEG files.")


def _entries(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in islice(entries, MAX_PICTURES + 1)]
    if len(names) > MAX_PICTURES:
        raise ValueError(f"{folder} holds over {MAX_PICTURES:,} files. Pass a part of them.")
    return sorted(folder / name for name in names)


def read_images(paths: Sequence[Path], size: int | tuple[int, int]) -> Tensor:
    """Read pictures as uint8 [n, 3, size, size], or at a size of (height, width)."""
    height, width = size if isinstance(size, tuple) else (size, size)
    if min(height, width) < 1:
        raise ValueError(f"The image size must be 1 or more, not {size}.")
    if 3 * len(paths) * height * width > MAX_HELD_BYTES:
        raise ValueError(
            f"{len(paths):,} pictures of {width}x{height} px would take over "
            f"{MAX_HELD_BYTES // 10**9} GB of memory. Pass fewer, or a smaller size."
        )
    pixels = np.empty((len(paths), height, width, 3), np.uint8)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for index, image in enumerate(pool.map(partial(_read, size=(width, height)), paths)):
            pixels[index] = np.asarray(image)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def read_chunks(paths: Sequence[Path], size: int | tuple[int, int], count: int) -> Iterator[Tensor]:
    """As `read_images`, but `count` pictures at a time."""
    return (read_images(paths[i : i + count], size) for i in range(0, len(paths), count))


def read_whole(path: Path, side: int) -> Tensor:
    """Read a picture uncropped, as uint8 [3, h, w] with a shorter side of `side`."""
    with _opened(path) as image:
        image = _upright(image, side)
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise ValueError(f"{path} is over {MAX_ASPECT} times as long as it is wide. Crop it.")
    width, height = (round(length * side / min(image.size)) for length in image.size)
    pixels = np.array(image.resize((width, height), Image.Resampling.LANCZOS))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def side_of(path: Path) -> int:
    """Return the side of a picture's central square."""
    with _opened(path) as image:
        return min(image.size)


def to_float(images: Tensor) -> Tensor:
    """uint8 -> [-1, 1]."""
    return images.float() / 127.5 - 1


def to_levels(images: Tensor) -> Tensor:
    """[-1, 1] -> uint8."""
    return ((images.detach().float() + 1) * 127.5).round().clamp(0, 255).byte()


def to_picture(image: Tensor) -> Image.Image:
    """[3, h, w] in [-1, 1] -> an 8-bit picture."""
    return Image.fromarray(to_levels(image).cpu().permute(1, 2, 0).numpy())


@cache
def _formats() -> list[str]:
    Image.init()
    pi_heif.register_heif_opener()
    return [name for name in Image.ID if name not in _NOT_READ]


@cache
def _suffixes() -> set[str]:
    formats, known = _formats(), Image.registered_extensions().items()
    return {suffix for suffix, name in known if name in formats} | _UNDECODED_SUFFIXES


def is_image(path: Path) -> bool:
    if path.name.startswith(".") or path.is_dir():
        return False
    if path.suffix.lower() in _RAW_SUFFIXES:
        logger.warning("Leaving out the raw file %s. To use it, export it as JPEG.", path)
        return False
    if path.suffix.lower() in _suffixes():
        return True
    try:
        _open(path).close()
    except (OSError, ValueError):
        return False
    except Image.DecompressionBombError:  # A picture, which reading will refuse by name.
        pass
    return True


def _read(path: Path, size: tuple[int, int]) -> Image.Image:
    with _opened(path) as image:
        return ImageOps.fit(_upright(image, max(size)), size, Image.Resampling.LANCZOS)


def _upright(image: Image.Image, side: int) -> Image.Image:
    """Decode a picture that will be shrunk to about `side` pixels."""
    image.draft(None, (2 * side,) * 2)  # JPEG can skip detail that would be lost.
    ImageOps.exif_transpose(image, in_place=True)
    return _as_shown(image)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with _open(path) as image:
            if stops_short(path, image):
                raise OSError("its end is missing")
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} has too many pixels ({error}). Shrink it.") from error
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise_if_out_of_memory(error)
        raise ValueError(
            f"Cannot read the image {path} ({error}). Save it again as PNG or JPEG, or remove it."
        ) from error


def _open(path: Path) -> ImageFile.ImageFile:
    """Read the header under our limit. Pillow's own is global, and is below a phone's photos."""
    with _opening:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            image = Image.open(path, formats=_formats())
        finally:
            Image.MAX_IMAGE_PIXELS = usual
    if image.width * image.height > MAX_PIXELS:  # Up to twice its limit, Pillow only warns.
        image.close()
        raise Image.DecompressionBombError(f"the limit is {MAX_PIXELS:,}")
    return image


def _as_shown(image: Image.Image) -> Image.Image:
    """Return the picture in 8-bit sRGB, over white."""
    profile = image.info.get("icc_profile")
    if image.mode[0] in "IF":  # Grey in 16 bits, or as floats up to 1, which `convert` would clip.
        levels = np.asarray(image) * (65535 if image.mode == "F" else 1)
        levels = np.where(levels == image.info.get("transparency", -1), 65535, levels)
        image = Image.fromarray((levels / 257).round().clip(0, 255).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGBA").convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # A viewer ignores a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    shown = Image.new("RGB", image.size, "white")
    shown.paste(image.convert("RGB"), mask=alpha)
    return shown
