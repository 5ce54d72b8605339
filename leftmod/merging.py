"""Baking the active weights into a plain copy of a model."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from leftmod.adapters import Model, adapted_tensors, unwrap
from leftmod.origin import forget_origin
from leftmod.switch import Switch


def merge(model: Model) -> Model:
    """Return an independent copy with the active task or blend baked in, and no adapters.

    A weight that was normalised becomes a plain one, since normalising it again would undo the
    adapter. The model itself does not change.
    """
    merged = copy.deepcopy(model)
    active = [entry for entry in adapted_tensors(merged) if entry[3].active]
    unwrap(merged)
    baked: dict[Switch, Tensor] = {}  # Tied weights stay tied.
    for key, layer, name, switch in active:
        _remove_normalisation(layer, name)
        base = getattr(layer, name)
        if base.is_meta:
            raise ValueError(f"{key} is offloaded. Load the whole model onto a device to merge it.")
        if name in vars(layer) and layer._forward_pre_hooks:
            raise ValueError(f"A hook recomputes {key}, which would undo the merge. Remove it.")
        if switch not in baked:
            with torch.no_grad():
                value = switch(base)
            is_parameter = isinstance(base, nn.Parameter)
            baked[switch] = nn.Parameter(value, base.requires_grad) if is_parameter else value
        setattr(layer, name, baked[switch])
    if active:
        forget_origin(merged)
    return merged


def _remove_normalisation(layer: nn.Module, name: str) -> None:
    if parametrize.is_parametrized(layer, name):
        # Removal edits the layer's class, which a deep copy shares with its original.
        shared = type(layer)
        layer.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        layer.get_submodule("parametrizations").eval()
        with torch.enable_grad():  # Otherwise the weight would come back as a buffer.
            parametrize.remove_parametrizations(layer, name)
    for hook in list(layer._forward_pre_hooks.values()):
        if isinstance(hook, SpectralNorm) and hook.name == name:
            nn.utils.remove_spectral_norm(layer, name)
        elif isinstance(hook, WeightNorm) and hook.name == name:
            nn.utils.remove_weight_norm(layer, name)
