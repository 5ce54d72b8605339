"""LFS-GAN's cluster-wise mode seeking loss."""

import torch
from torch import Tensor


def mode_seeking_loss(
    clusters: Tensor, z: Tensor, w: Tensor, features: list[Tensor], images: Tensor
) -> Tensor:
    """Reward samples in one cluster for differing more than their latents do.

    `clusters` [n] holds each sample's nearest real image. With no two alike, the loss is zero.
    """
    members = [(clusters == cluster).nonzero()[:, 0] for cluster in clusters.unique()]
    groups = [group for group in members if len(group) > 1]
    if not groups:
        return w.new_zeros(())
    order, sizes = torch.cat(groups), [len(group) for group in groups]

    def gaps(x: Tensor) -> Tensor:
        """The mean absolute difference of each pair within a cluster."""
        rows = x.movedim(1, -1).flatten(1)[order].float()  # Feature maps lie channels-last.
        return torch.cat([torch.pdist(group, p=1) for group in rows.split(sizes)]) / rows.shape[1]

    style_gaps = gaps(w)
    feature_gaps = torch.stack([gaps(each) for each in features]).mean(0)
    ratios = style_gaps / gaps(z) + (feature_gaps + gaps(images)) / style_gaps
    return 1 / (ratios.sum() / len(groups) + 1e-5)
