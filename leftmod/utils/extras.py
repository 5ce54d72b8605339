"""Libraries that only some users need."""

import shlex
import sys
from importlib import import_module
from typing import Any

_EXTRAS = {
    "diffusers": "diffusion",
    "gradio": "playground",
    "matplotlib.figure": "metrics",
    "peft": "metrics",
    "onnxscript": "onnx",
    "sklearn.linear_model": "metrics",
    "sklearn.manifold": "metrics",
    "torch_fidelity": "fid",
    "transformers": "metrics",
}


class MissingExtraError(ImportError):
    pass


def optional(library: str) -> Any:
    try:
        return import_module(library)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {library}, which is not installed ({error}). "
            f'Run: {shlex.quote(sys.executable)} -m pip install "leftmod[{_EXTRAS[library]}]"'
        ) from error
