"""Where a loaded model came from, so that its adapters can name their base."""

from __future__ import annotations

import re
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
        if origin_of(module):
            record_origin(module, "")


def origin_of(model: nn.Module) -> str | None:
    """Return what was recorded, or else where diffusers says that it loaded the model from."""
    if _ATTRIBUTE in vars(model):
        return vars(model)[_ATTRIBUTE] or None
    config = vars(model).get("_internal_dict", {})
    return source_of(str(config.get("_name_or_path") or ""))


def source_of(name: str) -> str | None:
    """Turn diffusers' name for a pipeline, or for the folder of its denoiser, into a source."""
    if cached := re.search(r"models--([^/\\]+?)--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})", name):
        return "{}/{}@{}".format(*cached.groups())
    if not name or not (path := Path(name)).exists():
        return name or None
    return str((path.parent if path.name in ("unet", "transformer") else path).resolve())


def base_name(model: nn.Module) -> str:
    """Return a name that is fit to share: it has no folders in it."""
    return shared_name(origin_of(model) or type(model).__name__)


def shared_name(origin: str) -> str:
    return Path(origin).name if Path(origin).is_absolute() else origin.partition("@")[0]


def base_revision(model: nn.Module) -> str:
    """Return the commit of a base from the Hub, and "" for any other."""
    origin = origin_of(model) or ""
    return "" if Path(origin).is_absolute() else origin.partition("@")[2]
