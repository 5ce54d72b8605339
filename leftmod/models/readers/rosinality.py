"""Checkpoints of rosinality/stylegan2-pytorch. The weights' shapes give the architecture."""

from collections.abc import Mapping

from leftmod.models.readers.source import Source
from leftmod.models.readers.stylegan2 import discriminator_from, generator_from
from leftmod.models.readers.weights import NoDiscriminatorError, Weights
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
    if isinstance(pace := arguments.get("lr_mlp"), int | float) and pace != 0.01:
        weights.scale("style.", pace / 0.01)
