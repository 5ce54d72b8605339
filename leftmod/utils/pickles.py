"""NVIDIA's pickles, and the files of torch before 1.6, as plain data.

torch has no safe reader for either. Nothing that a file names is imported: each of the few globals
that such files use has a stand-in here, and any other is refused.
"""

import io
import math
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, BinaryIO, Self

import numpy as np
import torch
from torch import Tensor

from leftmod.utils.limits import MAX_PICKLE_OPERATIONS, LimitError


class Record(dict[str, Any]):
    """The attributes of a TensorFlow network or a torch module."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class Array:
    """A numpy array's `tensor`. numpy's own unpickling trusts the state that it is given."""

    tensor: Tensor

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, fortran, content = state
        self.fill(content, dtype, shape, "F" if fortran else "C")

    def fill(self, content: bytes, dtype: "_Dtype", shape: Any, order: str) -> Self:
        values = dtype.read(content).reshape(shape, order=order)
        self.tensor = torch.from_numpy(values.astype(np.float32, order="C"))
        return self


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # The byte order.

    def read(self, content: bytes) -> Any:
        return np.frombuffer(content, np.dtype(str(self.code)))  # It refuses object dtypes.


def _tensor(storage: Tensor, offset: int, shape: Any, stride: Any, *_: Any) -> Tensor:
    if math.prod(shape) > len(storage):
        raise ValueError("A tensor is larger than its storage.")
    return storage.as_strided(shape, stride, offset)


_STORAGES = {"Float": "float", "Double": "double", "Half": "half", "BFloat16": "bfloat16"}
_STORAGES |= {"Long": "long", "Int": "int", "Byte": "uint8", "Bool": "bool"}
_CLASSES: dict[str, Any] = {
    **{f"torch.{name}Storage": getattr(torch, dtype) for name, dtype in _STORAGES.items()},
    "__builtin__.set": set,
    "argparse.Namespace": Record,
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "dnnlib.tflib.network.Network": Record,
    "dnnlib.util.EasyDict": Record,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": Array,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": lambda *_: Array(),
    "numpy.core.multiarray.scalar": lambda dtype, content: dtype.read(content).item(),
    "numpy.core.numeric._frombuffer": lambda *arguments: Array().fill(*arguments),
    "torch.Size": tuple,
    "torch.device": lambda kind, *_: str(kind),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": lambda content: unpickle(io.BytesIO(content)),
    "torch_utils.persistence._reconstruct_persistent_obj": lambda meta: Record(meta["state"]),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}
        self.room = len(file.getvalue())

    def persistent_load(self, pid: Any) -> Tensor:
        """Return a storage of torch's old format, whose values come after the pickles."""
        _, dtype, key, _, length, view = pid
        if key not in self.storages:
            self.room -= length * dtype.itemsize
            if self.room < 0 or view:
                raise pickle.UnpicklingError("A storage does not lie in the file.")
            self.storages[key] = torch.empty(length, dtype=dtype, device="cpu")
        return self.storages[key]

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if key in _CLASSES:
            return _CLASSES[key]
        if key in _FUNCTIONS:  # A new function each time, since a pickle can set attributes on it.
            return lambda *arguments: _FUNCTIONS[key](*arguments)
        raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {key}")  # As torch words it.


def unpickle(file: BinaryIO) -> Any:
    if file.read(1) != pickle.PROTO:  # So that another kind of file is not read in.
        raise pickle.UnpicklingError("It is not a binary pickle.")
    file.seek(0)
    content = io.BytesIO(file.read())
    first, _ = _next_pickle(content)
    if type(first) is not int or first != torch.serialization.MAGIC_NUMBER:
        return first
    # There follow a version, the machine's sizes, the object, and the order of its storages.
    _, _, (result, storages), (order, _) = (_next_pickle(content) for _ in range(4))
    for key in order:
        length, values = int.from_bytes(content.read(8), "little"), storages.pop(key)
        memory = values.view(torch.uint8).numpy()
        if (length, content.readinto(memory)) != (len(values), len(memory)):
            raise pickle.UnpicklingError("A storage is cut short.")
    if storages:
        raise pickle.UnpicklingError("A storage is missing.")
    return result


def _next_pickle(content: io.BytesIO) -> tuple[Any, dict[str, Tensor]]:
    start = content.tell()
    # The unpickler allocates whatever a length or a memo index asks for, so those are checked.
    argument: Any
    for count, (operation, argument, _) in enumerate(pickletools.genops(content)):
        if count > MAX_PICKLE_OPERATIONS:
            raise LimitError(
                f"it has over {MAX_PICKLE_OPERATIONS:,} operations, which is the limit"
            )
        if "PUT" in operation.name and argument > count + 1:
            raise pickle.UnpicklingError("A memo index is larger than the pickle.")
    content.seek(start)
    unpickler = _Unpickler(content)
    return unpickler.load(), unpickler.storages
