"""LFS-GAN's cluster-wise mode seeking loss."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from leftmod.settings import MODE_TERMS
from leftmod.utils.private import is_eager

_CPU_DIFFERENCES, _GPU_DIFFERENCES = 2**18, 2**26  # At once.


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
    alike = (clusters[:, None] == clusters).triu(1)
    first, second = torch.triu_indices(len(z), len(z), 1, device=z.device)
    if z.is_cpu and is_eager():  # Elsewhere the host would wait for this, so all pairs are taken.
        first, second = alike.nonzero().T
    if not len(first):
        return w.new_zeros(())
    # One row for each pair, so that a matrix product takes all the differences.
    samples = torch.eye(len(z), device=z.device)
    pairs, counts = samples[first] - samples[second], alike[first, second]

    def gaps(x: Tensor) -> Tensor:
        return _Gaps.apply(x.movedim(1, -1).flatten(1), pairs)  # Feature maps lie channels-last.

    style_gaps = gaps(w)
    feature_gaps = sum(map(gaps, features)) / max(1, len(features))
    ratios = {
        "styles": style_gaps / gaps(z),
        "features": feature_gaps / style_gaps,
        "images": gaps(images) / style_gaps,
    }
    total = (torch.stack([ratio for term, ratio in ratios.items() if term in terms]) * counts).sum()
    groups = (alike.any(1) & ~alike.any(0)).sum()  # The first of each cluster that has a pair.
    return (groups > 0) / (total / groups.clamp(min=1) + 1e-5)


class _Gaps(torch.autograd.Function):
    """Each pair's mean absolute difference. There may be 120 pairs, so no difference is kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, pairs: Tensor) -> Tensor:
        ctx.save_for_backward(rows, pairs)
        ctx.columns = (_CPU_DIFFERENCES if rows.is_cpu else _GPU_DIFFERENCES) // len(pairs)
        with torch.autocast(rows.device.type, enabled=False):
            sums = [(pairs @ part.float()).abs_().sum(1) for part in rows.split(ctx.columns, 1)]
        return torch.stack(sums).sum(0) / rows.shape[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows, pairs = ctx.saved_tensors
        result, pulls = torch.empty_like(rows), pairs.T * gradient / rows.shape[1]
        for part, out in zip(*(x.split(ctx.columns, 1) for x in (rows, result)), strict=True):
            out.copy_(pulls @ (pairs @ part.float()).sign_())
        return result, None
