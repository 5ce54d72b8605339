"""Checkpoints of rosinality/stylegan2-pytorch. The weights' shapes give the architecture.

That code builds only its own widths, with latents as long as styles. A narrower network is written
padded with zeros, which leaves its images as they were.
"""

import copy
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from leftmod.formats.source import Source
from leftmod.formats.stylegan2 import discriminator_from, generator_from
from leftmod.formats.weights import NoDiscriminatorError, Weights
from leftmod.models.stylegan2 import Discriminator, Generator

# The ends of our keys, and the ends of theirs.
_STYLED_CONV = {
    "affine.weight": "conv.modulation.weight",
    "affine.bias": "conv.modulation.bias",
    "weight": "conv.weight",
    "bias": "activate.bias",
    "noise_strength": "noise.weight",
}
_TO_RGB = _STYLED_CONV | {"bias": "bias"}
BLOCK = {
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
_WIDEST = 512  # Up to 32 px. From 64 px on, the widths are 256, 128... times the multiplier.
_BLUR = torch.outer(*[torch.tensor([1, 3, 3, 1]) / 4] * 2)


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
            return f"convs.{int(index) + 1}.{BLOCK[name]}"
    return _OUTSIDE_BLOCKS[ours]


def recognises(source: Source) -> bool:
    generator = Weights(source.state("g_ema", "g"), source.path)
    if generator.has("style."):
        return generator.has("conv1.", "to_rgb1.")
    return Weights(source.state("d"), source.path).has("convs.0.0.weight")


def read_generator(source: Source) -> Generator:
    weights = Weights(source.state("g_ema", "g"), source.path)
    levels = 2 + max(weights.highest("to_rgbs."), weights.highest("convs.") // 2)
    rescale_mapping(weights, source)
    # An exported latent is padded to the size of a style, with entries that are never read.
    first = weights["style.1.weight"]
    if first.ndim == 2 and first.shape[1] > first.shape[0]:
        raise ValueError(
            f"The mapping in {source.path} takes more than a latent, so it is probably a fork's "
            "class-conditional one. Build it with its own code, and call leftmod.wrap on it."
        )
    if first.ndim == 2 and (z_dim := int(first.any(0).sum())) > 0 and not first[:, z_dim:].any():
        weights.tensors["style.1.weight"] = first[:, :z_dim] * (z_dim / first.shape[1]) ** 0.5
    mean, depth = source.entry("latent_avg"), weights.highest("style.")
    return generator_from(weights, generator_key, levels, mean, mapping_depth=depth)


def read_discriminator(source: Source) -> Discriminator:
    weights = Weights(source.state("d"), source.path)
    if not weights.has("final_conv.", "final_linear."):
        raise NoDiscriminatorError(source.path)
    return discriminator_from(weights, discriminator_key, weights.highest("convs.") + 1)


def rescale_mapping(weights: Weights, source: Source) -> None:
    """Bring a mapping that was trained with another `lr_mlp` to the usual one."""
    arguments = source.entry("args")
    arguments = arguments if isinstance(arguments, Mapping) else getattr(arguments, "__dict__", {})
    if isinstance(lr_multiplier := arguments.get("lr_mlp"), int | float) and lr_multiplier != 0.01:
        weights.scale("style.", lr_multiplier / 0.01)


def write_rosinality(generator: Generator, path: Path) -> None:
    _require_expressible(generator)
    config = generator.config
    multiplier = max([1, *(math.ceil(w / (256 >> i)) for i, w in enumerate(config.widths[4:]))])
    widths = [_WIDEST if i < 4 else multiplier * 4096 >> i for i in range(len(config.widths))]
    side = max(config.z_dim, config.w_dim)
    with torch.device("meta"):
        wide = Generator(replace(config, widths=tuple(widths), z_dim=side, w_dim=side, noise=True))

    ours = generator.state_dict()
    state = {
        generator_key(key): _as_upstream(key, _padded(key, ours.get(key), slot.shape))
        for key, slot in wide.state_dict().items()
    }
    for level in range(len(widths) - 1):
        state[f"convs.{2 * level}.conv.blur.kernel"] = _BLUR
        state[f"to_rgbs.{level}.upsample.kernel"] = _BLUR
    arguments = {
        "size": generator.resolution,
        "latent": side,
        "n_mlp": config.mapping_depth,
        "channel_multiplier": multiplier,
    }
    mean = _padded("mean", generator.mean_style()[0], torch.Size([side]))
    with path.open("wb") as file:
        torch.save({"g_ema": state, "g": state, "latent_avg": mean, "args": arguments}, file)


def _padded(key: str, tensor: Tensor | None, shape: torch.Size) -> Tensor:
    result = torch.zeros(shape)
    if tensor is not None:  # A weight is divided by the root of its inputs when it is used.
        gain = (shape[1] / tensor.shape[1]) ** 0.5 if key.endswith("weight") else 1
        result[tuple(map(slice, tensor.shape))] = gain * tensor
    return result


def _as_upstream(key: str, tensor: Tensor) -> Tensor:
    if re.search(r"to_rgbs\.\d+\.bias", key):
        return tensor.view(1, 3, 1, 1)
    if key.endswith("stored_noise"):
        return tensor[None, None]
    return tensor[None] if tensor.ndim > 2 else tensor


@torch.no_grad()
def _require_expressible(generator: Generator) -> None:
    config, lack = generator.config, None
    if config.classes:
        lack = "classes"
    elif max(config.widths[:4]) > _WIDEST or generator.resolution > 1024:
        lack = "layers as large as this generator's"
    elif config.clamp is not None:  # NVIDIA's usual limit of 256 is seldom reached.
        free = copy.deepcopy(generator)
        for layer in (*free.synthesis.convs, *free.synthesis.to_rgbs):
            layer.clamp = None
        z = torch.randn(8, generator.z_dim, generator=torch.Generator().manual_seed(0))
        if (free(z).clamp(-1, 1) - generator(z).clamp(-1, 1)).abs().max() > 1 / 255:
            lack = "clamp on its activations, which this generator's images depend on"
    if lack:
        raise ValueError(f"rosinality's code has no {lack}. Pass --format onnx.")
