"""StyleGAN2's game with relaxed realism (Ojha et al., 2021), on which LFS-GAN builds."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from leftmod.models.patches import PatchDiscriminator, Trunk, taps_from_32
from leftmod.modulators import ADDITIVE
from leftmod.recipes import gan
from leftmod.recipes.few_shot.base import FewShot
from leftmod.settings import TrainSettings
from leftmod.training import Losses, Step
from leftmod.utils import rng
from leftmod.utils.modes import frozen

RATE = 0.002
MIXING = 0.9
R1_WEIGHT = 10
PATH_WEIGHT, PATH_EVERY, PATH_DECAY = 2, 4, 0.01
ANCHORS, ANCHOR_SPREAD, ANCHOR_EVERY = 10, 0.1, 4


class Anchored(FewShot):
    periods = (ANCHOR_EVERY, PATH_EVERY, gan.R1_EVERY)
    anchors: Tensor
    mean_path_length: Tensor

    def __init__(
        self,
        generator: nn.Module,
        discriminator: Trunk,
        shots: Tensor,
        settings: TrainSettings,
    ) -> None:
        super().__init__(generator, shots, flip=settings.flip is not False)
        self.patches = PatchDiscriminator(discriminator, taps_from_32(discriminator)[:1])
        self.register_buffer("anchors", rng.randn(ANCHORS, self.view.z_dim))
        self.register_buffer("mean_path_length", torch.zeros(()))
        # The published rate is in stored units, and the mapping stores its weights 100 times
        # larger. Ours is relative to the weights, so its additive terms are slowed to match.
        named = self.view.mapping_parameters().items()
        slow = [p for name, p in named if name.endswith(ADDITIVE)]
        rest = [p for p in self.trained() if p not in set(slow)]
        factors = [{"params": rest}, {"params": slow, "lr": RATE / 100}]
        self.optimizers = [
            gan.adam(factors, RATE, lazy_every=PATH_EVERY),
            gan.adam(self.patches.parameters(), RATE, lazy_every=gan.R1_EVERY),
        ]

    def step(self, step: Step) -> None:
        """Latents near the anchors must make whole real images, and the rest real patches."""
        g_optimizer, d_optimizer = self.optimizers
        anchored = step.index % ANCHOR_EVERY == 0
        discriminator: gan.Logits = self.patches.whole if anchored else self.patches

        def discriminator_loss(batch: list[Tensor]) -> Losses:
            with torch.no_grad():
                fake = self.draw(len(batch[0]), anchored)
            return {
                "d": gan.discriminator_loss(
                    discriminator(self.prepared(batch)), discriminator(fake)
                )
            }

        def r1_penalty(batch: list[Tensor]) -> Losses:
            return {
                "r1": R1_WEIGHT * gan.R1_EVERY * gan.r1_penalty(discriminator, self.prepared(batch))
            }

        def generator_loss(batch: list[Tensor]) -> Losses:
            with frozen(self.patches):
                losses = {
                    "g": gan.generator_loss(discriminator(self.draw(len(batch[0]), anchored)))
                }
            return losses | self.diversity_losses()

        def path_length_penalty(batch: list[Tensor]) -> Losses:
            lengths = self.path_lengths(max(1, len(batch[0]) // 2))
            mean = step.mean_over_processes(lengths.mean())
            self.mean_path_length.lerp_(mean, PATH_DECAY / len(step.passes))
            penalty = (lengths - self.mean_path_length).square().mean()
            return {"path": PATH_WEIGHT * PATH_EVERY * penalty}

        step.descend(discriminator_loss, d_optimizer)
        if step.index % gan.R1_EVERY == 0:
            step.descend(r1_penalty, d_optimizer)
        step.descend(generator_loss, g_optimizer)
        if step.index % PATH_EVERY == 0:
            step.descend(path_length_penalty, g_optimizer)

    def draw(self, count: int, anchored: bool) -> Tensor:
        if not anchored:
            return self.view.draw(gan.mixed_styles(self.view, count, MIXING))
        z = self.anchors[rng.randint(ANCHORS, (count,), device=self.anchors.device)]
        return self.view.draw(self.view.styles(z + ANCHOR_SPREAD * rng.randn_like(z)))

    @abstractmethod
    def diversity_losses(self) -> Losses:
        """Return the losses that keep the samples apart."""

    def path_lengths(self, count: int) -> Tensor:
        """Return how fast each image changes with its styles, along a random direction."""
        w = gan.mixed_styles(self.view, count, MIXING).requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            images = self.view.draw(w)
        direction = rng.randn_like(images) / images.shape[2:].numel() ** 0.5
        (gradient,) = torch.autograd.grad((images * direction).sum(), w, create_graph=True)
        return gradient.square().sum(2).mean(1).sqrt()
