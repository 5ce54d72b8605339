"""LFS-GAN's published recipe (Seo et al., 2023)."""

import torch
from torch import Tensor, nn

from leftmod.images import to_float
from leftmod.metrics.lpips import LPIPS
from leftmod.models.patches import Trunk
from leftmod.recipes.few_shot.anchored import Anchored
from leftmod.recipes.few_shot.mode_seeking import mode_seeking_loss
from leftmod.settings import TrainSettings
from leftmod.training import Losses
from leftmod.utils import rng

MODE_SAMPLES = 16  # In every pass, however the batch is split: fewer would seldom form pairs.
MAX_CLUSTERS = 16  # Among many more, two samples would seldom share a cluster.


class Paper(Anchored):
    centres: Tensor

    def __init__(
        self, generator: nn.Module, discriminator: Trunk, shots: Tensor, settings: TrainSettings
    ) -> None:
        super().__init__(generator, discriminator, shots, settings)
        self.mode_weight = 1.0 if settings.mode_weight is None else settings.mode_weight
        self.mode_terms = settings.sought
        if not (self.view.styled or "images" in self.mode_terms):
            raise ValueError("This base shows no styles or features. Add images to --mode-terms.")
        device = self.view.weight.device
        self.lpips = LPIPS().to(device)
        centres = shots[rng.randperm(len(shots))[:MAX_CLUSTERS]].to(device)
        self.register_buffer("centres", self.lpips(to_float(centres)), persistent=False)

    def diversity_losses(self) -> Losses:
        return {"modes": self.mode_weight * self.seek_modes()} if self.mode_weight else {}

    def seek_modes(self) -> Tensor:
        z = self.view.latents(MODE_SAMPLES)
        w = self.view.styles(z)
        features: list[Tensor] = []
        images = self.view.draw(w, features)
        embedded = self.lpips(images.detach())
        with torch.autocast(z.device.type, enabled=False):
            clusters = (self.centres.square().sum(1) - 2 * embedded @ self.centres.T).argmin(1)
        return mode_seeking_loss(clusters, z, w, features, images, self.mode_terms)
