"""The domain-invariant perceptual distance (Huang et al., 2018)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from leftmod.metrics.lpips import LPIPS

SMALLEST = 64  # Pixels a side. Below it, the last stage has too few positions to normalise.


@torch.no_grad()
def structure(vgg: LPIPS, images: Tensor) -> Tensor:
    """Return VGG-16's last feature map, without the means and variances that tell the class."""
    if images.shape[2] < SMALLEST:
        images = F.interpolate(images, (SMALLEST, SMALLEST), mode="bilinear")
    *_, last = vgg.stages(images)
    return F.instance_norm(last)


def dipd(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean squared difference of each pair of structures: about 2 if unrelated."""
    return (first - second).square().mean((1, 2, 3))
