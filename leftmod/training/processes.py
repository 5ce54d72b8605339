"""The processes that a launcher started."""

from collections.abc import Callable
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

Result = TypeVar("Result")


def processes() -> PartialState:
    """Join them. Unless told that there is no GPU, Accelerate would run each one on its own."""
    return PartialState(cpu=not torch.accelerator.is_available())


def from_main(job: Callable[[], Result]) -> Result:
    """Run a job on the main process. All get its result, or the ValueError that it raises."""
    result: object = None
    if processes().is_main_process:
        try:
            result = job()
        except ValueError as error:
            result = error
    (shared,) = broadcast_object_list([result])
    if isinstance(shared, ValueError):
        raise shared
    return shared
