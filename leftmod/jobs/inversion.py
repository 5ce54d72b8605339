"""Finding the placement, the styles and the inner features from which a GAN draws a picture."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import trange

from leftmod.inference.placement import placed, placements, straightened
from leftmod.inference.view import GeneratorView, style_axes
from leftmod.metrics.lpips import LPIPS
from leftmod.utils.devices import poolable

STYLE_SAMPLES, STARTS = 2048, 4
EXPLORING, STYLING = 0.2, 0.6  # The shares of the steps at which each of those stages ends.
RATE, PLACING_RATE, FEATURE_RATE, NOISE = 0.15, 0.015, 0.05, 0.2
PRIOR, SLOT_PRIOR, FEATURE_PRIOR = 0.01, 0.05, 0.05
MOVING_COST = 1.15  # Moving a picture blurs it a little, so it must fit this much better for it.
STRANGE = 2  # A picture is, this many times as far from the samples as they are from each other.
COARSE, COMPARED_AT = 16, 256  # Pixels a side.
FITTED = (1 / 4, 1 / 2)  # The sides of the feature maps that are fitted, as shares of the image's.


class Distance:
    """Each image's distance from a picture, in pixels at three scales and perhaps LPIPS."""

    def __init__(self, picture: Tensor, perceptual: bool) -> None:
        self.size = (min(COMPARED_AT, picture.shape[2]), min(COMPARED_AT, picture.shape[3]))
        self.picture = _shrunk(picture, self.size)
        self.lpips = LPIPS().to(picture.device) if perceptual else None
        self.embedded = self.lpips(self.picture) if self.lpips else None

    def __call__(self, images: Tensor) -> Tensor:
        images = _shrunk(images, self.size)
        gaps = (F.avg_pool2d(poolable(images - self.picture), n, ceil_mode=True) for n in (1, 2, 4))
        total = torch.stack([gap.abs().mean((1, 2, 3)) for gap in gaps]).mean(0)
        if self.lpips is None:
            return total
        return total + (self.lpips(images) - self.embedded).square().sum(1)


@dataclass
class Search:
    """Its moves are along axes on which the base's styles have unit spread."""

    view: GeneratorView
    distance: Distance
    steps: int
    rng: torch.Generator

    def __post_init__(self) -> None:
        self.progress = iter(trange(self.steps, desc="projecting", disable=None, leave=False))
        self.ends = [max(1, round(share * self.steps)) for share in (EXPLORING, STYLING, 1)]

    @torch.no_grad()
    def start(self) -> None:
        """Take the samples that lie nearest, half of them in place and half of them moved."""
        view, picture = self.view, self.distance.picture
        z = torch.randn(STYLE_SAMPLES, view.z_dim, generator=self.rng).to(view.weight)
        w, tried = view.styles(z), placements().to(picture.device)
        small = _shrunk(picture, (2 * COARSE,) * 2).expand(len(tried), -1, -1, -1)
        pictures = _shrunk(straightened(small, tried), (COARSE,) * 2)
        samples = [_shrunk(view.draw(x), (COARSE,) * 2) for x in w[: STARTS + self.steps].split(8)]
        own = torch.cat(samples).flatten(1)
        gaps = torch.cdist(own, pictures.flatten(1), p=1)
        usual = torch.cdist(own, own, p=1).fill_diagonal_(torch.inf).amin(1).median()
        self.is_strange = bool(gaps.min() > STRANGE * usual)
        moves = tried[:, 1:].any(1)
        best = []
        for allowed in (~moves, moves):
            least, where = gaps.masked_fill(~allowed, torch.inf).min(1)
            rows = least.argsort()[: STARTS // 2]
            best.append((rows, where[rows]))
        rows, where = map(torch.cat, zip(*best, strict=True))
        self.z, self.w, self.axes = z[rows], w[rows, None], style_axes(w).to(w)
        self.placement, self.moves = tried[where], moves[where].float()
        self.shared = torch.zeros_like(self.w)

    def explore(self) -> None:
        """Follow every start, and keep the best."""
        losses = self._fit_styles(self.ends[0], None, NOISE)
        best = (losses * MOVING_COST**self.moves).argmin()[None]
        for name in ("z", "w", "shared", "placement", "moves"):
            setattr(self, name, getattr(self, name)[best])

    def fit_styles(self) -> Tensor:
        """Free each layer's style, and return the offsets from `w`."""
        per_slot = self.w.new_zeros(1, self.view.slots, self.w.shape[2], requires_grad=True)
        self._fit_styles(self.ends[1] - self.ends[0], per_slot, 0)
        return ((self.shared + per_slot) @ self.axes).detach()

    def _fit_styles(self, steps: int, per_slot: Tensor | None, noise: float) -> Tensor:
        shared, nudge = self.shared.requires_grad_(), torch.zeros_like(self.placement)
        free = F.pad(self.moves[:, None].expand(-1, 4), (1, 0))  # The side stays.
        styles, losses = [shared] if per_slot is None else [shared, per_slot], self.moves
        groups = {RATE: styles, PLACING_RATE: [nudge.requires_grad_()]}
        for done in self._descend(groups, steps):
            shake = (
                torch.randn(shared.shape, generator=self.rng).to(shared) * noise * (1 - done) ** 2
            )
            w = self.w + (sum(styles) + shake) @ self.axes
            images = self.view.draw(w.expand(-1, self.view.slots, -1))
            losses = self.distance(placed(images, self.placement + free * nudge))
            losses = losses + PRIOR * shared.square().mean((1, 2))
            spread = 0 if per_slot is None else SLOT_PRIOR * per_slot.square().mean()
            (losses.sum() + spread).backward(inputs=[*styles, nudge])
        self.shared, self.placement = shared.detach(), (self.placement + free * nudge).detach()
        return losses.detach()

    def fit_features(self, w: Tensor) -> dict[int, Tensor]:
        """Return small offsets to the middle feature maps, for what no style can draw."""
        maps: list[Tensor] = []
        with torch.no_grad():
            self.view.draw(w, maps)
        low, high = (share * min(self.view.size[0], COMPARED_AT) for share in FITTED)
        chosen = {n: x.float() for n, x in enumerate(maps) if low <= x.shape[2] <= high}
        scales = {n: x.square().mean((2, 3), keepdim=True).sqrt() for n, x in chosen.items()}
        offsets = {n: torch.zeros_like(x, requires_grad=True) for n, x in chosen.items()}
        if offsets:
            for _ in self._descend(
                {FEATURE_RATE: [*offsets.values()]}, self.ends[2] - self.ends[1]
            ):
                images = self.view.draw(w, offsets={n: x * scales[n] for n, x in offsets.items()})
                size = sum(x.square().mean() for x in offsets.values())
                loss = self.distance(placed(images, self.placement)).sum() + FEATURE_PRIOR * size
                loss.backward(inputs=[*offsets.values()])
        return {n: (x * scales[n]).detach() for n, x in offsets.items()}

    def _descend(self, groups: dict[float, list[Tensor]], steps: int) -> Iterator[float]:
        """Yield the share of a stage that is done, and step on the gradients that are left."""
        optimizer = torch.optim.Adam([{"params": x} for x in groups.values()], betas=(0.8, 0.99))
        for index, _ in zip(range(steps), self.progress, strict=False):
            for group, rate in zip(optimizer.param_groups, groups, strict=True):
                group["lr"] = rate * min(1, 3 * (1 - index / steps))
            yield index / steps
            optimizer.step()
            optimizer.zero_grad()


def likeness(image: Tensor, picture: Tensor) -> float:
    """Return the correlation of two images' edges, at 32 px."""
    small = _shrunk(torch.stack([image, picture]), (2 * COARSE,) * 2)
    edges = torch.cat([small.diff(dim=axis).flatten(1) for axis in (2, 3)], 1)
    return float(F.cosine_similarity(edges[0], edges[1], dim=0))


def _shrunk(images: Tensor, size: tuple[int, int]) -> Tensor:
    return F.adaptive_avg_pool2d(poolable(images.float()), size)
