"""Teach a pretrained image generator a new domain from ten pictures, and forget nothing.

Each name is imported on first use, so `import leftmod` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leftmod.adapter_files import load_adapter as load_adapter
    from leftmod.adapter_files import save_adapter as save_adapter
    from leftmod.adapters import adapter_state_dict as adapter_state_dict
    from leftmod.adapters import delete_adapter as delete_adapter
    from leftmod.adapters import disable_adapter as disable_adapter
    from leftmod.adapters import list_adapters as list_adapters
    from leftmod.adapters import set_adapter as set_adapter
    from leftmod.adapters import summary as summary
    from leftmod.adapters import unwrap as unwrap
    from leftmod.adapters import wrap as wrap
    from leftmod.few_shot import train as train
    from leftmod.images import load_images as load_images
    from leftmod.merging import merge as merge
    from leftmod.models.loading import load_discriminator as load_discriminator
    from leftmod.models.loading import load_generator as load_generator
    from leftmod.pretraining import pretrain as pretrain
    from leftmod.sampling import generate as generate
    from leftmod.store import AdapterStore as AdapterStore

_HOMES = {
    "AdapterStore": "store",
    "adapter_state_dict": "adapters",
    "delete_adapter": "adapters",
    "disable_adapter": "adapters",
    "generate": "sampling",
    "list_adapters": "adapters",
    "load_adapter": "adapter_files",
    "load_discriminator": "models.loading",
    "load_generator": "models.loading",
    "load_images": "images",
    "merge": "merging",
    "pretrain": "pretraining",
    "save_adapter": "adapter_files",
    "set_adapter": "adapters",
    "summary": "adapters",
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
