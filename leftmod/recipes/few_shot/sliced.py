"""The sliced Wasserstein distance (Rabin et al., 2011) to a fixed set of points."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.utils import rng

DIRECTIONS, USED = 192, 48  # Each call uses a random part of them.
QUANTILES, BINS = 512, 256
# Directions in which the real points barely vary would otherwise count without limit.
LEAST_VARIANCE, LEAST_SPREAD = 0.02, 0.1  # Shares of the mean over all directions.
FLOOR, TINY = 0.05, 1e-4


class SlicedDistance(nn.Module):
    """Points [n, channels] -> their distance from the distribution of `real` [m, channels].

    Along one direction, the cheapest way to turn one distribution into another matches their
    quantiles. So this is a critic that needs no training, and cannot learn ten pictures by heart.
    Each direction is whitened to a random degree, so fine differences count beside large ones.
    """

    directions: Tensor
    quantiles: Tensor

    @torch.no_grad()
    def __init__(self, real: Tensor) -> None:
        super().__init__()
        centred = (real - real.mean(0)).cpu()
        # In float32, some processors give NaN for the low rank that flat colours have.
        covariance = (centred.T @ centred / len(real)).double()
        variances, axes = map(Tensor.float, torch.linalg.eigh(covariance))
        variances = variances.clamp(min=0) + LEAST_VARIANCE * variances.mean() + TINY**2
        scales = variances ** (-0.5 * rng.rand(DIRECTIONS, 1))
        directions = F.normalize(rng.randn_like(scales) * scales @ axes.T).to(real)
        ordered = (directions @ real.T).sort().values
        spreads = ordered.std(1, correction=0, keepdim=True)
        spreads += LEAST_SPREAD * spreads.mean() + FLOOR
        ranks = (torch.arange(QUANTILES, device=real.device) + 0.5) / QUANTILES * len(real)
        self.register_buffer("directions", directions / spreads, persistent=False)
        self.register_buffer("quantiles", ordered[:, ranks.long()] / spreads, persistent=False)

    def forward(self, points: Tensor) -> Tensor:
        used = rng.randint(DIRECTIONS, (USED,), device=points.device)
        with torch.autocast(points.device.type, enabled=False):
            values = self.directions[used] @ points.float().T
            ranks = (_shares_below(values.detach()) * QUANTILES).long().clamp_(max=QUANTILES - 1)
            return F.l1_loss(values, self.quantiles[used].gather(1, ranks))


def _shares_below(values: Tensor) -> Tensor:
    """Return each value's rank in its row, from 0 to 1. A histogram is far faster than a sort."""
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    bins = (values - low).mul_((BINS - 1) / (high - low + TINY)).nan_to_num_(0, 0, 0).long()
    share = values.new_full((), 1 / values.shape[1]).expand_as(values)
    histogram = values.new_zeros(len(values), BINS).scatter_add_(1, bins, share)
    return (histogram.cumsum(1) - histogram / 2).gather(1, bins)
