"""Between a network's own pixel scale and the standard one: RGB in [-1, 1].

A network that was trained on (pixel - mean) / std, for pixels in [0, 1], says so with the attribute
`pixel_scale = (mean, std)`. Each is a number, or one for each channel.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def to_standard(network: nn.Module, images: Tensor) -> Tensor:
    """A network's images [n, 1 or 3, h, w] -> [n, 3, h, w] in the standard scale, unclipped."""
    if scale := _scale(network, images.device):
        images = images * scale[1] + scale[0]
    return images.expand(-1, 3, -1, -1) if images.shape[1] == 1 else images


def to_native(network: nn.Module, images: Tensor) -> Tensor:
    scale = _scale(network, images.device)
    return (images - scale[0]) / scale[1] if scale else images


def per_channel(values: Any, device: torch.device) -> Tensor:
    """Return [1 or 3, 1, 1], made on the device, since the host would wait for a copy."""
    if isinstance(values, Tensor):
        return values.to(device).view(-1, 1, 1)
    numbers = values if isinstance(values, tuple) else np.ravel(values).tolist()
    return torch.stack([torch.full((1, 1), float(each), device=device) for each in numbers])


def _scale(network: nn.Module, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """Return the standard value of the network's zero, and the length of its unit."""
    if (scale := getattr(network, "pixel_scale", None)) is None:
        return None
    mean, std = (per_channel(each, device) for each in scale)
    return 2 * mean - 1, 2 * std
