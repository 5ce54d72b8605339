"""The few-shot methods that papers compare with. The caller chooses which parameters learn."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.inference.view import GeneratorView
from leftmod.models.patches import PatchDiscriminator, Trunk
from leftmod.recipes import gan
from leftmod.recipes.augmentation import augment
from leftmod.recipes.few_shot.anchored import Anchored
from leftmod.recipes.few_shot.base import FewShot
from leftmod.settings import TrainSettings
from leftmod.training import Losses, Step

STYLE_RATE = 0.02  # Offsets to the styles take larger steps than weights do.
FROZEN_SHARE = 0.5  # Of the discriminator's layers, from its input on.
CORRESPONDENCE_WEIGHT, CORRESPONDING = 1000, 4


class Augmented(FewShot):
    """Plays against the base's whole discriminator, with differentiable augmentation.

    This is `finetune` and `styles` (Alanov et al., 2023). For `freezed` (Mo et al., 2020), the
    discriminator's first layers are frozen too.
    """

    periods = (gan.R1_EVERY,)

    def __init__(
        self,
        generator: nn.Module,
        discriminator: Trunk,
        shots: Tensor,
        settings: TrainSettings,
        rate: float,
    ) -> None:
        super().__init__(generator, shots, flip=settings.flip is not False)
        self.discriminator = PatchDiscriminator(discriminator, taps=[])
        self.r1_weight = gan.r1_weight(self.view.size, settings.batch_size)
        if settings.recipe == "freezed":
            layers = [each for each in discriminator.modules() if list(each.parameters(False))]
            for layer in layers[: int(FROZEN_SHARE * len(layers))]:
                layer.requires_grad_(False)
        self.optimizers = [
            gan.adam(self.trained(), STYLE_RATE if settings.recipe == "styles" else rate),
            gan.adam([p for p in discriminator.parameters() if p.requires_grad], rate),
        ]

    def step(self, step: Step) -> None:
        def logits(images: Tensor) -> Tensor:
            return self.discriminator.whole(augment(images))

        def game(batch: list[Tensor]) -> tuple[Losses, Losses]:
            real = self.prepared(batch)
            fake = self.view.draw(self.view.styles(self.view.latents(len(real))))
            d_losses, g_losses = gan.both_losses(logits, real, fake)
            if step.index % gan.R1_EVERY == 0:
                d_losses["r1"] = self.r1_weight * gan.R1_EVERY * gan.r1_penalty(logits, real)
            return d_losses, g_losses

        step.play(game, self.optimizers[1:], self.optimizers[:1])

    def averaged(self) -> list[Tensor]:
        return self.trained()


class Correspondence(Anchored):
    """Cross-domain correspondence (Ojha et al., 2021)."""

    def __init__(
        self, generator: nn.Module, discriminator: Trunk, shots: Tensor, settings: TrainSettings
    ) -> None:
        super().__init__(generator, discriminator, shots, settings)
        self.source = self.view.frozen_copy()

    def diversity_losses(self) -> Losses:
        """Equations 1 to 3: samples resemble each other as the base's do, in every layer."""
        z = self.view.latents(CORRESPONDING)
        with torch.no_grad():
            source = _similarities(self.source, z)
        adapted = _similarities(self.view, z)
        # The published weight goes with a mean over the entries, and not over the distributions.
        divergence = F.kl_div(adapted, source, reduction="none", log_target=True).mean()
        return {"correspondence": CORRESPONDENCE_WEIGHT * divergence}


def _similarities(view: GeneratorView, z: Tensor) -> Tensor:
    """Return [layers, n, n - 1]: the log softmax of each sample's cosines with the others."""
    features: list[Tensor] = []
    images = view.draw(view.styles(z), features)
    indices = torch.arange(len(z), device=z.device)
    others = (indices[:, None] + indices[1:]) % len(z)
    with torch.autocast(z.device.type, enabled=False):
        rows = (F.normalize(each.float().flatten(1)) for each in features or [images])
        return torch.stack([(each @ each.T).gather(1, others) for each in rows]).log_softmax(2)
