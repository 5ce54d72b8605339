"""Where a loaded model came from, so that its adapters can name their base."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

_ATTRIBUTE = "_leftmod_origin"


def record_origin(model: nn.Module, source: str) -> None:
    """`source` is a base's name, `user/repo@commit`, or an absolute path."""
    vars(model)[_ATTRIBUTE] = source


def forget_origin(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)


def origin_of(model: nn.Module) -> str | None:
    return vars(model).get(_ATTRIBUTE)


def base_name(model: nn.Module) -> str:
    """Return a name that is fit to share: it has no folders in it."""
    return shared_name(origin_of(model) or type(model).__name__)


def shared_name(origin: str) -> str:
    return Path(origin).name if Path(origin).is_absolute() else origin.partition("@")[0]


def base_revision(model: nn.Module) -> str:
    """Return the commit of a base from the Hub, and "" for any other."""
    origin = origin_of(model) or ""
    return "" if Path(origin).is_absolute() else origin.partition("@")[2]
