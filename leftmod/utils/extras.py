"""Libraries that only some users need."""

import shlex
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_EXTRAS = {
    "av": "video",
    "diffusers": "diffusion",
    "gradio": "playground",
    "matplotlib.figure": "metrics",
    "peft": "metrics",
    "onnxscript": "onnx",
    "sklearn.linear_model": "metrics",
    "sklearn.manifold": "metrics",
    "torch_fidelity": "fid",
    "torchmetrics": "lpips",
    "transformers": "diffusion",
}


class MissingExtraError(ImportError):
    pass


def optional(library: str) -> Any:
    try:
        return import_module(library)
    except ModuleNotFoundError as error:
        raise _missing(library, f" ({error})") from error


def package_folder(library: str) -> Path:
    """Find a library's files, without the time that importing it takes."""
    if not ((spec := find_spec(library)) and spec.origin):
        raise _missing(library)
    return Path(spec.origin).parent


def _missing(library: str, cause: str = "") -> MissingExtraError:
    return MissingExtraError(
        f"This needs {library}, which is not installed{cause}. "
        f'Run: {shlex.quote(sys.executable)} -m pip install "leftmod[{_EXTRAS[library]}]"'
    )
