"""Distances between two sets of feature vectors [n, features], in float64."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

NEIGHBOURS = 3
_ROWS = 1024  # Of a pairwise matrix at once.
_ROUNDING = 1e-5  # One picture's features differ by less than this share from batch to batch.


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
    """The unbiased squared MMD under the cubic kernel (Binkowski et al., 2018), over all pairs.

    It is unbiased because no point is paired with itself. A point that is in both sets would be, in
    the term between them, so that pair is left out too. A set against itself then gives 0.
    """

    def kernel(products: Tensor) -> float:
        return float(((products / a.shape[1] + 1) ** 3).sum())

    def total(x: Tensor, y: Tensor) -> float:
        return sum(kernel(rows @ y.T) for rows in x.split(_ROWS))

    def within(x: Tensor) -> float:
        return (total(x, x) - kernel(x.square().sum(1))) / (len(x) * (len(x) - 1))

    a, b = a.double(), b.double()
    in_a, in_b = _in_both(a, b)
    own = kernel((a[in_a] * b[in_b]).sum(1))
    apart, between = within(a) + within(b), 2 * (total(a, b) - own) / (len(a) * len(b) - len(in_a))
    return 0.0 if math.isclose(apart, between) else apart - between


def precision(made: Tensor, real: Tensor) -> float:
    """The share of samples that lie among the real pictures (Kynkaanniemi et al., 2019)."""
    return _share_within(made, real)


def recall(made: Tensor, real: Tensor) -> float:
    """The share of real pictures that lie among the samples (Kynkaanniemi et al., 2019)."""
    return _share_within(real, made)


def _share_within(points: Tensor, support: Tensor) -> float:
    """The share of points within some support point's ball, which reaches its third neighbour."""
    rank = 1 + min(NEIGHBOURS, len(support) - 1)  # A point is its own nearest.
    radii = torch.cat([gaps.kthvalue(rank).values for gaps in _gaps(support, support)])
    slack = 1e-6 * support.norm(dim=1)  # So that rounding does not part equal points.
    inside = [(gaps <= radii + slack).any(1) for gaps in _gaps(points, support)]
    return float(torch.cat(inside).double().mean())


def _in_both(a: Tensor, b: Tensor) -> tuple[list[int], list[int]]:
    """Match equal points one to one, and return their indices in each set."""
    in_a, in_b = [], []
    slack, free = _ROUNDING * b.norm(dim=1), torch.ones_like(b[:, 0], dtype=torch.bool)
    for chunk, gaps in enumerate(_gaps(a, b)):
        equal = gaps <= slack
        for row in equal.any(1).nonzero()[:, 0].tolist():
            if len(partners := (equal[row] & free).nonzero()):
                in_a.append(chunk * _ROWS + row)
                in_b.append(int(partners[0]))
                free[in_b[-1]] = False
    return in_a, in_b


def _covariance_root(x: Tensor) -> Tensor:
    return torch.linalg.qr(x - x.mean(0), mode="r").R.T / (len(x) - 1) ** 0.5


def _gaps(x: Tensor, y: Tensor) -> Iterator[Tensor]:
    y = y.double()
    return (torch.cdist(rows.double(), y) for rows in x.split(_ROWS))
