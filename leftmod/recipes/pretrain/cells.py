"""A division of the latent space that gives each value of each trait a cell of its own.

A trait takes a few latent axes, and its values are split in two along one axis after another.
Values that look alike end up side by side, and a cell is as likely as its value is frequent, so
a Gaussian latent picks traits as the data does, provided that they are independent.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.utils import rng

Bounds = list[tuple[float, float]]  # A cell's lower and upper quantile on each axis.


def split(looks: Tensor, counts: Tensor, values: Tensor) -> Iterator[tuple[int, Bounds]]:
    """Halve `values` along their looks' first principal axis, until each stands alone."""
    if len(values) == 1:
        yield int(values), []
        return
    centred = looks[values] - looks[values].mean(0)
    values = values[torch.linalg.eigh((centred @ centred.T).double()).eigenvectors[:, -1].argsort()]
    quantiles = counts[values].cumsum(0)[:-1] / counts[values].sum()
    cut = int((quantiles - 0.5).abs().argmin())
    edge = float(quantiles[cut])
    for side, bounds in ((values[: cut + 1], (0.0, edge)), (values[cut + 1 :], (edge, 1.0))):
        for value, deeper in split(looks, counts, side):
            yield value, [bounds, *deeper]


class Cells(nn.Module):
    """Traits are rows [batch, traits] of indices into one list of all traits' values."""

    low: Tensor
    high: Tensor

    def __init__(self, images: Tensor, traits: Tensor, z_dim: int) -> None:
        super().__init__()
        counts = traits.flatten().bincount()
        looks = torch.zeros(len(counts), 3 * 16 * 16)
        for chunk, rows in zip(images.split(256), traits.split(256), strict=True):
            small = F.adaptive_avg_pool2d(chunk.float(), 16).flatten(1)
            for column in rows.T:
                looks.index_add_(0, column, small)
        looks /= counts[:, None]

        low, high = torch.zeros(len(counts), z_dim), torch.ones(len(counts), z_dim)
        self.axes = 0
        for column in traits.T:
            cells = dict(split(looks, counts, column.unique()))
            first, self.axes = self.axes, self.axes + max(map(len, cells.values()))
            if self.axes >= z_dim:
                raise ValueError(
                    f"The traits have too many values for {z_dim} latent axes. "
                    "Drop some columns, or raise --z-dim."
                )
            for value, bounds in cells.items():
                for axis, (lower, upper) in enumerate(bounds, first):
                    low[value, axis], high[value, axis] = lower, upper
        if not self.axes:
            raise ValueError("All images have the same traits. Leave --traits out.")
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    def forward(self, traits: Tensor) -> Tensor:
        """Draw a latent [batch, z_dim] from inside each row's cells."""
        low, high = self.low[traits].amax(1), self.high[traits].amin(1)
        quantiles = low.lerp(high, rng.rand_like(low)).clamp(1e-6, 1 - 1e-6)
        z = 2**0.5 * torch.erfinv(2 * quantiles - 1)
        # The mapping scales a latent to unit mean square. The free axes take up the slack, so
        # that the scaling moves no latent out of its cell.
        used, free = z[:, : self.axes], z[:, self.axes :]
        slack = (z.shape[1] - used.square().sum(1, keepdim=True)).clamp(min=0)
        return torch.cat([used, F.normalize(free) * slack.sqrt()], dim=1)
