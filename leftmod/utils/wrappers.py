"""Seeing a model through the wrappers and hooks that other libraries put on it."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor, nn

_INNER = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class Pipeline(Protocol):
    """A pipeline of diffusers, whose `unet` or `transformer` takes the adapters."""

    @property
    def components(self) -> dict[str, Any]: ...


type Adaptable = nn.Module | Pipeline


def module_of(model: Adaptable) -> nn.Module:
    """Return a module itself, or a pipeline's denoiser."""
    for each in (model, getattr(model, "unet", None), getattr(model, "transformer", None)):
        if isinstance(each, nn.Module):
            return each
    raise ValueError(
        f"A {type(model).__name__} is neither a torch module nor a diffusers pipeline. "
        "To open a file or a repo, call leftmod.load_generator."
    )


def bare(model: Adaptable) -> nn.Module:
    """Return the module inside any wrappers."""
    inner = _inner(model := module_of(model))
    return model if inner is None else bare(model.get_submodule(inner))


def named_layers(model: nn.Module, with_peft: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module under the name that it has in the unwrapped model.

    The modules that PEFT adds, such as a LoRA's matrices, are left out unless `with_peft`.
    """
    seen: set[nn.Module] = set()

    def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if module in seen:
            return
        seen.add(module)
        if (inner := _inner(module)) is None:
            yield path, module
        for name, child in module._modules.items():
            if child is not None and name == inner:
                yield from walk(path, child)
            elif child is not None and (inner is None or with_peft):
                yield from walk(f"{path}.{name}" if path else name, child)

    return walk("", model)


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor, which every process must then do. Return any other as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def values_of(layer: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """Return a layer's own tensor whole, from wherever FSDP or Accelerate keeps it."""
    weights = from_offload_hook(layer, "weights_map") if tensor.is_meta else None
    return whole((tensor if weights is None else weights[name]).detach())


def from_offload_hook(layer: nn.Module, name: str) -> Any:
    """Return an attribute of the hook, or of one of the hooks, that Accelerate put on a layer."""
    hook = getattr(layer, "_hf_hook", None)
    values = (getattr(each, name, None) for each in getattr(hook, "hooks", [hook]))
    return next((value for value in values if value is not None), None)


def require_in_memory(model: Adaptable) -> None:
    """diffusers leaves arbitrary numbers in the place of weights that it has offloaded to disk."""
    for module in module_of(model).modules():
        for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
            if getattr(getattr(hook, "group", None), "offload_to_disk_path", None):
                raise ValueError(
                    "This model's weights are offloaded to disk. Add and save its tasks first."
                )


def is_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _inner(module: nn.Module) -> str | None:
    """Return the name of the child that a wrapper stands for."""
    names: tuple[str, ...] = _INNER
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        names = ("module",)
    elif module._modules and is_peft(module):
        names = ("base_model", "model", "base_layer", "original_module")
    return next((name for name in names if name in module._modules), None)
