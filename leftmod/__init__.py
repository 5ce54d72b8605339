"""Teach a pretrained image generator a new domain from ten pictures, and forget nothing.

Each name is imported on first use, so `import leftmod` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leftmod.adapter_files import save_adapter as save_adapter
    from leftmod.adapter_loading import load_adapter as load_adapter
    from leftmod.adapters import adapter_state_dict as adapter_state_dict
    from leftmod.adapters import delete_adapter as delete_adapter
    from leftmod.adapters import disable_adapter as disable_adapter
    from leftmod.adapters import list_adapters as list_adapters
    from leftmod.adapters import set_adapter as set_adapter
    from leftmod.adapters import summary as summary
    from leftmod.adapters import unwrap as unwrap
    from leftmod.adapters import wrap as wrap
    from leftmod.backbones import register_backbone as register_backbone
    from leftmod.backbones.base import Backbone as Backbone
    from leftmod.exporting import export as export
    from leftmod.few_shot import CollapseError as CollapseError
    from leftmod.few_shot import train as train
    from leftmod.images import load_images as load_images
    from leftmod.interface import playground as playground
    from leftmod.loading import load_discriminator as load_discriminator
    from leftmod.loading import load_generator as load_generator
    from leftmod.merging import merge as merge
    from leftmod.models.readers.source import Source as Source
    from leftmod.morphing import morph as morph
    from leftmod.pretraining import pretrain as pretrain
    from leftmod.projection import project as project
    from leftmod.sampling import generate as generate
    from leftmod.scoring import evaluate as evaluate
    from leftmod.scoring import score as score
    from leftmod.sequences import lifelong as lifelong
    from leftmod.sharing import pull as pull
    from leftmod.sharing import push_to_hub as push_to_hub
    from leftmod.store import AdapterStore as AdapterStore
    from leftmod.sweeps import sweep as sweep
    from leftmod.training import Progress as Progress

_HOMES = {
    "AdapterStore": "store",
    "Backbone": "backbones.base",
    "CollapseError": "few_shot",
    "Progress": "training",
    "Source": "models.readers.source",
    "adapter_state_dict": "adapters",
    "delete_adapter": "adapters",
    "disable_adapter": "adapters",
    "evaluate": "scoring",
    "export": "exporting",
    "generate": "sampling",
    "lifelong": "sequences",
    "list_adapters": "adapters",
    "load_adapter": "adapter_loading",
    "load_discriminator": "loading",
    "load_generator": "loading",
    "load_images": "images",
    "merge": "merging",
    "morph": "morphing",
    "playground": "interface",
    "pretrain": "pretraining",
    "project": "projection",
    "pull": "sharing",
    "push_to_hub": "sharing",
    "register_backbone": "backbones",
    "save_adapter": "adapter_files",
    "score": "scoring",
    "set_adapter": "adapters",
    "summary": "adapters",
    "sweep": "sweeps",
    "train": "few_shot",
    "unwrap": "adapters",
    "wrap": "adapters",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'leftmod' has no attribute {name!r}")
    return getattr(import_module(f"leftmod.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
