"""Published bases that go by a name, and are downloaded once. It does not import torch."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from leftmod.builtin import NAMED
from leftmod.utils.files import replacing

HOST = "https://nvlabs-fi-cdn.nvidia.com"
MIRROR_VARIABLE = "LEFTMOD_NVIDIA_MIRROR"
LICENCE = "NVIDIA Source Code License, for non-commercial use only"
LICENCE_URLS = {
    "stylegan2": "https://nvlabs.github.io/stylegan2/license.html",
    "stylegan2-ada-pytorch": "https://nvlabs.github.io/stylegan2-ada-pytorch/license.html",
}


def licence_url(name: str) -> str:
    return LICENCE_URLS[NAMED[name].partition("/")[0]]


def download(name: str, check: Callable[[Path], object]) -> Path:
    """Return a named base's file. Nothing is cached unless it passes `check`."""
    from http.client import HTTPException

    from filelock import FileLock
    from huggingface_hub import constants

    path = Path(constants.HF_ASSETS_CACHE, "leftmod", Path(NAMED[name]).name)
    if path.exists():
        return path
    url = f"{os.environ.get(MIRROR_VARIABLE, HOST).rstrip('/')}/{NAMED[name]}"
    with FileLock(path.with_suffix(".lock")):  # The processes of one launch share one download.
        if path.exists():
            return path
        print(f"{name} is under the {LICENCE}: {licence_url(name)}", file=sys.stderr)
        try:
            with replacing(path) as scratch:
                _fetch(url, scratch, name)
                check(scratch)
        except (OSError, ValueError, HTTPException) as error:
            cause = "it is not a whole checkpoint" if isinstance(error, ValueError) else error
            raise OSError(
                f"Cannot download {name} from {url} ({cause}). "
                "Try again, or fetch that file yourself and pass its path."
            ) from error
    return path


def _fetch(url: str, path: Path, label: str) -> None:
    from urllib.request import urlopen

    from tqdm.auto import tqdm

    with urlopen(url, timeout=60) as response, path.open("wb") as file:
        bar = tqdm.wrapattr(response, "read", total=response.length, desc=label, disable=None)
        with bar as stream:
            shutil.copyfileobj(stream, file)
