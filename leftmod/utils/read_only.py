"""A computed tensor that refuses writes, which would otherwise be lost in silence."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

REFUSAL = (
    "While a task is active, a layer's weight and bias are computed from the stored ones, so they "
    "cannot be written to or replaced. To change the base, do it inside "
    "`with leftmod.disable_adapter(model):`. To fuse a LoRA, quantise or prune with the task baked "
    "in, call leftmod.merge(model) first. To work on the values, clone them."
)
_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "div", "mod", "pow", "and", "or", "xor"]
_ASSIGNMENTS = {"__set__", "__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


class _LikeAnyTensor(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)  # `assert_close` refuses two unrelated subclasses.


class ReadOnly(Tensor, metaclass=_LikeAnyTensor):
    """It computes as `plain` does. Its views are read-only too, and all other results are plain."""

    plain: Tensor
    is_view: bool

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _writes(func, args, kwargs):
            raise RuntimeError(REFUSAL)
        result = func(*unguarded(args), **{name: unguarded(each) for name, each in kwargs.items()})
        return _guarded(result, args[0].plain) if args and type(args[0]) is cls else result


def read_only(tensor: Tensor, is_view: bool = False) -> Tensor:
    if type(tensor) is not Tensor:
        return tensor
    result = tensor.as_subclass(ReadOnly)
    result.plain, result.is_view = tensor, is_view
    return result


def _writes(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name == "requires_grad_" or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
        return not args[0].is_view and bool([*args[1:], *kwargs.values(), True][0])
    in_place = name in _ASSIGNMENTS or (name[-1:] == "_" != name[-2:-1]) or kwargs.get("inplace")
    written = [*args, *kwargs.values()][0] if in_place else kwargs.get("out")
    return ReadOnly in map(type, written if isinstance(written, list | tuple) else [written])


def unguarded(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(unguarded, value))
    return value.plain if type(value) is ReadOnly else value


def _guarded(result: Any, source: Tensor) -> Any:
    """Make what shares its memory with `source` read-only."""
    if type(result) is tuple:
        return tuple(_guarded(each, source) for each in result)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False
    strided = isinstance(result, Tensor) and result.layout == torch.strided
    shared = strided and result.untyped_storage() is source.untyped_storage()
    return read_only(result, is_view=True) if shared else result
