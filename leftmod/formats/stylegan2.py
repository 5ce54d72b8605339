"""StyleGAN2 from weights under any naming. Their shapes give the architecture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leftmod.formats.weights import Weights
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator, GeneratorConfig

MAX_LEVELS = 12  # 8192 px.
KeyOf = Callable[[str], str]


def generator_from(
    weights: Weights, key_of: KeyOf, levels: int, mean: Any, classes: int = 0, **config: Any
) -> Generator:
    """`mean` is the file's mean style, if it has one, and `config` what the shapes do not tell."""
    _check(weights, levels)
    widths = tuple(weights.size(key_of(f"synthesis.convs.{2 * i}.bias")) for i in range(levels))
    w_dim = weights.size(key_of("synthesis.convs.0.affine.weight"), -1)
    z_dim = weights.size(key_of("mapping.layers.0.weight"), -1) - (w_dim if classes else 0)
    settings = GeneratorConfig(widths=widths, z_dim=z_dim, w_dim=w_dim, classes=classes, **config)

    rng = torch.Generator().manual_seed(0)
    for index in range(2 * levels - 1):  # Early checkpoints store no noise maps.
        key, side = key_of(f"synthesis.convs.{index}.stored_noise"), 4 << (index + 1) // 2
        weights.tensors.setdefault(key, torch.randn(side, side, generator=rng))
    for level, width in enumerate(widths):  # A grey generator draws all three channels alike.
        weight, bias = (key_of(f"synthesis.to_rgbs.{level}.{n}") for n in ("weight", "bias"))
        if (weights[weight].numel(), weights[bias].numel()) == (width, 1):
            weights.tensors |= {k: weights[k].reshape(1, -1).expand(3, -1) for k in (weight, bias)}

    generator = weights.assemble(lambda: Generator(settings), key_of)
    if isinstance(mean, Tensor) and mean.numel() == w_dim:
        generator.set_mean_style(mean)
    return generator


def discriminator_from(
    weights: Weights, key_of: KeyOf, levels: int, **config: Any
) -> Discriminator:
    _check(weights, levels)
    inputs = [weights.size(key_of(f"blocks.{index}.conv.bias")) for index in range(levels - 1)]
    widths = (weights.size(key_of("conv.bias")), *reversed(inputs))
    if weights[key := key_of("from_rgb.weight")].numel() == widths[-1]:
        # A grey discriminator sees the channels' mean. Its gain falls by the other root of three.
        weights.tensors[key] = weights[key].reshape(-1, 1).expand(-1, 3) / 3**0.5
    settings = DiscriminatorConfig(widths=widths, **config)
    return weights.assemble(lambda: Discriminator(settings), key_of)


def _check(weights: Weights, levels: int) -> None:
    if not 1 <= levels <= MAX_LEVELS:
        raise ValueError(f"{weights.path} is damaged, or is for images above {2 << MAX_LEVELS} px.")
