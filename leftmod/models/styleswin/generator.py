"""The generator: transformer blocks on a growing grid of tokens [batch, h, w, channels].

Every linear layer has an equalised learning rate, as in StyleGAN2, so the same recipes and rates
serve both. The reader rescales the official weights to suit.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.config import Depth, Size, Sizes
from leftmod.models.pixels import IMAGENET
from leftmod.models.stylegan2.layers import Dense, Mapping, normal
from leftmod.models.stylegan2.resample import upsample
from leftmod.models.stylegan2.styled import Offsets, StyledGenerator
from leftmod.models.styleswin.attention import WindowAttention
from leftmod.models.styleswin.pieces import pieces, tokenwise
from leftmod.utils.private import is_eager


@dataclass(frozen=True, kw_only=True)
class SwinConfig:
    widths: Sizes  # Channels at 4, 8, 16... pixels.
    heads: Sizes
    windows: Sizes
    z_dim: Size = 512
    w_dim: Size = 512
    mapping_depth: Depth = 8
    mlp_ratio: Size = 4


class AdaIN(nn.Module):
    """Normalises each channel over all tokens, then scales and shifts it by the style."""

    def __init__(self, channels: int, w_dim: int) -> None:
        super().__init__()
        self.affine = Dense(w_dim, 2 * channels)

    def forward(self, x: Tensor, w: Tensor) -> Callable[[Tensor], Tensor]:
        """Measure tokens [batch, count, channels], and return what to do to any of them."""
        with torch.autocast(w.device.type, enabled=False):
            scale, shift = self.affine(w)[:, None].chunk(2, dim=2)
        mean = x.mean(1, keepdim=True)
        # Means, not sums, which would overflow in half precision.
        parts = [x[:, piece] for piece in pieces(x)]
        shares = [(t - mean).square().mean(1, True) * (t.shape[1] / x.shape[1]) for t in parts]
        scale = scale * (torch.stack(shares).sum(0) + 1e-5).rsqrt()
        shift = shift - mean * scale
        return lambda tokens: torch.addcmul(shift, tokens, scale)


class Block(nn.Module):
    def __init__(self, level: int, config: SwinConfig) -> None:
        super().__init__()
        width, window = config.widths[level], config.windows[level]
        shifts = (0, window // 2 if window < 4 << level else 0)
        self.norm1 = AdaIN(width, config.w_dim)
        self.qkv = Dense(width, 3 * width)
        self.halves = nn.ModuleList(
            WindowAttention(config.heads[level] // 2, window, shift) for shift in shifts
        )
        self.proj = Dense(width, width)
        self.norm2 = AdaIN(width, config.w_dim)
        self.fc1 = Dense(width, config.mlp_ratio * width)
        self.fc2 = Dense(config.mlp_ratio * width, width)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        tokens = x.flatten(1, 2)
        norm, mixed = self.norm1(tokens, w), []
        rows = torch.arange(3 * x.shape[3], device=x.device).view(3, 2, -1).unbind(1)
        for attend, own in zip(self.halves, rows, strict=True):
            mixed.append(attend(tokens, x.shape[1], norm, partial(self.qkv, only=own.flatten())))
        tokens = tokenwise(lambda t, *halves: t + self.proj(torch.cat(halves, 2)), tokens, *mixed)
        norm = self.norm2(tokens, w)
        return tokenwise(lambda t: t + self.fc2(_gelu(self.fc1(norm(t)))), tokens).view(x.shape)


def _gelu(x: Tensor) -> Tensor:
    return torch.ops.aten.gelu_(x) if is_eager() and not x.requires_grad else F.gelu(x)


class Grow(nn.Module):
    """Doubles the grid, and tells each token where it is."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(inputs)
        self.reduction = Dense(inputs, outputs, bias=None)
        self.alpha = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        larger = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear")
        x = tokenwise(
            lambda t: self.reduction(self.norm(t)), larger.permute(0, 2, 3, 1).flatten(1, 2)
        )
        x = x.unflatten(1, larger.shape[2:])
        waves = self.alpha * position_code(x.shape[1], x.shape[3], x.device).to(self.alpha)
        half = waves.shape[1]
        return (x + F.pad(waves, (0, half))).add_(F.pad(waves, (half, 0))[:, None])


def position_code(side: int, channels: int, device: torch.device) -> Tensor:
    """Return [side, channels / 2]: the sines and the cosines, for a column or for a row."""
    frequencies = torch.logspace(0, -4, channels // 4, device=device)
    angles = torch.arange(1, side + 1, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Synthesis(nn.Module):
    """Styles -> images. `blocks[i]` reads style slot i, and each stage has two."""

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        widths = config.widths
        self.slots = 2 * len(widths)
        self.constant = nn.Parameter(normal(widths[0], 4, 4))
        self.blocks = nn.ModuleList(Block(slot // 2, config) for slot in range(self.slots))
        self.grows = nn.ModuleList(map(Grow, widths, widths[1:]))
        self.to_rgbs = nn.ModuleList(Dense(width, 3) for width in (*widths[1:], widths[-1]))

    def forward(
        self, w: Tensor, features: list[Tensor] | None = None, offsets: Offsets = None
    ) -> Tensor:
        """Each stage's tokens are appended to `features`, if given, as [batch, channels, h, w]."""
        styles = w.unbind(1) if w.ndim == 3 else [w] * self.slots
        x = self.constant.permute(1, 2, 0).expand(w.shape[0], -1, -1, -1).contiguous()
        image = x.new_zeros(())
        for stage, to_rgb in enumerate(self.to_rgbs):
            for slot in (2 * stage, 2 * stage + 1):
                x = self.blocks[slot](x, styles[slot])
            growing = stage < len(self.grows)
            x = self.grows[stage](x) if growing else x
            if offsets and stage in offsets:
                x = x + offsets[stage].permute(0, 2, 3, 1).to(x.dtype)
            if features is not None:
                features.append(x.permute(0, 3, 1, 2))
            with torch.autocast(w.device.type, enabled=False):
                rgb = to_rgb(x).permute(0, 3, 1, 2)
                image = rgb + (upsample(image) if stage and growing else image)
        return image


class SwinGenerator(StyledGenerator):
    pixel_scale, least_batch = IMAGENET, 1

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.config = config
        self.z_dim = config.z_dim
        self.resolution = 2 << len(config.widths)
        self.mapping = Mapping(config.z_dim, 0, config.w_dim, config.mapping_depth)
        self.synthesis = Synthesis(config)

    def resolution_of(self, layer: str) -> int:
        """Return the side of the grid that a layer writes to. The mapping counts as 4."""
        if not (match := re.match(r"synthesis\.(\w+)\.(\d+)", layer)):
            return 4
        index = int(match[2])
        return 4 << index // 2 if match[1] == "blocks" else min(8 << index, self.resolution)
