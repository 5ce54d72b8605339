"""The model families. This registry imports none of them, nor torch, until one is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from leftmod.backbones.base import Backbone

ENTRY_POINT_GROUP = "leftmod.backbones"
_registered: dict[str, type[Backbone] | str] = {}


def register_backbone(name: str, backbone: type[Backbone] | str) -> None:
    """Make a model family known to the commands.

    Args:
        name: The name for `--arch`, which is also recorded in the bases that it saves.
        backbone: A subclass of `Backbone`, or "module:Class" to import it when it is needed.

    Raises:
        ValueError: Another backbone has that name.
        TypeError: `backbone` is neither a class nor a string.

    Examples:
        >>> leftmod.register_backbone("dcgan", "dcgan_backbone:DCGAN")
    """
    if not isinstance(backbone, str | type):
        raise TypeError(f"Pass a subclass of leftmod.Backbone, or its path, not {backbone!r}.")
    if _registered.setdefault(name, backbone) != backbone:
        raise ValueError(f"There is already a backbone {name!r}. Choose another name.")


def names() -> list[str]:
    return [name for name, _ in _entries()]


def backbones() -> Iterator[Backbone]:
    """Yield the registered backbones, newest first, and then those of installed packages."""
    return (_built(name, entry) for name, entry in _entries())


def backbone_named(name: str) -> Backbone:
    for each, entry in _entries():
        if each == name:
            return _built(name, entry)
    raise ValueError(f"Unknown arch {name!r}. Choose {', '.join(sorted(names()))}.")


def backbone_of(generator: nn.Module) -> Backbone:
    """Return a generator's own backbone, or else the one that serves any generator."""
    from leftmod.backbones.base import Backbone

    own = (backbone for backbone in backbones() if backbone.owns(generator))
    return next(own, Backbone(type(generator).__name__))


def _entries() -> Iterator[tuple[str, type[Backbone] | str]]:
    yield from reversed(_registered.copy().items())
    from importlib.metadata import entry_points

    for point in entry_points(group=ENTRY_POINT_GROUP):
        if point.name not in _registered:
            yield point.name, point.value


def _built(name: str, entry: type[Backbone] | str) -> Backbone:
    try:
        kind = resolve_name(entry) if isinstance(entry, str) else entry
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"The backbone {name!r} cannot be imported from {entry} ({error}). "
            "Install its package again, or remove it."
        ) from error
    return kind(name)


register_backbone("ddpm", "leftmod.backbones.diffusion:PixelDiffusion")
register_backbone("ldm", "leftmod.backbones.diffusion:LatentDiffusion")
register_backbone("stable-diffusion", "leftmod.backbones.text_to_image:StableDiffusion")
register_backbone("styleswin", "leftmod.backbones.styleswin:StyleSwin")
register_backbone("stylegan2", "leftmod.backbones.stylegan2:StyleGAN2")
