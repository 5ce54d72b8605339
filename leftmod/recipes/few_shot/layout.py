"""Losses on where an image's colours lie, seen coarsely. Images are [n, 3, h, w] in [-1, 1]."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.recipes.few_shot.structure import shrunk
from leftmod.utils.devices import poolable

CELLS, BAND, LEAST_SPREAD = 4, 1.3, 0.02
CHANCE = 0.2  # The divergence that ten samples of one Gaussian show from it.
ENOUGH_VARIETY = 0.7  # Of the shots'.


class Layout(nn.Module):
    """Holds each sample to the colours that mark the shots, and the samples apart from each other.

    A cell's colour marks the shots as far as its distribution among them diverges from that among
    the base's samples. So a ginger face is asked for, and a background is left free.
    """

    mean: Tensor
    spread: Tensor
    weights: Tensor
    variety: Tensor
    too_alike: Tensor

    @torch.no_grad()
    def __init__(self, shots: Tensor, base_samples: Tensor) -> None:
        super().__init__()
        (spread, mean), (usual_spread, usual) = map(_statistics, (shots, base_samples))
        ratio, shift = spread / usual_spread, (mean - usual) / usual_spread
        evidence = ((shift**2 + ratio**2 - 1) / 2 - ratio.log() - CHANCE).clamp(min=0)
        weights = evidence / (evidence.sum() + 1e-6)
        buffers = {"mean": mean, "spread": spread, "weights": weights, "variety": _variety(shots)}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)
        self.register_buffer("too_alike", shots.new_zeros(()))

    def membership_loss(self, images: Tensor) -> Tensor:
        """Return how far the colours lie outside the shots' band, in standard deviations."""
        outside = ((_colours(images) - self.mean).abs() / self.spread - BAND).clamp(min=0)
        return (outside * self.weights).sum(1).mean()

    def variety_loss(self, images: Tensor) -> Tensor:
        """Return what a batch lacks, once a check has found the samples `too_alike`.

        A few samples are often alike by chance, and pushing those apart would only stain them.
        """
        return self.too_alike * self.lacking(images)

    def lacking(self, images: Tensor) -> Tensor:
        """Return the share of the shots' variety that images lack, up to enough of it."""
        lacking = (ENOUGH_VARIETY * self.variety - _variety(images)).clamp(min=0)
        return lacking / (self.variety + 1e-3) * (len(images) > 1)


def _colours(images: Tensor) -> Tensor:
    """Return [n, features]: each cell's brightness and its two opponent colours."""
    red, green, blue = F.adaptive_avg_pool2d(poolable(images.float()), CELLS).unbind(1)
    return torch.stack([red + green + blue, red - blue, red + blue - 2 * green], 1).flatten(1)


def _statistics(images: Tensor) -> tuple[Tensor, Tensor]:
    spread, mean = torch.std_mean(_colours(images), 0, correction=min(1, len(images) - 1))
    return spread + LEAST_SPREAD, mean


def _variety(images: Tensor) -> Tensor:
    """Return the mean difference between two of the images, blurred so that noise is no variety."""
    coarse = F.avg_pool2d(poolable(shrunk(images).clamp(-1, 1)), 4, ceil_mode=True)
    return (coarse[:, None] - coarse).abs().mean() * len(images) / max(1, len(images) - 1)
