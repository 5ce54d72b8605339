"""Every private API of torch and Accelerate that leftmod calls, each with its reason.

None is looked up at import. Beyond these, the core extends `nn.Module` through the underscored
members that torch's own layers use, such as `_parameters`, `_apply` and `_load_from_state_dict`.
"""

import contextvars
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_synchronised: WeakKeyDictionary[nn.Module, set[Tensor]] = WeakKeyDictionary()


def is_eager() -> bool:
    """Tell whether operations just run. torch has no public test for transforms and modes."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (transformed or torch._C._len_torch_dispatch_stack())


def is_batched(tensor: Tensor) -> bool:
    """Tell a gradient of `is_grads_batched`, which looks plain and takes no `out=` operation."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def writes_to(tensor: Tensor) -> int:
    """Count the writes to a tensor that autograd has seen. Comparing values would cost a pass."""
    return 0 if tensor.is_inference() else tensor._version


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Move many tensors in one kernel, as torch's own optimisers and averages do."""
    torch._foreach_lerp_(tensors, ends, weight)


def next_node_number() -> int:
    """Return the number of this thread's next autograd node, which dates an event among them."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """Return the number of the node whose backward is running. Nothing public dates a recompute."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def context_of_backward() -> contextvars.Context:
    """Return the context that called `backward`, since a GPU's nodes run in another thread."""
    stashed = torch._C._is_key_in_tls("context") and torch._C._get_obj_in_tls("context")
    return stashed or contextvars.copy_context()


def escapes_ddp(parameters: Iterable[Tensor]) -> bool:
    """Tell whether DistributedDataParallel is running, and would miss one of these gradients."""
    ddp: Any = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is None:
        return False
    if ddp not in _synchronised:
        _synchronised[ddp] = set(ddp._module_parameters)
    return not _synchronised[ddp].issuperset(parameters)


def is_sharded(module: nn.Module) -> bool:
    """Tell whether FSDP manages a module. While it runs, its parameters look like any others."""
    return "_is_fsdp_managed_module" in module.__dict__


def accelerate_state() -> dict[str, Any]:
    """Return what all `PartialState`s share. Accelerate has no public way to empty it again."""
    from accelerate import PartialState

    return PartialState._shared_state
