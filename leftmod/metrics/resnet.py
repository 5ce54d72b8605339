"""ResNet-18's pooled features (He et al., 2016): cheap, since small pictures stay small."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from leftmod.models.pixels import IMAGENET, per_channel

REPO = "timm/resnet18.a1_in1k"
SMALLEST, LARGEST = 64, 224  # Pixels a side.


@dataclass
class ResNet18:
    """uint8 images [n, 3, h, w] -> [n, 512]."""

    weights: dict[str, Tensor]

    def __post_init__(self) -> None:
        for key, tensor in self.weights.items():
            if tensor.ndim == 4:
                self.weights[key] = tensor.contiguous(memory_format=torch.channels_last)

    def __call__(self, images: Tensor) -> Tensor:
        size = [min(max(side, SMALLEST), LARGEST) for side in images.shape[2:]]
        x = F.interpolate(images / 255, size, mode="bicubic", antialias=True).clamp(0, 1)
        mean, std = (per_channel(each, x.device) for each in IMAGENET)
        x = F.max_pool2d(self._layer((x - mean) / std, "conv1", "bn1", 2).relu_(), 3, 2, 1)
        for stage, block in product((1, 2, 3, 4), (0, 1)):
            at, stride = f"layer{stage}.{block}.", 2 if stage > 1 and block == 0 else 1
            y = self._layer(x, f"{at}conv1", f"{at}bn1", stride).relu_()
            if stride == 2:
                x = self._layer(x, f"{at}downsample.0", f"{at}downsample.1", stride)
            x = (x + self._layer(y, f"{at}conv2", f"{at}bn2", 1)).relu_()
        return x.mean((2, 3))

    def _layer(self, x: Tensor, conv: str, norm: str, stride: int) -> Tensor:
        weight = self.weights[f"{conv}.weight"]
        x = F.conv2d(x, weight, stride=stride, padding=weight.shape[3] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, shift = (self.weights[f"{norm}.{name}"] for name in names)
        return F.batch_norm(x, mean, variance, scale, shift)
