"""Telling whether tensors have been written to through torch or NumPy.

A tensor's version counter misses `.data` and fused optimisers. Copy-on-write misses neither: any
writer must first clear that mark from the memory. With no copy left, clearing it moves nothing.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

lazy_copy = torch._lazy_clone  # It shares its memory until either side is written to.
_is_marked = torch._C._is_cow_tensor
# The memory holds a new object for each marking, so that one watcher's hides no write from another.
_MARKING = "_left_marking"
_marking = threading.Lock()


def watch(tensors: Sequence[Tensor]) -> list[Any] | None:
    """Return what `state` gives until one of them changes, or None if that cannot be told."""
    for tensor in tensors:
        # Memory that cannot be resized belongs to a file, or is shared with NumPy.
        plain = type(tensor) in (Tensor, nn.Parameter) and (tensor.is_cpu or tensor.is_cuda)
        if not plain or not (memory := tensor.untyped_storage()).resizable():
            return None
        if tensor.is_cpu and memory.is_shared():
            return None
        with _marking:
            if not _is_marked(tensor) or not hasattr(memory, _MARKING):
                try:
                    lazy_copy(tensor.detach())
                except RuntimeError:  # Its allocator cannot be marked, as that of pinned memory.
                    return None
                setattr(memory, _MARKING, object())
    return state(tensors) or None


def state(tensors: Sequence[Tensor]) -> list[Any]:
    """Return nothing if one of them has lost its mark."""
    if not all(map(_is_marked, tensors)):
        return []
    markings = [getattr(memory, _MARKING, None) for memory in map(Tensor.untyped_storage, tensors)]
    return [*markings, *map(Tensor.storage_offset, tensors), *map(Tensor.stride, tensors)]


def take_from_file(parameter: Tensor) -> None:
    """Read in a parameter that is mapped from a file, as safetensors leaves it, to be watchable."""
    if type(parameter) is nn.Parameter and parameter.is_cpu:
        memory = parameter.untyped_storage()
        if not memory.resizable() and not (memory.is_shared() or parameter.is_pinned()):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.clone()
