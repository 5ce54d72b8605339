"""How far images are from looking like the shots. Images are [n, 3, h, w] in [-1, 1]."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.patches import Trunk, tapped
from leftmod.recipes.few_shot.sliced import SlicedDistance
from leftmod.utils import rng
from leftmod.utils.devices import poolable

POINTS = 512  # At most, from each image at each scale.
REAL_POINTS = 8192  # From all shots together.
PALETTE_SIZE = 1024
SMALLEST_MAP, SMALLEST_IMAGE = 8, 16  # Pixels a side.


class FeatureMaps(nn.Module):
    """Images -> a frozen discriminator's map of each size, from half the image's down to 8x8."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk = trunk.requires_grad_(False)
        taps = range(trunk.maps_per_size - 1, len(trunk.map_shapes), trunk.maps_per_size)
        self.taps = [tap for tap in taps if trunk.map_shapes[tap][1] >= SMALLEST_MAP] or [taps[0]]

    def forward(self, images: Tensor) -> list[Tensor]:
        return tapped(self.trunk, images, self.taps)


class Appearance(nn.Module):
    """Compares distributions of colours, of 3x3 patches at each scale, and of feature vectors.

    None of them knows where in the image a point lies, so the shots' poses are not learned.
    """

    palette: Tensor

    @torch.no_grad()
    def __init__(self, maps: FeatureMaps, shots: Tensor, batch_size: int) -> None:
        super().__init__()
        count = REAL_POINTS // len(shots)
        parts = [_points(batch, maps(batch), count) for batch in shots.split(batch_size)]
        colours = torch.cat([part["colours"][0] for part in parts])
        chosen = rng.randint(len(colours), (PALETTE_SIZE,), device=colours.device)
        self.register_buffer("palette", colours[chosen], persistent=False)
        self.distances = nn.ModuleDict()
        for kind in parts[0]:
            scales = zip(*(part[kind] for part in parts), strict=True)
            with torch.autocast(shots.device.type, enabled=False):
                distances = [SlicedDistance(torch.cat(points).float()) for points in scales]
            self.distances[kind] = nn.ModuleList(distances)

    def forward(self, images: Tensor, maps: list[Tensor]) -> dict[str, Tensor]:
        """Return the three distances, given the images and their feature maps."""
        losses = {}
        for kind, scales in _points(images, maps, POINTS).items():
            pairs = zip(self.distances[kind].children(), scales, strict=True)
            losses[kind] = torch.stack([distance(points) for distance, points in pairs]).mean()
        return losses

    def off_palette(self, images: Tensor) -> Tensor:
        """Return the mean distance to the nearest of the shots' colours."""
        colours = _patches(images, 1, POINTS // 2)
        with torch.autocast(colours.device.type, enabled=False):
            gaps = torch.addmm(
                self.palette.square().sum(1), colours.detach(), self.palette.T, alpha=-2
            )
        return F.l1_loss(colours, self.palette[gaps.min(1).indices])


def _points(images: Tensor, maps: list[Tensor], count: int) -> dict[str, list[Tensor]]:
    """Return [points, channels] at each scale, from `count` places or fewer in each image."""
    pyramid = [images]
    while min(pyramid[-1].shape[2:]) >= 2 * SMALLEST_IMAGE:
        pyramid.append(F.avg_pool2d(poolable(pyramid[-1]), 2))
    return {
        "colours": [_patches(images, 1, count)],
        "patches": [_patches(level, 3, count) for level in pyramid],
        "features": [_patches(each, 1, count) for each in maps],
    }


def _patches(x: Tensor, side: int, count: int) -> Tensor:
    """[n, c, h, w] -> [points, side * side * c]"""
    height, width = x.shape[2:]
    indices = torch.arange(height * width, device=x.device).view(height, width)
    corners = indices[: height - side + 1, : width - side + 1].flatten()
    if len(corners) > count:
        corners = corners[rng.randint(len(corners), (count,), device=x.device)]
    chosen = (corners[:, None] + indices[:side, :side].flatten()).flatten()
    points = x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, chosen)
    return points.view(len(x) * len(corners), -1)
