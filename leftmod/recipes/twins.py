"""Redrawing each shot from the style of its twin, the base's sample that is most like it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.images import to_float, to_levels
from leftmod.models.view import GeneratorView, style_axes
from leftmod.recipes.survey import Survey

JITTER = 0.15
DRIFT_WEIGHT = 0.02
NEARLY_EQUAL = 0.01  # Only below this is an error squared, so faint stains on flat colour count.


class Twins(nn.Module):
    """Styles from which the adapted generator should draw the shots.

    The styles learn too, but their drifts sum to zero. So what sets one shot apart goes into its
    style, and what all shots share is left for the adapter.
    """

    shots: Tensor
    styles: Tensor
    axes: Tensor

    @torch.no_grad()
    def __init__(self, view: GeneratorView, survey: Survey) -> None:
        super().__init__()
        w = view.styles(survey.latents)
        # Saved with the styles, since another kind of device would order them otherwise.
        self.register_buffer("shots", to_levels(survey.shots))
        self.register_buffer("styles", w[survey.twins])
        self.register_buffer("axes", style_axes(w))
        self.drifts = nn.Parameter(torch.zeros_like(self.styles))

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return styles [count, w_dim] near some twins', and those twins' shots."""
        chosen = torch.randint(len(self.shots), (count,), device=self.shots.device)
        drifts = (self.drifts - self.drifts.mean(0))[chosen]
        moves = (drifts + JITTER * torch.randn_like(drifts)) @ self.axes
        return self.styles[chosen] + moves, to_float(self.shots[chosen])

    def loss(self, drawn: Tensor, shots: Tensor) -> Tensor:
        """Compare the pixels, and the steps between neighbouring pixels."""
        error = drawn.float() - shots
        pixels, down, across = (
            F.smooth_l1_loss(each, torch.zeros_like(each), beta=NEARLY_EQUAL)
            for each in (error, error.diff(dim=2), error.diff(dim=3))
        )
        return pixels + (down + across) / 2 + DRIFT_WEIGHT * self.drifts.square().mean()
