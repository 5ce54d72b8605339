"""LFS-GAN's cluster-wise mode seeking loss."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from leftmod.settings import MODE_TERMS


def mode_seeking_loss(
    clusters: Tensor,
    z: Tensor,
    w: Tensor,
    features: list[Tensor],
    images: Tensor,
    terms: Collection[str] = MODE_TERMS,
) -> Tensor:
    """Reward samples in one cluster for differing more than their latents do.

    `clusters` [n] holds each sample's nearest real image. With no two alike, the loss is zero.
    """
    first, second = (clusters[:, None] == clusters).triu(1).nonzero().T
    if not len(first):
        return w.new_zeros(())
    # One row for each pair, so that a matrix product takes all the differences.
    pairs = (F.one_hot(first, len(z)) - F.one_hot(second, len(z))).float()

    def gaps(x: Tensor) -> Tensor:
        """The mean absolute difference of each pair."""
        rows = x.movedim(1, -1).flatten(1).float()  # Feature maps lie channels-last.
        # There may be 120 pairs. Take a few at a time, and recompute them for the gradient.
        parts = pairs.split(len(z))
        return torch.cat([checkpoint(_mean_gap, part, rows, use_reentrant=False) for part in parts])

    style_gaps = gaps(w)
    feature_gaps = sum(map(gaps, features)) / max(1, len(features))
    ratios = {
        "styles": style_gaps / gaps(z),
        "features": feature_gaps / style_gaps,
        "images": gaps(images) / style_gaps,
    }
    total = torch.stack([ratio for term, ratio in ratios.items() if term in terms]).sum()
    return 1 / (total / len(clusters[first].unique()) + 1e-5)


def _mean_gap(pairs: Tensor, rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return (pairs @ rows).abs().mean(1)
