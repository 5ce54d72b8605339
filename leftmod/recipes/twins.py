"""Pairing each shot with its twin: the base's sample that has most nearly its shape."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.images import to_float
from leftmod.models.view import GeneratorView, style_axes
from leftmod.recipes.restyling import shrunk

MAX_TWINS = 64
STYLE_SAMPLES = 1024
INVERSION_MARGIN = 0.1
JITTER = 0.15
DRIFT_WEIGHT = 0.02


class Twins(nn.Module):
    """Styles from which the adapted generator should draw the shots.

    The styles learn too, but their drifts sum to zero. So what sets one shot apart goes into its
    style, and what all shots share is left for the adapter.
    """

    shots: Tensor
    styles: Tensor
    axes: Tensor
    likeness: Tensor
    polarity: Tensor

    def __init__(self, view: GeneratorView, shots: Tensor, candidates: int) -> None:
        super().__init__()
        with torch.no_grad():
            w = view.styles(view.latents(max(STYLE_SAMPLES, candidates)))
            shots = to_float(shots[torch.randperm(len(shots))[:MAX_TWINS]]).to(w.device)
            samples = torch.cat([shrunk(view.draw(c)) for c in w[:candidates].split(8)])
            upright, negative = (_match(shrunk(shots), sign * samples) for sign in (1, -1))
            inverted = negative[1] > upright[1] + INVERSION_MARGIN
            best, likeness = negative if inverted else upright
        self.register_buffer("shots", shots, persistent=False)
        self.register_buffer("styles", w[best])
        self.register_buffer("axes", style_axes(w))
        # How well the lines of shots and twins coincide, from 0 to 1.
        self.register_buffer("likeness", likeness.clamp(min=0))
        # -1 if the shots have light lines where the base has dark ones, as chalk on a board has.
        self.register_buffer("polarity", 1 - 2 * inverted.float())
        self.drifts = nn.Parameter(torch.zeros_like(self.styles))

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return styles [count, w_dim] near some twins', and those twins' shots."""
        chosen = torch.randint(len(self.shots), (count,), device=self.shots.device)
        drifts = (self.drifts - self.drifts.mean(0))[chosen]
        moves = (drifts + JITTER * torch.randn_like(drifts)) @ self.axes
        return self.styles[chosen] + moves, self.shots[chosen]

    def loss(self, drawn: Tensor, shots: Tensor) -> Tensor:
        pixels = F.smooth_l1_loss(drawn, shots, beta=0.1)
        return pixels + DRIFT_WEIGHT * self.drifts.square().mean()


def _match(shots: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return each shot's nearest sample by shape, and the mean correlation of the pairs' lines."""
    best = (_shape(shots) @ _shape(samples).T).argmax(1)
    return best, F.cosine_similarity(_lines(shots), _lines(samples[best])).mean()


def _shape(images: Tensor) -> Tensor:
    """How each image departs from its set's mean, in which a change of style mostly cancels."""
    pixels = F.avg_pool2d(images, 2).flatten(1)
    return F.normalize(pixels - pixels.mean(0) if len(pixels) > 1 else pixels)


def _lines(images: Tensor) -> Tensor:
    grey = images.mean(1, keepdim=True)
    return (grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)).flatten(1)
