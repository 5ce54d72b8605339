"""Checkpoints of rosinality/stylegan2-pytorch. The weights' shapes give the architecture."""

import argparse
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator, GeneratorConfig
from leftmod.models.weights import NoDiscriminatorError, assemble, required

# The ends of our keys, and the ends of theirs.
_STYLED_CONV = {
    "affine.weight": "conv.modulation.weight",
    "affine.bias": "conv.modulation.bias",
    "weight": "conv.weight",
    "bias": "activate.bias",
    "noise_strength": "noise.weight",
}
_TO_RGB = _STYLED_CONV | {"bias": "bias"}
_BLOCK = {
    "conv.weight": "conv1.0.weight",
    "conv.bias": "conv1.1.bias",
    "down.weight": "conv2.1.weight",
    "down.bias": "conv2.2.bias",
    "shortcut.weight": "skip.1.weight",
}
_OUTSIDE_BLOCKS = {
    "from_rgb.weight": "convs.0.0.weight",
    "from_rgb.bias": "convs.0.1.bias",
    "conv.weight": "final_conv.0.weight",
    "conv.bias": "final_conv.1.bias",
    "dense.weight": "final_linear.0.weight",
    "dense.bias": "final_linear.0.bias",
    "out.weight": "final_linear.1.weight",
    "out.bias": "final_linear.1.bias",
}


def generator_key(ours: str) -> str:
    match ours.split(".", 3):
        case ["mapping", "layers", index, name]:
            return f"style.{int(index) + 1}.{name}"
        case ["synthesis", "convs", index, "stored_noise"]:
            return f"noises.noise_{index}"
        case ["synthesis", "convs", index, name]:
            return f"{'conv1' if index == '0' else f'convs.{int(index) - 1}'}.{_STYLED_CONV[name]}"
        case ["synthesis", "to_rgbs", index, name]:
            return f"{'to_rgb1' if index == '0' else f'to_rgbs.{int(index) - 1}'}.{_TO_RGB[name]}"
    return {"synthesis.constant": "input.input"}[ours]


def discriminator_key(ours: str) -> str:
    match ours.split(".", 2):
        case ["blocks", index, name]:
            return f"convs.{int(index) + 1}.{_BLOCK[name]}"
    return _OUTSIDE_BLOCKS[ours]


def read_generator(path: Path) -> Generator:
    state = _state(path, "g_ema", "g")
    if any("weight_modulation" in key for key in state):
        raise ValueError(f"{path} is an LFS-GAN adapter, not a base. Pass the base that it adapts.")
    if not any(key.startswith(("conv1.", "to_rgb1.")) for key in state):
        raise ValueError(
            f"{path} holds no StyleGAN2 generator in rosinality's format. Pass a file that does, "
            "or build the model with its own code and call leftmod.wrap on it."
        )
    size = _sizer(state, path)
    levels = 1 + max(_count(state, "to_rgbs"), (_count(state, "convs") + 1) // 2)
    config = GeneratorConfig(
        widths=tuple(
            size(generator_key(f"synthesis.convs.{2 * level}.bias"), 0) for level in range(levels)
        ),
        z_dim=size("style.1.weight", -1),
        w_dim=size("style.1.weight", 0),
        mapping_depth=_count(state, "style") - 1,
    )
    rng = torch.Generator().manual_seed(0)
    for index in range(2 * levels - 1):  # Early checkpoints store no noise maps.
        side = 4 << (index + 1) // 2
        state.setdefault(f"noises.noise_{index}", torch.randn(side, side, generator=rng))
    return assemble(lambda: Generator(config), state, path, generator_key)


def read_discriminator(path: Path) -> Discriminator:
    state = _state(path, "d")
    if not any(key.startswith(("final_conv.", "final_linear.")) for key in state):
        raise NoDiscriminatorError(path)
    size = _sizer(state, path)
    inputs = [size(f"convs.{i}.conv1.1.bias", 0) for i in range(1, _count(state, "convs"))]
    config = DiscriminatorConfig(widths=(size("final_conv.1.bias", 0), *reversed(inputs)))
    return assemble(lambda: Discriminator(config), state, path, discriminator_key)


def _state(path: Path, *parts: str) -> dict[str, Tensor]:
    """Return the first of `parts` in the file, or the file itself if it is one state dict."""
    with path.open("rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
        try:
            content: Any = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # Bytes of another kind can raise nearly anything in pickle.
            raise ValueError(
                f"Cannot open {path}: it is damaged, is not a PyTorch checkpoint, or holds code, "
                "which is never run. Pass a rosinality StyleGAN2 checkpoint."
            ) from error
    if not isinstance(content, Mapping):
        return {}
    state = next((content[p] for p in parts if isinstance(content.get(p), Mapping)), content)
    return {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value for key, value in state.items()
    }


def _count(state: Mapping[str, Tensor], prefix: str) -> int:
    """Return one more than the highest index that follows `prefix` in a key."""
    matches = (re.match(rf"{prefix}\.(\d\d?)\.", key) for key in state)
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def _sizer(state: Mapping[str, Tensor], path: Path) -> Callable[[str, int], int]:
    return lambda key, axis: torch.atleast_1d(required(state, key, path)).shape[axis]
