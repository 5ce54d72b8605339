"""All tasks' modulators for one tensor, and the choice among them."""

from collections.abc import Callable, Mapping
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.parallel import DistributedDataParallel

from leftmod.modulators import Modulator
from leftmod.packing import Packed
from leftmod.utils.modes import is_eager
from leftmod.utils.watching import lazy_copy, state, watch

_synchronised: WeakKeyDictionary[nn.Module, set[Tensor]] = WeakKeyDictionary()
# Each switch's last result, with the state of all that it came from. It is kept out of copies and
# pickles, and goes with the base's memory, as when a layer is offloaded.
_results: WeakKeyDictionary[nn.Module, WeakKeyDictionary[UntypedStorage, tuple[Tensor, Any]]]
_results = WeakKeyDictionary()
_NOTHING: Any = {}


class Switch(nn.Module):
    """Maps a base tensor to its value under the active task or blend.

    Only active modulators are submodules, and they are named by position. So an optimiser made
    from `parameters()` cannot reach another task, and compiled code is the same for every task.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tasks: dict[str, Modulator | Packed] = {}
        self.blend: dict[str, float] = {}
        self.active = nn.ModuleList()
        self.strengths: Tensor | None = None  # None for one task at full strength.

    def activate(self, blend: Mapping[str, float]) -> None:
        leaving = [task for task in self.blend if task in self.tasks and task not in blend]
        self.blend = {task: weight for task, weight in blend.items() if task in self.tasks}
        modulators = {task: self.modulator(task) for task in self.blend}
        self.tasks |= modulators
        self.active = nn.ModuleList(modulators.values())
        for task in leaving:
            self._pack(task)
        weights = list(self.blend.values())
        with torch.inference_mode(False):
            self.strengths = None if weights in ([], [1]) else torch.tensor(weights, device="cpu")
        self.forget()

    def forget(self) -> None:
        """Drop the result that is kept for reuse."""
        _results.pop(self, None)

    def modulator(self, task: str) -> Modulator:
        """Return a task's modulator, or a copy if the task is frozen and not active."""
        entry = self.tasks[task]
        return entry.unpack() if isinstance(entry, Packed) else entry

    def _pack(self, task: str) -> None:
        modulator = self.modulator(task)
        if any(p.requires_grad or p.is_meta for p in modulator.parameters()):
            return  # In training, or offloaded by hooks on this very module.
        watched = WeakValueDictionary[str, Tensor](modulator.named_parameters())
        self.tasks[task] = packed = Packed.of(modulator)
        del modulator
        if kept := dict(watched):  # Held elsewhere, as by an optimiser, so they must stay in use.
            self.tasks[task] = packed.unpack(kept)

    def forward(self, base: Tensor) -> Tensor:
        modulators = self._modules["active"]._modules.values()  # type: ignore[union-attr]
        if not modulators or base.is_meta:
            return base
        if torch.compiler.is_compiling():
            return self._compute(base)
        sources = [base]
        for each in modulators:
            sources += *each._parameters.values(), each._buffers["unit"]  # type: ignore[union-attr, arg-type]
        if not _may_reuse(sources):
            self.forget()
            self._refuse_unsynchronised()
            return self._compute(base)
        last = _results.get(self, _NOTHING).get(base.untyped_storage())
        if last and last[1] == state(sources):
            return lazy_copy(last[0])
        with torch.inference_mode(False), torch.no_grad():
            seen, result = watch(sources), self._compute(base)
            if seen:
                last = lazy_copy(result), seen
                _results[self] = WeakKeyDictionary({base.untyped_storage(): last})
        return result

    def _compute(self, base: Tensor) -> Tensor:
        with torch.autocast(base.device.type, enabled=False):
            if self.strengths is None:
                result = self.active[0](base)
            else:
                result = base
                for strength, modulator in zip(self.strengths, self.active, strict=True):
                    result = result + strength * (modulator(base) - base)
        if (result.dtype, result.stride()) == (base.dtype, base.stride()):
            return result
        return torch.empty_like(base).copy_(result)  # The layout decides which kernel a layer runs.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `to` reach the inactive tasks too, and round no factor to half precision."""

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype.itemsize < 4 else result

        self.forget()
        for entry in self.tasks.values():
            if isinstance(entry, Packed):
                entry.values = convert(entry.values)
            else:
                entry._apply(convert)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["tasks"] = list(self.blend)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: dict[str, Any], *_: Any
    ) -> None:
        """Refuse to write one task's factors over another's, whose keys are the same."""
        if (saved := metadata.get("tasks")) and self.blend and saved != list(self.blend):
            raise ValueError(
                f"This state dict holds the factors of {saved}, and {list(self.blend)} is active. "
                "Call set_adapter first, or move tasks with save_adapter and load_adapter."
            )

    def _refuse_unsynchronised(self) -> None:
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is None or not torch.is_grad_enabled():
            return
        if ddp not in _synchronised:
            _synchronised[ddp] = set(ddp._module_parameters)
        if any(p.requires_grad and p not in _synchronised[ddp] for p in self.parameters()):
            raise RuntimeError(
                f"The task {', '.join(map(repr, self.blend))} was not active when "
                "DistributedDataParallel was built, so its gradients would not be shared. "
                "Build DistributedDataParallel again after switching tasks."
            )


def _may_reuse(sources: list[Tensor]) -> bool:
    """Whether a result can outlive this call: no derivative needs it, and no tracer records it."""
    base = sources[0]
    if type(base) is not nn.Parameter or not is_eager():
        return False
    # On a GPU, a replayed graph can train the factors with nothing to show it.
    if base.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    learning = torch.is_grad_enabled() or not base.is_cpu
    return not (learning and any(each.requires_grad for each in sources))
