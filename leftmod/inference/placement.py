"""Where a picture's subject lies, against where the base draws its own.

A placement is five numbers: the side that it faces (1, or -1 for the mirror image), a turn in
radians, the logarithm of a zoom, and a shift across and down, in halves of the side.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from leftmod.utils.devices import poolable

TURNS, ZOOMS, SHIFTS = (0, -0.2, 0.2), (0, -0.2, 0.2), (0, -0.15, 0.15)


def placements() -> Tensor:
    """Return the placements [n, 5] that a search tries first."""
    axes = ((1, -1), TURNS, ZOOMS, SHIFTS, SHIFTS)
    return torch.cartesian_prod(*(torch.tensor(each, dtype=torch.float32) for each in axes))


def placed(images: Tensor, placements: Tensor) -> Tensor:
    """Move the base's images [n, 3, h, w] to where the picture's subject is."""
    return _warped(images, _matrices(placements))


def straightened(images: Tensor, placements: Tensor) -> Tensor:
    """Undo `placed`."""
    linear, shift = _matrices(placements).split(2, dim=2)
    inverse = linear.mT / linear[:, :1].square().sum(2, keepdim=True)
    return _warped(images, torch.cat([inverse, -inverse @ shift], 2))


def _matrices(placements: Tensor) -> Tensor:
    side, turn, zoom, across, down = placements.unbind(1)
    cos, sin = turn.cos() * zoom.exp(), turn.sin() * zoom.exp()
    return torch.stack([side * cos, -sin, across, side * sin, cos, down], 1).view(-1, 2, 3)


def _warped(images: Tensor, matrices: Tensor) -> Tensor:
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(matrices, [*images.shape], align_corners=False)
        return F.grid_sample(poolable(images.float()), grid, "bicubic", "border", False)
