"""Where a loaded model came from, so that its adapters can name their base."""

from pathlib import Path

from torch import nn

_ATTRIBUTE = "_leftmod_origin"


def record_origin(model: nn.Module, source: str) -> None:
    """`source` is a built-in base's name or an absolute path."""
    vars(model)[_ATTRIBUTE] = source


def forget_origin(model: nn.Module) -> None:
    vars(model).pop(_ATTRIBUTE, None)


def origin_of(model: nn.Module) -> str | None:
    return vars(model).get(_ATTRIBUTE)


def base_name(model: nn.Module) -> str:
    """Return a name that is fit to share: it has no folders in it."""
    origin = origin_of(model)
    return Path(origin).name if origin else type(model).__name__
