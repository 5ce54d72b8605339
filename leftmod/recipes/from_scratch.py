"""The adversarial game that trains a base."""

import torch
from torch import Tensor

from leftmod.images import to_float
from leftmod.models.stylegan2 import Discriminator, Generator
from leftmod.recipes import gan
from leftmod.recipes.cells import Cells
from leftmod.recipes.warm_up import pixel_loss
from leftmod.training import Losses, Recipe, Step

RATE = 0.0025
MIXING = 0.9
PIXEL_WEIGHT = 200


class FromScratch(Recipe):
    """StyleGAN2's game, without the path length penalty. Batches are uint8 images."""

    preview: Tensor

    def __init__(self, generator: Generator, discriminator: Discriminator, batch_size: int) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.r1_weight = 0.0002 * generator.resolution**2 / batch_size  # Karras et al., 2020.
        self.register_buffer("preview", torch.randn(60, generator.z_dim))
        self.optimizers = [
            gan.adam(self.averaged(), RATE),
            gan.adam(discriminator.parameters(), RATE),
        ]

    def step(self, step: Step) -> None:
        def losses(batch: list[Tensor]) -> Losses:
            real = to_float(batch[0])
            fake, extra = self.draw(real, *batch[1:])
            if step.index % gan.R1_EVERY == 0:
                penalty = gan.r1_penalty(self.discriminator, real)
                extra["r1"] = gan.R1_EVERY * self.r1_weight * penalty
            return gan.both_losses(self.discriminator, real, fake) | extra

        step.descend(losses, *self.optimizers)

    def draw(self, real: Tensor, *traits: Tensor) -> tuple[Tensor, Losses]:
        """Return a batch of fakes, and any further losses on them."""
        return self.generator.synthesis(gan.mixed_styles(self.generator, len(real), MIXING)), {}

    def averaged(self) -> list[Tensor]:
        return list(self.generator.parameters())

    def samples(self) -> dict[str, Tensor]:
        return {"samples": self.generator(self.preview)}


class AfterWarmUp(FromScratch):
    """The game for a warmed-up generator, which keeps its mapping. Batches hold traits too.

    Most fakes are drawn from the real images' cells and held close to those images, so the game
    sharpens lines and drops no trait. The others mix styles, which the warm-up never did.
    """

    def __init__(
        self, generator: Generator, discriminator: Discriminator, batch_size: int, cells: Cells
    ) -> None:
        super().__init__(generator, discriminator, batch_size)
        self.cells = cells

    def draw(self, real: Tensor, *traits: Tensor) -> tuple[Tensor, Losses]:
        paired = len(real) - len(real) // 4
        with torch.no_grad():
            w = gan.mixed_styles(self.generator, len(real), 1.0)
            w[:paired] = self.generator.mapping(self.cells(traits[0][:paired]))[:, None]
        fake = self.generator.synthesis(w)
        return fake, {"pixels": PIXEL_WEIGHT * pixel_loss(fake[:paired], real[:paired])}

    def averaged(self) -> list[Tensor]:
        return list(self.generator.synthesis.parameters())

    def pace(self, progress: float) -> float:
        return min(1.0, 0.05 + 20 * progress, 2 * (1 - progress))
