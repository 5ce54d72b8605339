"""Distances between two sets of feature vectors [n, features], in float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

NEIGHBOURS = 3
_ROWS = 1024  # Of a pairwise matrix at once.


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Between Gaussians fitted to the sets (Heusel et al., 2017).

    With covariances F F^T and G G^T, the trace of the root of their product is the sum of the
    singular values of F^T G. That stays real and accurate when there are few samples.
    """
    a, b = a.double(), b.double()
    f, g = _covariance_root(a), _covariance_root(b)
    spread = f.square().sum() + g.square().sum() - 2 * torch.linalg.svdvals(f.T @ g).sum()
    return max(0.0, float((a.mean(0) - b.mean(0)).square().sum() + spread))


def kid(a: Tensor, b: Tensor) -> float:
    """The unbiased squared MMD under the cubic kernel (Binkowski et al., 2018), over all pairs."""

    def total(x: Tensor, y: Tensor) -> float:
        return sum(float(((rows @ y.T / y.shape[1] + 1) ** 3).sum()) for rows in x.split(_ROWS))

    def within(x: Tensor) -> float:
        own = float(((x.square().mean(1) + 1) ** 3).sum())
        return (total(x, x) - own) / (len(x) * (len(x) - 1))

    a, b = a.double(), b.double()
    return within(a) + within(b) - 2 * total(a, b) / (len(a) * len(b))


def coverage(points: Tensor, support: Tensor) -> float:
    """The share of points within some support point's ball, which reaches its third neighbour.

    Of samples by real images it is precision, and reversed, recall (Kynkaanniemi et al., 2019).
    """
    rank = 1 + min(NEIGHBOURS, len(support) - 1)  # A point is its own nearest.
    radii = torch.cat([gaps.kthvalue(rank).values for gaps in _gaps(support, support)])
    slack = 1e-6 * support.norm(dim=1)  # So that rounding does not part equal points.
    inside = [(gaps <= radii + slack).any(1) for gaps in _gaps(points, support)]
    return float(torch.cat(inside).double().mean())


def _covariance_root(x: Tensor) -> Tensor:
    return torch.linalg.qr(x - x.mean(0), mode="r").R.T / (len(x) - 1) ** 0.5


def _gaps(x: Tensor, y: Tensor) -> Iterator[Tensor]:
    y = y.double()
    return (torch.cdist(rows.double(), y) for rows in x.split(_ROWS))
