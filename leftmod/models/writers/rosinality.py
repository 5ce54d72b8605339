"""A StyleGAN2 as a checkpoint of rosinality/stylegan2-pytorch.

That code builds only its own widths, with latents as long as styles. A narrower network is padded
with zeros to fit, which leaves its images as they were.
"""

import copy
import math
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from leftmod.models.readers.rosinality import generator_key
from leftmod.models.stylegan2 import Generator

_WIDEST = 512  # Up to 32 px. From 64 px on, the widths are 256, 128... times the multiplier.
_BLUR = torch.outer(*[torch.tensor([1, 3, 3, 1]) / 4] * 2)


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
