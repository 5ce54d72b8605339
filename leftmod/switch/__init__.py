"""All tasks' modulators for one tensor, and the choice among them."""

import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Self
from urllib.parse import quote, unquote

import torch
from torch import Tensor, nn

from leftmod.modulators import Modulator
from leftmod.packing import Packed
from leftmod.switch import scopes
from leftmod.switch.scopes import Choice
from leftmod.utils import private
from leftmod.utils.modes import LOCK
from leftmod.utils.read_only import read_only

LABEL = "task="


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
        self.strengths: Tensor | None = None
        self.window = _Window(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "window"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"window": _Window(self)})

    def activate(self, blend: Mapping[str, float]) -> None:
        leaving = [task for task in self.blend if task in self.tasks and task not in blend]
        choice = self.choose(blend)
        self.tasks |= zip(choice.blend, choice.modulators, strict=True)
        self.blend, self.strengths = dict(choice.blend), choice.strengths
        self.active = nn.ModuleList(choice.modulators)
        for task in leaving:
            self._pack(task)

    def choose(self, blend: Mapping[str, float]) -> Choice:
        """Return the part of a blend that this switch has."""
        own = {task: weight for task, weight in blend.items() if task in self.tasks}
        weights = list(own.values())
        with torch.inference_mode(False):
            strengths = None if weights in ([], [1]) else torch.tensor(weights, device="cpu")
        return Choice(own, tuple(map(self.modulator, own)), strengths)

    def choice(self) -> Choice:
        """Return what applies here: in this thread, or in the forward pass being recomputed."""
        if torch.compiler.is_dynamo_compiling():
            return self.window.choice
        found = scopes.resolve(self, self._active_choice)
        if not torch.is_grad_enabled():
            return found
        factors = [p for each in found.modulators for p in each.parameters() if p.requires_grad]
        if factors:
            found.kept = None
        if private.escapes_ddp(factors):
            raise RuntimeError(
                f"The task {', '.join(map(repr, found.blend))} was not active when "
                "DistributedDataParallel was built, so its gradients would not be shared. "
                "Build DistributedDataParallel again after switching tasks."
            )
        return found

    def _active_choice(self) -> Choice:
        active: Any = self._modules["active"]
        return Choice(self.blend, tuple(active._modules.values()), self.strengths)

    def modulator(self, task: str) -> Modulator:
        """Return a task's modulator, or a copy if the task is frozen and not active."""
        entry = self.tasks[task]
        return entry.unpack() if isinstance(entry, Packed) else entry

    def _pack(self, task: str) -> None:
        modulator = self.modulator(task)
        in_use = any(p.requires_grad or p.is_meta for p in modulator.parameters())
        if in_use or private.is_sharded(modulator):  # Offloading and FSDP hold this very module.
            return
        watched = weakref.WeakValueDictionary[str, Tensor](modulator.named_parameters())
        self.tasks[task] = packed = Packed.of(modulator)
        del modulator
        if kept := dict(watched):  # Held elsewhere, as by an optimiser, so they must stay in use.
            self.tasks[task] = packed.unpack(kept)

    def forward(self, base: Tensor, sharded: bool = False) -> Tensor:
        """Return the adapted value. `sharded` says that FSDP manages the layer."""
        choice = self.choice()
        if not choice.modulators or base.is_meta:
            return base
        if sharded:
            _require_sharded(choice)
        if not private.is_eager():
            return compute(base, choice)
        if choice.kept is None or sharded or type(base) is not nn.Parameter:
            return read_only(compute(base, choice))
        sources = [base, *(p for each in choice.modulators for p in each._parameters.values())]
        return _kept(choice, base, sources)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `to` reach the inactive tasks too, and round no factor to half precision."""

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype.itemsize < 4 else result

        with LOCK:
            chosen = [scope.choices.get(self, Choice()) for scope in scopes.OPEN]
        for entry in (*self.tasks.values(), *(m for each in chosen for m in each.modulators)):
            if isinstance(entry, Packed):
                entry.values = convert(entry.values)
            else:
                entry._apply(convert)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Name the active tasks in a key, which survives safetensors and any copy of the dict."""
        if self.blend:
            destination[prefix + self._label()] = torch.zeros(1)

    def _load_from_state_dict(self, state: Any, prefix: str, *_: Any) -> None:
        """Refuse to write one task's factors over another's, whose keys are the same."""
        for key in state if self.blend else ():
            if key.startswith(prefix + LABEL) and key != prefix + self._label():
                saved = [*map(unquote, key.removeprefix(prefix + LABEL).split("+"))]
                raise ValueError(
                    f"This state dict holds the factors of {saved}, and {list(self.blend)} is "
                    "active. Call set_adapter first, or use save_adapter and load_adapter."
                )

    def _label(self) -> str:
        return LABEL + "+".join(quote(task, "").replace(".", "%2E") for task in self.blend)

    def __getattr__(self, name: str) -> Any:
        # torch's distributed checkpoints look up each key of a state dict as an attribute.
        return None if name.startswith(LABEL) else super().__getattr__(name)


class _Window(ModuleType):
    """Shows a switch's choice to `torch.compile`.

    It does not trace how a Python module gets an attribute, but reads it afresh at every call. So
    compiled code follows each thread's scope, with the chosen factors as its inputs.
    """

    def __init__(self, switch: Switch) -> None:
        super().__init__("window")
        self.switch = weakref.ref(switch)

    @property
    def choice(self) -> Choice:
        # From now on, compiled code reads it without compiling the reader. Set up any sooner, that
        # would import the compiler into every program.
        reader = torch.compiler.disable(lambda window: window.switch().choice())
        _Window.choice = property(reader)  # type: ignore[assignment, method-assign]
        return self.choice


def compute(base: Tensor, choice: Choice) -> Tensor:
    """Apply a choice to a base. The result is like the base, but never in float8."""
    if not base.requires_grad:  # Casting hooks replace its data before the backward pass needs it.
        base = base.detach().float() if base.dtype.itemsize == 1 else base.detach()
    with torch.autocast(base.device.type, enabled=False):
        if choice.strengths is None:
            result = choice.modulators[0](base)
        else:
            result = base
            for strength, modulator in zip(choice.strengths, choice.modulators, strict=True):
                result = result + strength * (modulator(base) - base)
    if (result.dtype, result.stride()) == (base.dtype, base.stride()):
        return result
    return torch.empty_like(base).copy_(result)  # The layout decides which kernel a layer runs.


def _kept(choice: Choice, base: Tensor, sources: list[Any]) -> Tensor:
    """Return a scope's result for a base, which is computed once unless the model is training."""
    kept, recording = choice.kept, torch.is_grad_enabled()
    training = any(x.requires_grad and (recording or x.grad is not None) for x in sources)
    if kept is None or training or (base.is_cuda and torch.cuda.is_current_stream_capturing()):
        choice.kept = None
        return read_only(compute(base, choice))
    state = [*map(private.writes_to, sources)]
    last = kept.get(memory := base.untyped_storage())
    if last is None or last[1] != state:
        with torch.inference_mode(False), torch.no_grad():
            last = kept[memory] = read_only(compute(base, choice)), state
    return last[0]


def _require_sharded(choice: Choice) -> None:
    for task, modulator in zip(choice.blend, choice.modulators, strict=True):
        learning = torch.is_grad_enabled() and any(p.requires_grad for p in modulator.parameters())
        if learning and not private.is_sharded(modulator):
            raise RuntimeError(
                f"The task {task!r} was not active when FSDP sharded the model, so its gradients "
                "would not be shared. Call wrap or set_adapter before sharding."
            )
