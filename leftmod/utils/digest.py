"""Hashes of tensors' content."""

import hashlib

import torch
from torch import Tensor

SMALL = 2**16


def digest(*tensors: Tensor, label: str = "") -> str:
    """Hash values, shapes and dtypes. The device and the memory layout make no difference."""
    hashed = hashlib.sha256(label.encode())
    for tensor in tensors:
        hashed.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.dtype == torch.float32 and tensor.numel() < SMALL:  # An adapter has hundreds.
            hashed.update(tensor.numpy(force=True).tobytes())
            continue
        for rows in torch.atleast_1d(tensor.detach()).split(256):
            copy = rows.to("cpu", memory_format=torch.contiguous_format, copy=True)
            hashed.update(copy.view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]
