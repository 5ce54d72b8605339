"""Every private API of torch and Accelerate that leftmod calls, each with its reason.

None is looked up at import. Beyond these, the core extends `nn.Module` through the underscored
members that torch's own layers use, such as `_parameters`, `_apply` and `_load_from_state_dict`.
"""

import inspect
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

Notes = dict[Any, Any]
_CHECKPOINT = "torch.utils.checkpoint"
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


def checkpointed_regions() -> tuple[list[Notes], list[Notes]]:
    """Return the notes of the regions that are running for later, and of those being recomputed.

    A region's notes last from its forward pass to its recomputation, in whichever thread. Nothing
    public links the two, short of an argument to each call of `checkpoint`. The innermost is first.
    """
    autograd, hooks = torch._C._autograd, []
    while pair := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(hooks):
        autograd._push_saved_tensors_default_hooks(*pair)
    own = (pack for pack, _ in hooks if getattr(pack, "__module__", "") == _CHECKPOINT)
    cells = (cell.cell_contents for pack in own for cell in pack.__closure__ or ())
    running = [each for each in cells if type(each).__name__ == "_CheckpointFrame"]
    recomputing = []
    # Reentrant checkpoints, torch's or another library's, are autograd functions.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    frame = inspect.currentframe() if hooks or in_function or _in_backward() else None
    while frame := frame and frame.f_back:
        name, variables = frame.f_code.co_name, frame.f_code.co_varnames
        if name == "unpack_hook" and frame.f_globals["__name__"] == _CHECKPOINT:
            recomputing.append(frame.f_locals["frame"])
        elif name in ("forward", "backward") and variables:
            context = frame.f_locals.get(variables[0])
            if isinstance(context, FunctionCtx):
                (running if name == "forward" else recomputing).append(context)
    return [*map(_notes, running)], [*map(_notes, recomputing)]


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _notes(region: object) -> Notes:
    return vars(region).setdefault("_leftmod_notes", {})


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
