"""Changing how a module runs, for a while."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

# Held while a model's modules, modes or tasks change, or are listed. No forward pass holds it.
LOCK = threading.RLock()
_evaluators: Counter[nn.Module] = Counter()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run in eval mode. Each submodule gets its own mode back when the last thread is done."""
    with LOCK:
        held = [each for each in model.modules() if each.training or each in _evaluators]
        _evaluators.update(held)
        for module in held:
            module.training = False
    try:
        yield
    finally:
        with LOCK:
            _evaluators.subtract(held)
            for module in held:
                if not _evaluators[module]:
                    del _evaluators[module]
                    module.training = True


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
