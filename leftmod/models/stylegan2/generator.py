"""The generator: a mapping from latents to styles, and a synthesis network that they modulate."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.config import Depth, Size, Sizes
from leftmod.models.ops.convolution import conv3x3, conv_up
from leftmod.models.stylegan2.layers import (
    ACTIVATION_GAIN,
    EPSILON,
    SLOPE,
    Dense,
    Mapping,
    clamped,
    normal,
)
from leftmod.models.stylegan2.resample import blur, channels_last, upsample
from leftmod.models.stylegan2.styled import Offsets, StyledGenerator
from leftmod.utils import rng

# On a CPU, small feature maps go fastest as a batch, and maps of this many bytes singly.
LARGE_MAP = 2**23
NoiseMaps = Sequence[Tensor] | None  # [batch, 1, h, w] for each 3x3 convolution.


@dataclass(frozen=True, kw_only=True)
class GeneratorConfig:
    widths: Sizes  # Channels at 4, 8, 16... pixels.
    z_dim: Size = 512
    w_dim: Size = 512
    mapping_depth: Depth = 8
    classes: Size = 0
    noise: bool = True
    clamp: float | None = None


def _eager() -> bool:
    """An exported graph must suit every batch size."""
    return not torch.compiler.is_exporting()


def _is_large(x: Tensor) -> bool:
    return x.shape[1:].numel() * x.element_size() >= LARGE_MAP


class StyledConv(nn.Module):
    """A modulated, demodulated 3x3 convolution, then noise, bias and activation."""

    stored_noise: Tensor

    def __init__(
        self, inputs: int, outputs: int, size: int, config: GeneratorConfig, *, up: bool = False
    ) -> None:
        super().__init__()
        self.affine = Dense(config.w_dim, inputs, bias=1)
        self.weight = nn.Parameter(normal(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.noise_strength = nn.Parameter(torch.zeros(1)) if config.noise else None
        self.register_buffer("stored_noise", normal(size, size) if config.noise else None)
        self.up, self.clamp = up, config.clamp
        self.gain = 1 / math.sqrt(inputs * 9)

    def forward(self, x: Tensor, w: Tensor, noise: Tensor | None = None) -> Tensor:
        """Features [batch, inputs, h, w] and styles [batch, w_dim] -> [batch, outputs, h', w']."""
        weight, bias = channels_last(self.weight), (self.bias * ACTIVATION_GAIN).to(x.dtype)
        with torch.autocast(w.device.type, enabled=False):
            style = self.affine(w) * self.gain
            variance = style.square() @ weight.square().sum((2, 3)).T
            scale = (variance + EPSILON).rsqrt() * (ACTIVATION_GAIN * (4 if self.up else 1))
        style, scale = style[:, :, None, None], scale[:, :, None, None]
        if _eager() and len(x) == 1 and _is_large(x):
            # One large image: scale the weight, and spare the features two passes.
            x = self._convolve(x, (weight * style).mul_(scale.transpose(0, 1)), bias)
        else:
            # Scaling the features lets a batch share one ordinary convolution.
            x = self._convolve(x * style.to(x.dtype), weight)
            # Only a gradient needs the unscaled features. Without one, spare the memory.
            x = (x.mul if x.requires_grad else x.mul_)(scale.to(x.dtype)).add_(bias[:, None, None])
        if self.noise_strength is not None:
            if noise is None:
                noise = rng.randn_like(x[:, :1]) if self.training else self.stored_noise
            x.add_((noise * (self.noise_strength * ACTIVATION_GAIN)).to(x.dtype))
        return clamped(F.leaky_relu_(x, SLOPE), self.clamp)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.up:
            return conv3x3(x, weight, bias)
        x = blur(conv_up(x, weight), padding=1)
        return x if bias is None else x.add_(bias[:, None, None])


class ToRGB(nn.Module):
    """A modulated 1x1 convolution to three channels."""

    def __init__(self, inputs: int, config: GeneratorConfig) -> None:
        super().__init__()
        self.affine = Dense(config.w_dim, inputs, bias=1)
        self.weight = nn.Parameter(normal(3, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(3))
        self.clamp = config.clamp
        self.gain = 1 / math.sqrt(inputs)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        with torch.autocast(w.device.type, enabled=False):
            mix = self.weight.flatten(1).T * (self.affine(w) * self.gain)[:, :, None]
        pixels = x.permute(0, 2, 3, 1).flatten(1, 2) @ mix  # [batch, h * w, 3]
        image = (pixels + self.bias).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return clamped(image, self.clamp)


class Synthesis(nn.Module):
    """Styles -> images. `convs[i]` reads style slot i, and `to_rgbs[i]` reads slot 2i + 1."""

    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__()
        widths = config.widths
        self.slots = 2 * len(widths)
        self.constant = nn.Parameter(normal(widths[0], 4, 4))
        self.convs = nn.ModuleList()
        for level, width in enumerate(widths):
            if level:
                self.convs.append(StyledConv(widths[level - 1], width, 4 << level, config, up=True))
            self.convs.append(StyledConv(width, width, 4 << level, config))
        self.to_rgbs = nn.ModuleList(ToRGB(width, config) for width in widths)

    def forward(
        self,
        w: Tensor,
        features: list[Tensor] | None = None,
        noise: NoiseMaps = None,
        offsets: Offsets = None,
    ) -> Tensor:
        """Styles [batch, w_dim] or [batch, slots, w_dim] -> unclipped images [batch, 3, h, w].

        Each 3x3 convolution's output is appended to `features`, if given.
        """
        x = channels_last(self.constant.expand(w.shape[0], -1, -1, -1))
        if torch.is_autocast_enabled(w.device.type):
            x = x.to(torch.get_autocast_dtype(w.device.type))
        per_slot = w if w.ndim == 3 else w[:, None].expand(-1, self.slots, -1)
        return self._draw(0, x, None, per_slot, features, noise, offsets)

    def _draw(
        self,
        first: int,
        x: Tensor,
        image: Tensor | None,
        w: Tensor,
        features: list[Tensor] | None,
        noise: NoiseMaps,
        offsets: Offsets,
    ) -> Tensor:
        """Finish the images, from the convolution `first` on."""
        plain = _eager() and features is None and not torch.is_grad_enabled()
        splittable = plain and x.is_cpu and len(x) > 1
        styles = w.unbind(1)
        for slot in range(first, len(self.convs)):
            if splittable and slot % 2 and image is not None and _is_large(x):
                drawn = []
                for one in (slice(index, index + 1) for index in range(len(x))):
                    own = [maps[one] for maps in noise] if noise else None
                    drawn.append(self._draw(slot, x[one], image[one], w[one], None, own, offsets))
                return torch.cat(drawn)
            x = self.convs[slot](x, styles[slot], noise[slot] if noise else None)
            if offsets and slot in offsets:
                x = x + offsets[slot].to(x.dtype)
            if features is not None:
                features.append(x)
            if slot % 2 == 0:
                rgb = self.to_rgbs[slot // 2](x, styles[slot + 1])
                with torch.autocast(w.device.type, enabled=False):
                    image = rgb if image is None else upsample(image) + rgb
        return cast(Tensor, image)


class Generator(StyledGenerator):
    """Given no noise maps, it uses fresh ones in training mode, and stored ones in eval mode."""

    least_batch = 8  # For `generate`. It costs little memory, since a CPU draws large maps singly.

    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__()
        self.config = config
        self.z_dim = config.z_dim
        self.resolution = 2 << len(config.widths)
        self.mapping = Mapping(config.z_dim, config.classes, config.w_dim, config.mapping_depth)
        self.synthesis = Synthesis(config)

    def forward(
        self,
        z: Tensor,
        labels: Tensor | None = None,
        truncation: float = 1.0,
        noise: NoiseMaps = None,
    ) -> Tensor:
        """Latents [batch, z_dim] and class indices [batch] -> unclipped images [batch, 3, h, w]."""
        w = self.mapping(z, labels)
        if truncation != 1:
            w = self.mean_style().lerp(w, truncation)
        return self.synthesis(w, None, noise)

    def seeded_noise(self, seeds: Sequence[int]) -> NoiseMaps:
        """Return noise maps that follow from each image's seed, on whatever device.

        Latents come from another algorithm, so a seed's noise is independent of its latent.
        """
        if not self.config.noise:
            return None
        streams, maps = [np.random.default_rng(seed) for seed in seeds], []
        for conv in self.synthesis.convs:
            shape = (1, *conv.stored_noise.shape[-2:])
            drawn = np.stack([stream.standard_normal(shape, np.float32) for stream in streams])
            maps.append(torch.from_numpy(drawn).to(conv.stored_noise))
        return maps

    def resolution_of(self, layer: str) -> int:
        """Return the side of the map that a layer writes to. The mapping counts as 4."""
        if not (match := re.match(r"synthesis\.(\w+)\.(\d+)", layer)):
            return 4
        return 4 << ((int(match[2]) + 1) // 2 if match[1] == "convs" else int(match[2]))
