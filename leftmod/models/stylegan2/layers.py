"""Layers with an equalised learning rate: weights are stored at unit scale and scaled when used.

Leaky ReLU commutes with a positive gain, so every constant gain is applied before the activation,
to a tensor smaller than the feature map.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.ops.convolution import conv3x3
from leftmod.models.stylegan2.resample import blur
from leftmod.utils import rng

SLOPE = 0.2
ACTIVATION_GAIN = math.sqrt(2)
EPSILON = 1e-8


def normal(*shape: int, std: float = 1) -> Tensor:
    """Random numbers, except on the meta device, where drawing them would import torch.compile."""
    tensor = torch.empty(shape)
    return tensor if tensor.is_meta else rng.normal_(tensor, std=std)


def clamped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)


def unit_rms(x: Tensor) -> Tensor:
    """Scale each row of [batch, features] to a mean square of one."""
    return x * (x.square().mean(1, keepdim=True) + EPSILON).rsqrt()


class Dense(nn.Module):
    """[..., inputs] -> [..., outputs]. `lr_multiplier` scales the learning rate, as in StyleGAN."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        activate: bool = False,
        bias: float | None = 0,
        lr_multiplier: float = 1,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(normal(outputs, inputs, std=1 / lr_multiplier))
        self.bias = (
            None if bias is None else nn.Parameter(torch.full((outputs,), bias / lr_multiplier))
        )
        self.activate = activate
        self.bias_gain = lr_multiplier * (ACTIVATION_GAIN if activate else 1)
        self.gain = self.bias_gain / math.sqrt(inputs)

    def forward(self, x: Tensor, only: Tensor | None = None) -> Tensor:
        """`only` lists the outputs to compute."""

        def chosen(tensor: Tensor) -> Tensor:
            return tensor if only is None else tensor.index_select(0, only)

        weight = chosen(self.weight)
        if (bias := self.bias) is None:
            x = F.linear(x, weight * self.gain)
        else:
            rows = x.flatten(0, -2)
            rows = torch.addmm(chosen(bias), rows, weight.T, beta=self.bias_gain, alpha=self.gain)
            x = rows.view(*x.shape[:-1], -1)
        return F.leaky_relu(x, SLOPE) if self.activate else x


class Conv(nn.Module):
    """A convolution that keeps or halves the size. If activated, it has a bias."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        *,
        down: bool = False,
        activate: bool = True,
        clamp: float | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(normal(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if activate else None
        self.kernel, self.down, self.clamp = kernel, down, clamp
        self.gain = (ACTIVATION_GAIN if activate else 1) / math.sqrt(inputs * kernel**2)

    def forward(self, x: Tensor) -> Tensor:
        stride, padding = 1, self.kernel // 2
        if self.down and self.kernel == 1:
            x = blur(x, padding=1, stride=2)
        elif self.down:
            x, stride, padding = blur(x, padding=2), 2, 0
        bias = None if self.bias is None else self.bias * ACTIVATION_GAIN
        if self.kernel == 3:
            x = conv3x3(x, self.weight * self.gain, bias, padding, stride)
        else:
            x = F.conv2d(x, self.weight * self.gain, bias, stride, padding)
        return x if bias is None else clamped(F.leaky_relu_(x, SLOPE), self.clamp)


class Mapping(nn.Module):
    """Latents [batch, z_dim] and class indices [batch] -> styles [batch, w_dim]."""

    def __init__(self, z_dim: int, classes: int, w_dim: int, depth: int) -> None:
        super().__init__()
        self.classes = classes
        self.embed = Dense(classes, w_dim) if classes else None
        inputs = [z_dim + (w_dim if classes else 0), *[w_dim] * depth][:depth]
        self.layers = nn.Sequential(
            *(Dense(n, w_dim, activate=True, lr_multiplier=0.01) for n in inputs)
        )

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        if (labels is None) != (self.embed is None):
            raise ValueError(
                f"This network has {self.classes} classes. Pass `labels`, a class index per image."
                if self.classes
                else "This network has no classes. Leave `labels` out."
            )
        # The mapping is cheap, and its rounding errors would reach every layer.
        with torch.autocast(z.device.type, enabled=False):
            x = unit_rms(z)
            if self.embed is not None and labels is not None:
                one_hot = F.one_hot(labels, self.classes).to(z.dtype)
                x = torch.cat([x, unit_rms(self.embed(one_hot))], dim=1)
            return self.layers(x)
