"""What StyleGAN2 and StyleSwin share: how a generator of styles is called, and truncation."""

from typing import Any

import torch
from torch import Tensor, nn

from leftmod.models.stylegan2.layers import Mapping

MEAN_STYLE_SAMPLES = 2048

# What is added to some feature maps, [1, channels, h, w], by their place among them.
Offsets = dict[int, Tensor] | None


class StyledGenerator(nn.Module):
    """`synthesis(w, features, offsets=)` takes styles [batch, w_dim] or [batch, slots, w_dim].

    It has the attribute `slots`, and appends its inner feature maps to `features`, if given.
    """

    config: Any
    mapping: Mapping
    synthesis: Any
    z_dim: int
    resolution: int

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return (self.z_dim,)

    @property
    def classes(self) -> int:
        return self.mapping.classes

    def forward(self, z: Tensor, labels: Tensor | None = None, truncation: float = 1.0) -> Tensor:
        """Latents [batch, z_dim] and class indices [batch] -> unclipped images [batch, 3, h, w]."""
        w = self.mapping(z, labels)
        if truncation != 1:
            w = self.mean_style().lerp(w, truncation)
        return self.synthesis(w)

    @torch.no_grad()
    def mean_style(self) -> Tensor:
        """Return the mean [1, w_dim] of the mapping as it is now, adapter included."""
        z = torch.randn(MEAN_STYLE_SAMPLES, self.z_dim, generator=torch.Generator().manual_seed(0))
        z = z.to(self.synthesis.constant)
        labels = torch.arange(len(z), device=z.device) % self.classes if self.classes else None
        return self.mapping(z, labels).mean(0, keepdim=True) + getattr(self, "mean_offset", 0)

    def set_mean_style(self, mean: Tensor) -> None:
        """Take a checkpoint's own mean style. An adapter then moves it as it moves the estimate."""
        offset = mean.reshape(1, -1).float() - self.mean_style()
        self.register_buffer("mean_offset", offset, persistent=False)
