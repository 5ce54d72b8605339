"""A translator whose content code is too narrow to hold a class, so it needs no true pairs.

The content is a short vector, the *pose*, and the lines of the small part of the picture that the
pose and the class explain least, the *detail*. Everything else must come from the class code.
Pictures of any size are scaled to a square, whose side is a power of two.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from funit.networks.config import TranslatorConfig
from funit.networks.layers import channels_last
from leftmod.metrics import resnet
from leftmod.utils import rng
from leftmod.utils.devices import poolable

COARSEST, CELLS = 8, 16  # The sides of the coarsest feature map, and of the map of surprise.
DETAIL_WIDTH, DETAIL_SHARE, LAYOUT_WIDTH = 32, 0.11, 20
RIDGE = 0.1


class Grid(NamedTuple):
    side: int  # Of the square.
    patch: int  # Pixels a side that one position of the finest map stands for.
    widths: list[int]  # Of each map, from the finest to the coarsest.

    @classmethod
    def of(cls, config: TranslatorConfig) -> "Grid":
        side = max(4 * COARSEST, 1 << (config.resolution - 1).bit_length())
        patch = min(2, side // (4 * COARSEST))
        levels = (side // patch // COARSEST).bit_length()
        return cls(side, patch, [config.width * n for n in (*[1] * (levels - 2), 2, 4)])


def resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return F.interpolate(images.float(), size, mode="bilinear", antialias=True)


def _conv(inputs: int, outputs: int, kernel: int = 3) -> nn.Conv2d:
    """It keeps the size, or with a kernel of 4, halves it."""
    conv = nn.Conv2d(inputs, outputs, kernel, 2 - kernel % 2, (kernel - 1) // 2, device="meta")
    return _drawn(conv)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return _drawn(nn.Linear(inputs, outputs, device="meta"))


def _drawn[Layer: (nn.Conv2d, nn.Linear)](layer: Layer) -> Layer:
    """Give a layer torch's usual scale, from the run's own random numbers."""
    weight = torch.empty(layer.weight.shape)
    if not weight.is_meta:
        rng.normal_(weight, std=(3 * weight[0].numel()) ** -0.5)
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(torch.zeros(len(weight)))
    return layer


class PoseEncoder(nn.Module):
    """Images -> [n, pose_dim + DETAIL_WIDTH, h, w]: the pose at every position, and the detail."""

    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        self.grid = _, patch, widths = Grid.of(config)
        top, hidden = widths[-1], config.mlp_width
        downs = (_conv(a, b, 4) for a, b in pairwise(widths))
        self.convs = nn.ModuleList([_conv(3 * patch**2, widths[0]), *downs])
        self.block = nn.ModuleList([_conv(top, top), _conv(top, top)])
        self.head = nn.Sequential(
            *(_conv(top, top, 4), nn.SiLU(), nn.Flatten()),
            *(_linear(top * (COARSEST // 2) ** 2, hidden), nn.SiLU()),
            _linear(hidden, 2 * config.pose_dim),
        )
        self.surprise = nn.Sequential(
            _linear(config.pose_dim, hidden // 2), nn.SiLU(), _linear(hidden // 2, CELLS**2)
        )
        self.lines = nn.Sequential(
            *(_conv(patch**2, DETAIL_WIDTH // 2), nn.SiLU()),
            *(_conv(DETAIL_WIDTH // 2, DETAIL_WIDTH, 4), nn.SiLU()),
            _conv(DETAIL_WIDTH, DETAIL_WIDTH, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        pose, _ = self.pose(images)
        return self.packed(pose, self.detail(images, pose))

    def pose(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of each image's pose."""
        x = self._patches(resized(images, (self.grid.side,) * 2))
        for conv in self.convs:
            x = F.silu(F.group_norm(conv(x), 1))
        x = x + self.block[1](F.silu(F.group_norm(self.block[0](x), 1)))
        mean, log_variance = self.head(x).float().chunk(2, dim=1)
        return mean, log_variance

    def detail(self, images: Tensor, pose: Tensor) -> Tensor:
        """Encode the lines, without their colour or contrast, where the pose expects surprise."""
        grey = poolable(resized(images, (self.grid.side,) * 2).mean(1, keepdim=True))
        grey = grey - F.avg_pool2d(grey, 7, 1, 3, count_include_pad=False)
        lines = self.lines(self._patches(grey * (F.avg_pool2d(grey**2, 7, 1, 3) + 0.02).rsqrt()))
        with torch.no_grad():
            surprise = F.avg_pool2d(self.surprise(pose).float().view(-1, 1, CELLS, CELLS), 3, 1, 1)
            least = surprise.flatten(1).topk(int(DETAIL_SHARE * CELLS**2)).values[:, -1]
            kept = (surprise >= least[:, None, None, None]).float()
        return lines * F.interpolate(kept, lines.shape[2:])

    @staticmethod
    def packed(pose: Tensor, detail: Tensor) -> Tensor:
        return torch.cat([pose[..., None, None].expand(-1, -1, *detail.shape[2:]), detail], 1)

    def _patches(self, images: Tensor) -> Tensor:
        return channels_last(F.pixel_unshuffle(images, self.grid.patch))


def pooled(maps: list[Tensor]) -> Tensor:
    return torch.cat([x.float().mean((2, 3)) for x in maps], dim=1)


class FrozenClassEncoder(nn.Module):
    """Images -> codes: the directions of ResNet-18's features that pictures of a class share."""

    mean: Tensor
    projection: Tensor

    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(sum(resnet.WIDTHS)))
        self.register_buffer("projection", torch.zeros(sum(resnet.WIDTHS), config.code_dim))
        with torch.device("cpu"):  # Its weights are downloaded, and are in no translator's file.
            self.network = resnet.ResNet18()

    def forward(self, images: Tensor) -> Tensor:
        return self.codes([*self.network.stages(images)])

    def codes(self, maps: list[Tensor]) -> Tensor:
        with torch.autocast(maps[0].device.type, enabled=False):
            return (pooled(maps) - self.mean) @ self.projection

    @torch.no_grad()
    def fit(self, first: Tensor, second: Tensor) -> None:
        """Find the canonical correlations of pooled features, where a row of each is of one class.

        Each direction is weighted by its correlation, so one that follows the pose counts little.
        """
        both = torch.cat([first, second]).cpu().double()
        spread, mean = torch.std_mean(both, 0)
        spread = spread + 0.1 * spread.mean() + 1e-9
        a, b = (standard := (both - mean) / spread).chunk(2)
        # With few pairs, directions correlate by chance, so those get a stronger ridge.
        ridge = RIDGE * max(1, 2 * len(mean) / len(a)) * torch.eye(len(mean))
        whitening = torch.linalg.inv(torch.linalg.cholesky(standard.T.cov() + ridge))
        shared = whitening @ (a.T @ b + b.T @ a) @ whitening.T / len(both)
        correlations, directions = torch.linalg.eigh(shared)
        best = slice(-self.projection.shape[1], None)
        projection = whitening.T @ directions[:, best] * correlations[best].clamp(min=0)
        self.projection.copy_(projection / spread[:, None] / ((standard @ projection).std() + 1e-9))
        self.mean.copy_(mean)


class Styled(nn.Module):
    """A norm whose scales and shifts come from a style, an activation, and a convolution."""

    def __init__(self, inputs: int, outputs: int, style: int) -> None:
        super().__init__()
        self.affine, self.conv = _linear(style, 2 * inputs), _conv(inputs, outputs)
        with torch.no_grad():
            self.affine.weight.mul_(0.3)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.affine(style)[..., None, None].chunk(2, dim=1)
        return self.conv(F.silu(torch.addcmul(shift, F.group_norm(x, 1), 1 + scale)))


class PoseDecoder(nn.Module):
    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        _, self.patch, widths = Grid.of(config)
        top, style, self.pose_dim = widths[-1], config.mlp_width, config.pose_dim
        self.from_code = _linear(config.code_dim, style)
        self.from_pose = _linear(config.pose_dim, style)
        self.mlp = nn.Sequential(nn.SiLU(), _linear(style, style), nn.SiLU())
        self.layout = _linear(style, LAYOUT_WIDTH * COARSEST**2)
        self.stem, self.from_detail = _conv(LAYOUT_WIDTH, top), _conv(DETAIL_WIDTH, widths[1], 1)
        self.blocks = nn.ModuleList(Styled(top, top, style) for _ in range(2 * config.blocks))
        self.ups = nn.ModuleList(Styled(a, b, style) for a, b in pairwise(widths[::-1]))
        self.out = Styled(widths[0], 3 * self.patch**2, style)

    def forward(self, content: Tensor, codes: Tensor) -> Tensor:
        """Return unclipped images. Either argument may be one for all of the other."""
        pose, detail = content[:, : self.pose_dim, 0, 0], content[:, self.pose_dim :]
        style = self.mlp(self.from_code(codes) + self.from_pose(pose))
        x = self.stem(channels_last(self.layout(style).unflatten(1, (-1, COARSEST, COARSEST))))
        for first, second in zip(self.blocks[::2], self.blocks[1::2], strict=True):
            x = x + second(first(x, style), style)
        for up in self.ups:
            if x.shape[2] == detail.shape[2]:
                x = x + self.from_detail(detail) * x.detach().std((1, 2, 3), keepdim=True)
            x = up(F.interpolate(x, scale_factor=2), style)
        return F.pixel_shuffle(self.out(x, style), self.patch).float()
