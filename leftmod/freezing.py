"""Keeping a base exactly as it is while adapters train, and letting it go again."""

from torch import nn

from leftmod.injection import pin_to_eval
from leftmod.modulators import Modulator

_WAS_TRAINABLE = "_left_was_trainable"
# Buffers that a forward pass in training mode updates: those of batch and instance norm, of
# spectral norm in both styles, and NVIDIA's mean style.
_STATISTICS = {"running_mean", "_u", "weight_u", "w_avg"}


def freeze(model: nn.Module) -> None:
    modules = [module for module in model.modules() if not isinstance(module, Modulator)]
    for module in modules:  # All are noted before any is changed, since parameters may be tied.
        if trainable := [name for name, p in module.named_parameters("", False) if p.requires_grad]:
            vars(module).setdefault(_WAS_TRAINABLE, trainable)
    for module in modules:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False).grad = None
        if any(name in _STATISTICS for name, _ in module.named_buffers(recurse=False)):
            pin_to_eval(module, True)


def thaw(model: nn.Module) -> None:
    for module in model.modules():
        trainable = vars(module).pop(_WAS_TRAINABLE, ())
        for name, parameter in module.named_parameters(recurse=False):
            if name in trainable:
                parameter.requires_grad_(True)
        pin_to_eval(module, False)
