"""Checkpoints of microsoft/StyleSwin. The weights' shapes give the architecture."""

import math
import re

from leftmod.formats import rosinality
from leftmod.formats.source import Source
from leftmod.formats.weights import NoDiscriminatorError, Weights
from leftmod.models.stylegan2 import DiscriminatorConfig
from leftmod.models.styleswin import SwinConfig, SwinGenerator, WaveletDiscriminator

# The layers that upstream does not scale at run time.
_PLAIN = re.compile(r".*(qkv|proj|fc1|fc2|reduction|to_rgbs\.\d+\.conv)\.weight")
_IN_BLOCK = {
    "affine": "style",
    "halves": "attn",
    "position_bias": "relative_position_bias_table",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


def generator_key(ours: str) -> str:
    match ours.split("."):
        case ["synthesis", "blocks", index, *names]:
            stage, block = divmod(int(index), 2)
            inner = ".".join(_IN_BLOCK.get(name, name) for name in names)
            return f"layers.{stage}.blocks.{block}.{inner}"
        case ["synthesis", "grows", index, *names]:
            return f"layers.{index}.upsample.{'.'.join(names)}"
        case ["synthesis", "to_rgbs", index, name]:
            return f"to_rgbs.{index}.conv.{name}"
    return rosinality.generator_key(ours)


def discriminator_key(ours: str) -> str:
    match ours.split("."):
        case ["from_bands", index, name]:
            return f"from_rgbs.{index}.conv.{int(name == 'bias')}.{name}"
        case ["blocks", index, *names]:
            return f"convs.{index}.{rosinality.BLOCK['.'.join(names)]}"
    return rosinality.discriminator_key(ours)


def recognises(source: Source) -> bool:
    generator = Weights(source.state("g_ema", "g"), source.path)
    if generator.has("style."):
        return generator.has("layers.0.blocks.")
    return Weights(source.state("d"), source.path).has("from_rgbs.0.conv.")


def read_generator(source: Source) -> SwinGenerator:
    weights = Weights(source.state("g_ema", "g"), source.path)
    stages = range(max(0, weights.highest("layers."), weights.highest("to_rgbs.")) + 1)
    tables = [f"layers.{i}.blocks.0.attn.0.relative_position_bias_table" for i in stages]
    widths = tuple(weights.size(f"layers.{i}.blocks.0.proj.weight") for i in stages)
    config = SwinConfig(
        widths=widths,
        heads=tuple(2 * weights.size(table, -1) for table in tables),
        windows=tuple((math.isqrt(weights.size(table)) + 1) // 2 for table in tables),
        z_dim=weights.size("style.1.weight", -1),
        w_dim=weights.size("style.1.weight"),
        mapping_depth=weights.highest("style."),
        mlp_ratio=weights.size("layers.0.blocks.0.mlp.fc1.weight") // widths[0],
    )
    for key in filter(_PLAIN.fullmatch, list(weights.tensors)):
        weights.tensors[key] = weights[key].float() * weights[key][0].numel() ** 0.5
    for stage in stages:
        _add_bias(weights, f"to_rgbs.{stage}.bias", into=f"to_rgbs.{stage}.conv.bias")
    rosinality.rescale_mapping(weights, source)
    return weights.assemble(lambda: SwinGenerator(config), generator_key)


def read_discriminator(source: Source) -> WaveletDiscriminator:
    weights = Weights(source.state("d"), source.path)
    if not weights.has("from_rgbs."):
        raise NoDiscriminatorError(source.path)
    if any(key.endswith(".weight_orig") for key in weights.tensors):
        _fold_spectral_norm(weights)
    levels = range(weights.highest("from_rgbs."), -1, -1)
    widths = tuple(weights.size(f"from_rgbs.{level}.conv.1.bias") for level in levels)
    config = DiscriminatorConfig(widths=widths)
    return weights.assemble(lambda: WaveletDiscriminator(config), discriminator_key)


def _fold_spectral_norm(weights: Weights) -> None:
    """Give the weights the values, and the names, that a network without it would need."""
    for key in [k.removesuffix("_orig") for k in weights.tensors if k.endswith(".weight_orig")]:
        weight, u, v = (weights[f"{key}_{name}"].float() for name in ("orig", "u", "v"))
        weights.tensors[key] = weight * (len(v) ** 0.5 / (u @ weight.flatten(1) @ v))
    _add_bias(weights, "final_linear.1.bias", into="final_linear.0.bias")
    for name in ("weight", "bias"):
        weights.tensors[f"final_linear.1.{name}"] = weights[f"final_linear.2.{name}"]
        del weights.tensors[f"final_linear.2.{name}"]


def _add_bias(weights: Weights, key: str, into: str) -> None:
    weights.tensors[into] = weights[into].float() + weights[key].flatten()
