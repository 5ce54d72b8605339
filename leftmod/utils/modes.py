"""How a module runs, and changing that for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.autograd import forward_ad


def is_eager() -> bool:
    """Whether operations just run: nothing compiles, traces, transforms or counts them."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (transformed or torch._C._len_torch_dispatch_stack())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run in eval mode, and then give each submodule its own mode back."""
    modes = {module: vars(module)["training"] for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Let gradients pass through a model without being taken for its parameters."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
