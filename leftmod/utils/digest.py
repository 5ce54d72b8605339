"""Hashes of tensors' content."""

import hashlib
from collections.abc import Buffer, Iterable, Iterator

import torch
from torch import Tensor


def digest(*tensors: Tensor, label: str = "") -> str:
    """Hash values, shapes and dtypes. The device and the memory layout make no difference."""

    def parts() -> Iterator[Buffer]:
        for tensor in tensors:
            yield describe(tensor)
            for rows in torch.atleast_1d(tensor.detach()).split(256):
                copy = rows.to("cpu", memory_format=torch.contiguous_format, copy=True)
                yield copy.view(torch.uint8).numpy().data

    return hashed(parts(), label)


def describe(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{list(tensor.shape)}".encode()


def hashed(parts: Iterable[Buffer], label: str) -> str:
    total = hashlib.sha256(label.encode())
    for part in parts:
        total.update(part)
    return total.hexdigest()[:32]
