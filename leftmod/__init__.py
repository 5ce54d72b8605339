"""Teach a pretrained image generator a new domain from ten pictures, and forget nothing.

Each name is imported on first use, so `import leftmod` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leftmod.adapters import adapter_state_dict as adapter_state_dict
    from leftmod.adapters import delete_adapter as delete_adapter
    from leftmod.adapters import disable_adapter as disable_adapter
    from leftmod.adapters import list_adapters as list_adapters
    from leftmod.adapters import merge as merge
    from leftmod.adapters import set_adapter as set_adapter
    from leftmod.adapters import summary as summary
    from leftmod.adapters import unwrap as unwrap
    from leftmod.adapters import use_adapter as use_adapter
    from leftmod.adapters import wrap as wrap
    from leftmod.backbones import register_backbone as register_backbone
    from leftmod.backbones.base import Backbone as Backbone
    from leftmod.formats.source import Source as Source
    from leftmod.grids import grid as grid
    from leftmod.images import load_images as load_images
    from leftmod.inference.morphing import morph as morph
    from leftmod.inference.sampling import generate as generate
    from leftmod.interface import playground as playground
    from leftmod.jobs.export import export as export
    from leftmod.jobs.lifelong import lifelong as lifelong
    from leftmod.jobs.load import load_adapter as load_adapter
    from leftmod.jobs.load import load_discriminator as load_discriminator
    from leftmod.jobs.load import load_generator as load_generator
    from leftmod.jobs.pretrain import pretrain as pretrain
    from leftmod.jobs.project import Projection as Projection
    from leftmod.jobs.project import project as project
    from leftmod.jobs.score import evaluate as evaluate
    from leftmod.jobs.score import score as score
    from leftmod.jobs.share import pull as pull
    from leftmod.jobs.share import push_to_hub as push_to_hub
    from leftmod.jobs.sweep import sweep as sweep
    from leftmod.jobs.train import CollapseError as CollapseError
    from leftmod.jobs.train import train as train
    from leftmod.store import AdapterStore as AdapterStore
    from leftmod.store.adapter import save_adapter as save_adapter
    from leftmod.training import Progress as Progress

_NAMES = {
    "adapters": [
        "adapter_state_dict",
        "delete_adapter",
        "disable_adapter",
        "list_adapters",
        "merge",
        "set_adapter",
        "summary",
        "unwrap",
        "use_adapter",
        "wrap",
    ],
    "backbones": ["register_backbone"],
    "backbones.base": ["Backbone"],
    "formats.source": ["Source"],
    "grids": ["grid"],
    "images": ["load_images"],
    "inference.morphing": ["morph"],
    "inference.sampling": ["generate"],
    "interface": ["playground"],
    "jobs.export": ["export"],
    "jobs.lifelong": ["lifelong"],
    "jobs.load": ["load_adapter", "load_discriminator", "load_generator"],
    "jobs.pretrain": ["pretrain"],
    "jobs.project": ["Projection", "project"],
    "jobs.score": ["evaluate", "score"],
    "jobs.share": ["pull", "push_to_hub"],
    "jobs.sweep": ["sweep"],
    "jobs.train": ["CollapseError", "train"],
    "store": ["AdapterStore"],
    "store.adapter": ["save_adapter"],
    "training": ["Progress"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("interface", "settings", "training"):
        return import_module(f"leftmod.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'leftmod' has no attribute {name!r}")
    return getattr(import_module(f"leftmod.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
