"""The processes that a launcher started."""

import atexit
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import distributed

from leftmod.utils import private
from leftmod.utils.modes import LOCK

_borrowers: list[
    bool
] = []  # For each running job, whether Accelerate had no state before the first.


def processes() -> PartialState:
    """Join them. Unless told that there is no GPU, Accelerate would run each one on its own."""
    if "WORLD_SIZE" not in os.environ or distributed.is_initialized():
        return PartialState(cpu=not torch.accelerator.is_available())
    # Imported later, as any optimiser would, this keeps the group alive in its default arguments.
    importlib.import_module("torch.distributed.nn.functional")
    state = PartialState(cpu=not torch.accelerator.is_available())
    if state.device.type == "cpu":
        # A thread of Gloo's that frees a tensor while Python shuts down aborts the process.
        atexit.register(state.destroy_process_group)
    return state


@contextmanager
def leaving_no_state() -> Iterator[None]:
    """Let a later `Accelerator` of the caller's choose its own device, as if no job had run."""
    with LOCK:
        _borrowers.append(_borrowers[0] if _borrowers else not private.accelerate_state())
    try:
        yield
    finally:
        with LOCK:
            if _borrowers.pop() and not (_borrowers or distributed.is_initialized()):
                private.accelerate_state().clear()


@contextmanager
def together() -> Iterator[None]:
    """If any process meets a user's mistake in this block, all raise it, so that none waits."""
    processes()
    own = None
    try:
        yield
    except (ValueError, OSError) as error:
        own = error
    for each in (own, *gather_object([own])):
        if each is not None:
            raise each


def from_main[Result](job: Callable[[], Result]) -> Result:
    """Run a job on the main process, and give all of them its result."""
    with together():
        result = job() if processes().is_main_process else None
    return broadcast_object_list([result])[0]


@contextmanager
def held_by_main(lock: AbstractContextManager[None]) -> Iterator[None]:
    """Enter a context on the main process alone. If it is refused, all of them stop."""
    with ExitStack() as stack:
        from_main(lambda: stack.enter_context(lock))
        yield
