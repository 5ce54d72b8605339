"""ResNet-18's features (He et al., 2016), which are cheap since small pictures stay small."""

from collections.abc import Iterator
from functools import cache
from itertools import product

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from leftmod import hub
from leftmod.models.ops.convolution import conv3x3
from leftmod.models.ops.recast import to_few_pixels
from leftmod.models.pixels import IMAGENET, per_channel

REPO = "timm/resnet18.a1_in1k"
SMALLEST, LARGEST = 64, 224  # Pixels a side.
WIDTHS = (64, 128, 256, 512)  # Of the four stages.
_BLOCKS = [f"layer{stage}.{block}." for stage, block in product((1, 2, 3, 4), (0, 1))]


@cache
@torch.inference_mode(False)
def _weights() -> dict[str, Tensor]:
    """Return each convolution's weight and bias, with its batch norm folded in."""
    repo, name = hub.Snapshot(REPO, None, None), "model.safetensors"
    state = repo.open([name], lambda: safetensors.torch.load_file(repo.folder / name), keep=True)
    folded = {}
    for conv in (key.removesuffix(".weight") for key, each in state.items() if each.ndim == 4):
        norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
        mean, variance, scale, shift = (
            state[f"{norm}.{each}"] for each in ("running_mean", "running_var", "weight", "bias")
        )
        weight, bias = fuse_conv_bn_weights(
            state[f"{conv}.weight"], None, mean, variance, 1e-5, scale, shift
        )
        folded[f"{conv}.weight"] = weight.detach().contiguous(memory_format=torch.channels_last)
        folded[f"{conv}.bias"] = bias.detach()
    return folded


class ResNet18(nn.Module):
    """The frozen network, which is downloaded on first use."""

    def __init__(self) -> None:
        super().__init__()
        for key, tensor in _weights().items():  # Not persistent, so no checkpoint holds them.
            self.register_buffer(key.replace(".", "_"), tensor, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 images [n, 3, h, w] -> pooled features [n, 512]."""
        x = F.interpolate(images / 255, size_for(images), mode="bicubic", antialias=True).clamp(
            0, 1
        )
        *_, last = self.stages(2 * x - 1)
        return last.mean((2, 3))

    def stages(self, images: Tensor) -> Iterator[Tensor]:
        """Yield each stage's last feature map, for images [n, 3, h, w] in [-1, 1]."""
        if (size := size_for(images)) != images.shape[2:]:
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        mean, std = (per_channel(each, images.device) for each in IMAGENET)
        x = (((images + 1) / 2 - mean) / std).contiguous(memory_format=torch.channels_last)
        x = F.max_pool2d(self._conv(x, "conv1", 2).relu_(), 3, 2, 1)
        for index, block in enumerate(_BLOCKS):
            stride = 2 if index and index % 2 == 0 else 1
            y = self._conv(x, f"{block}conv1", stride).relu_()
            if stride == 2:
                x = self._conv(x, f"{block}downsample.0", stride)
            x = (x + self._conv(y, f"{block}conv2", 1)).relu_()
            if index % 2:
                yield x

    def _conv(self, x: Tensor, name: str, stride: int) -> Tensor:
        name = name.replace(".", "_")
        weight, bias = self.get_buffer(f"{name}_weight"), self.get_buffer(f"{name}_bias")
        kernel = weight.shape[3]
        if kernel == 3 and x.is_cpu and x.shape[3] < 4 * stride:
            return to_few_pixels(x, weight, bias, stride)
        if kernel == 3 and stride == 1:
            return conv3x3(x, weight, bias)
        return F.conv2d(x, weight, bias, stride, kernel // 2)


def size_for(images: Tensor) -> tuple[int, ...]:
    return tuple(min(max(side, SMALLEST), LARGEST) for side in images.shape[2:])
