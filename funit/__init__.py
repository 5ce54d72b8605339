"""Translate a picture into a class never seen in training (FUNIT, Liu et al., 2019).

Each name is imported on first use, so `import funit` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from funit.evaluation import evaluate as evaluate
    from funit.loading import load as load
    from funit.loading import load_discriminator as load_discriminator
    from funit.sharing import push_to_hub as push_to_hub
    from funit.sharpening import sharpen as sharpen
    from funit.training import train as train
    from funit.translating import interpolate as interpolate
    from funit.translating import translate as translate

_HOMES = {
    "evaluate": "evaluation",
    "interpolate": "translating",
    "load": "loading",
    "load_discriminator": "loading",
    "push_to_hub": "sharing",
    "sharpen": "sharpening",
    "train": "training",
    "translate": "translating",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'funit' has no attribute {name!r}")
    return getattr(import_module(f"funit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
