"""Each shot's pivot (Roich et al., 2021): the style from which the base draws it most nearly."""

import torch
from torch import Tensor, nn

from leftmod.images import to_float, to_levels
from leftmod.inference.view import GeneratorView, style_axes
from leftmod.recipes.few_shot.appearance import FeatureMaps
from leftmod.recipes.few_shot.survey import Survey
from leftmod.utils import rng

SPREAD_SAMPLES, RIDGE = 1024, 0.01
PROJECTION_RATE, PROJECTION_PRIOR = 0.1, 0.05
JITTER, DRIFT_PRIOR = 0.15, 0.02  # In standard deviations of the styles.
FEATURE_SHARE = 0.3
WORST_ERROR, LEAST_MISFIT = 0.22, 0.25  # The misfit is the error as a share of the worst.


class Pivots(nn.Module):
    """Styles from which the adapted generator should draw the shots.

    The styles learn too, but their drifts sum to zero. So what sets one shot apart goes into its
    style, and what all shots share is left for the adapter.
    """

    shots: Tensor
    projected: Tensor
    mean: Tensor
    axes: Tensor
    precision: Tensor

    def __init__(self, view: GeneratorView, shots: Tensor, nearest: Tensor) -> None:
        """`shots` are in [-1, 1], and the search for their styles starts from `nearest`."""
        super().__init__()
        with torch.no_grad(), torch.autocast(shots.device.type, enabled=False):
            axes = style_axes(w := view.styles(view.latents(SPREAD_SAMPLES)))
            ridge = RIDGE * axes.square().sum(0).mean() + 1e-12
            precision = (axes.T @ axes + ridge * torch.eye(len(axes))).inverse()
        # A checkpoint keeps these, since another kind of device would draw others.
        self.register_buffer("shots", to_levels(shots))
        self.register_buffer("mean", w.mean(0))
        self.register_buffer("axes", axes.to(w))
        self.register_buffer("precision", precision.to(w))
        self.register_buffer("projected", nearest.float().clone())
        self.drifts = nn.Parameter(torch.zeros_like(nearest))

    def project(
        self, base: GeneratorView, maps: FeatureMaps, found: Survey, steps: int, batch_size: int
    ) -> None:
        """Move the styles until the base's images have the shots' pixels and features.

        The colours of a new style would mislead the search, so it then compares shapes in grey.
        """

        def seen(images: Tensor) -> list[Tensor]:
            grey = images.mean(1, keepdim=True)
            spread, mean = torch.std_mean(grey, (2, 3), keepdim=True)
            images = ((grey - mean) / (2 * spread + 0.01)).lerp(images, found.nearness)
            return [images, *maps(images)]

        batches = (each.split(batch_size) for each in (self.projected, self.shots))
        for w, shots in zip(*batches, strict=True):
            targets = seen(found.polarity * to_float(shots))
            moves = torch.zeros_like(w, requires_grad=True)
            optimizer = torch.optim.Adam([moves], PROJECTION_RATE, betas=(0.8, 0.99))
            for _ in range(steps):
                error = _difference(seen(base.draw(self._moved(w, moves)).float()), targets)
                (error + PROJECTION_PRIOR * moves.square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
            w.copy_(self._moved(w, moves.detach()))

    def gathered(self, w: Tensor, gain: float, along: float, across: float) -> Tensor:
        """Move the base's styles by `gain` times the shift from their mean to the pivots' mean.

        Their spread is scaled by `along` in that direction, which tells the subset from the rest,
        and by `across` in all others.
        """
        with torch.autocast(w.device.type, enabled=False):
            shift, offsets = self.projected.mean(0) - self.mean, w - self.mean
            normal = self.precision @ shift
            shares = offsets @ normal / (shift @ normal + 1e-9)
            return (
                self.mean + across * offsets + (gain + (along - across) * shares[:, None]) * shift
            )

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return styles [count, w_dim] near some pivots', and those pivots' shots."""
        chosen = rng.randint(len(self.shots), (count,), device=self.shots.device)
        drifts = (self.drifts - self.drifts.mean(0))[chosen]
        styles = self._moved(self.projected[chosen], drifts + JITTER * rng.randn_like(drifts))
        return styles, to_float(self.shots[chosen])

    def loss(self, drawn: list[Tensor], shots: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Compare images and the feature maps that follow them. Return the loss, and the misfit.

        Where pivots can match their shots, they teach the change directly, and where they cannot,
        they would teach a blur. So the loss counts for more as the misfit falls from 1 towards 0.
        """
        error = pixel_error(drawn[0], shots[0])
        misfit = (error.detach() / WORST_ERROR).clamp(LEAST_MISFIT, 1)
        features = FEATURE_SHARE * misfit**2 * _difference(drawn[1:], shots[1:])
        return (error + features + DRIFT_PRIOR * self.drifts.square().mean()) / misfit**3, misfit

    def _moved(self, w: Tensor, moves: Tensor) -> Tensor:
        with torch.autocast(w.device.type, enabled=False):
            return w + moves @ self.axes


def pixel_error(drawn: Tensor, shots: Tensor) -> Tensor:
    """Compare the pixels, and the steps between neighbouring pixels."""
    error = drawn - shots
    return (
        error.abs().mean() + (error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()) / 2
    )


def _difference(maps: list[Tensor], targets: list[Tensor]) -> Tensor:
    """Return the mean absolute difference, over each target's own mean absolute deviation."""
    errors = []
    for own, target in zip(maps, map(Tensor.float, targets), strict=True):
        deviation = (target - target.mean((0, 2, 3), keepdim=True)).abs().mean()
        errors.append((own - target).abs().mean() / (deviation + 0.05))
    return torch.stack(errors).mean()
