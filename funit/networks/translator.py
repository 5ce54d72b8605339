"""The generator: a content encoder, a class encoder, and a decoder that the class code steers."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from funit.networks.compact import FrozenClassEncoder, PoseDecoder, PoseEncoder, resized
from funit.networks.config import TranslatorConfig as TranslatorConfig
from funit.networks.layers import Conv, UpConv, channels_last, normalised, padded
from leftmod.utils import rng


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Conv(width, width, 3, bias=False) for _ in range(2))

    def forward(self, x: Tensor, styles: Tensor | None = None) -> Tensor:
        """`styles` [b, conv, shift or scale, channels, 1, 1] turn the norms into AdaIN."""
        y = x
        for index, conv in enumerate(self.convs):
            y = normalised(conv(y.relu() if index else y))
            if styles is not None:
                y = y * styles[:, index, 1] + styles[:, index, 0]
        return x + y


class ContentEncoder(nn.Module):
    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        downs = (Conv(a, b, 4, bias=False) for a, b in pairwise(config.widths))
        self.convs = nn.ModuleList([Conv(3, config.width, 7, bias=False), *downs])
        self.blocks = nn.Sequential(*(Residual(config.widths[-1]) for _ in range(config.blocks)))

    def forward(self, images: Tensor) -> Tensor:
        x = channels_last(images)
        for conv in self.convs:
            x = normalised(conv(x)).relu_()
        return self.blocks(x)


class ClassEncoder(nn.Module):
    """Images -> one code each, [k, code_dim]."""

    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        widths = [config.width << min(level, 2) for level in range(config.class_downs + 1)]
        downs = (Conv(a, b, 4) for a, b in pairwise(widths))
        self.convs = nn.ModuleList([Conv(3, config.width, 7), *downs])
        self.out = _dense(widths[-1], config.code_dim)

    def forward(self, images: Tensor) -> Tensor:
        x = channels_last(_at_least(images, 1 << len(self.convs) - 1))
        for conv in self.convs:
            x = conv(x).relu_()
        return self.out(x.mean((2, 3)))


class Decoder(nn.Module):
    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        widths, self.joint_norm = config.widths[::-1], config.joint_norm
        hidden = [config.code_dim, *[config.mlp_width] * (config.mlp_depth - 1)]
        layers = [each for a, b in pairwise(hidden) for each in (_dense(a, b), nn.ReLU())]
        self.mlp = nn.Sequential(*layers, last := _dense(hidden[-1], 4 * config.blocks * widths[0]))
        self.blocks = nn.ModuleList(Residual(widths[0]) for _ in range(config.blocks))
        self.ups = nn.ModuleList(UpConv(a, b) for a, b in pairwise(widths))
        self.out = Conv(config.width, 3, 7)
        with torch.no_grad():  # Start with scales near 1, and short of where tanh is flat.
            last.bias.view(-1, 2, widths[0])[:, 1] = 1
            last.weight.mul_(0.3)
            self.out.weight.mul_(0.3)

    def forward(self, content: Tensor, codes: Tensor) -> Tensor:
        """`codes` are [b, code_dim], or [1, code_dim] for all of the content."""
        styles = self.mlp(codes).view(len(codes), len(self.blocks), 2, 2, -1, 1, 1)
        x = content
        for block, style in zip(self.blocks, styles.unbind(1), strict=True):
            x = block(x, style)
        for up in self.ups:
            x = (F.group_norm(up(x), 1) if self.joint_norm else normalised(up(x))).relu_()
        return self.out(x).float().tanh()


class Translator(nn.Module):
    """Images are [n, 3, h, w] in [-1, 1], of any height and width."""

    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        self.config, self.resolution = config, config.resolution
        compact = config.pose_dim > 0
        self.content_encoder = (PoseEncoder if compact else ContentEncoder)(config)
        self.class_encoder = (FrozenClassEncoder if compact else ClassEncoder)(config)
        self.decoder = (PoseDecoder if compact else Decoder)(config)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, content: Tensor, class_images: Tensor) -> Tensor:
        """Redraw each content image in the class that the class images show (equation 2)."""
        return self.translate(content, self.class_code(class_images))

    def class_code(self, class_images: Tensor) -> Tensor:
        """Return the mean of the images' codes, [1, code_dim]."""
        _require_images(class_images, "class images")
        return self.class_encoder(class_images).mean(0, keepdim=True)

    def translate(self, content: Tensor, codes: Tensor) -> Tensor:
        """Redraw the content under codes [n, code_dim]. Either may be one for all the others."""
        _require_images(content, "content")
        return self.draw(self.encode(content), codes, content.shape[2:])

    def encode(self, content: Tensor) -> Tensor:
        """Return what is kept of each image, which `draw` can take under many codes."""
        if self.config.pose_dim:
            return self.content_encoder(content)
        cell = 1 << self.config.content_downs
        whole = _at_least(content, 2 * cell)
        return self.content_encoder(
            padded(whole, (0, -whole.shape[3] % cell, 0, -whole.shape[2] % cell))
        )

    def draw(self, encoded: Tensor, codes: Tensor, size: tuple[int, ...]) -> Tensor:
        images = self.decoder(encoded, codes)
        if self.config.pose_dim:
            images = resized(images, size).clamp(-1, 1)
        return images[..., : size[0], : size[1]].contiguous()


def _dense(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    rng.kaiming_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _at_least(images: Tensor, side: int) -> Tensor:
    height, width = images.shape[2:]
    return padded(images, (0, max(0, side - width), 0, max(0, side - height)), "replicate")


def _require_images(images: Tensor, role: str) -> None:
    if images.ndim != 4 or images.shape[1] != 3 or not images.numel():
        raise ValueError(f"The {role} must be [n, 3, h, w] and not empty, not {[*images.shape]}.")
    if not images.is_floating_point():
        raise ValueError(f"The {role} must be floats in [-1, 1]. Pass images / 127.5 - 1.")
