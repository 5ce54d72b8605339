"""The default recipe. It needs no downloaded network, and one generator pass a step.

Three pulls act on the adapter:
- Twins: where the shots line up with the base's samples, each is redrawn from its twin's style.
- Patches: a discriminator judges free samples patch by patch, at three scales.
- Structure: inside the generator, free samples must differ from each other as the base's do.
"""

from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leftmod.adapters import disable_adapter
from leftmod.models.patches import PatchDiscriminator, paper_tap
from leftmod.models.stylegan2 import Discriminator, Generator
from leftmod.recipes import gan
from leftmod.recipes.few_shot import FewShot
from leftmod.recipes.twins import Twins
from leftmod.settings import TrainSettings
from leftmod.training import Losses, Step

RATE, MAPPING_RATE, TWIN_RATE, TRUNK_RATE, HEAD_RATE = 0.015, 0.0003, 0.05, 0.002, 0.02
TWIN_WEIGHT, STRUCTURE_WEIGHT, R1_WEIGHT = 100, 1.0, 1.0
STRUCTURE_MAPS = (4, 6)  # The generator's feature maps at 16 and 32 px.
MAX_CANDIDATES = 512
MOMENTUM = 0.5


class Fast(FewShot):
    def __init__(
        self,
        generator: Generator,
        discriminator: Discriminator,
        shots: Tensor,
        settings: TrainSettings,
    ) -> None:
        super().__init__(generator, flip=bool(settings.flip))
        # The search for twins takes one sample a step, so it is a small share of any run.
        self.twins = Twins(generator, shots, min(MAX_CANDIDATES, 1 + (settings.steps or 1)))
        first, maps = paper_tap(discriminator), 2 * len(discriminator.blocks)
        self.patches = PatchDiscriminator(discriminator, range(first, maps, 2)[:3], activate=False)
        for weight in self.patches.heads.parameters():
            weight.data.mul_(0.1)  # Random verdicts would only add noise to the first steps.

        mapping = [p for p in generator.mapping.parameters() if p.requires_grad]
        synthesis = [p for p in generator.synthesis.parameters() if p.requires_grad]
        adapter: list[dict[str, Any]] = [
            {"params": synthesis},
            {"params": mapping, "lr": MAPPING_RATE},
            {"params": [self.twins.drifts], "lr": TWIN_RATE},
        ]
        judge = [
            {"params": discriminator.parameters()},
            {"params": self.patches.heads.parameters(), "lr": HEAD_RATE},
        ]
        self.optimizers = [
            torch.optim.Adam(adapter, RATE, betas=(MOMENTUM, 0.99), fused=True),
            gan.adam(judge, TRUNK_RATE),
        ]

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.losses(self.prepared(batch), step.index), *self.optimizers)

    def losses(self, real: Tensor, index: int) -> Losses:
        z = gan.draw_latents(self.generator, max(2, len(real)))
        twin_styles, shots = self.twins.draw(len(z) // 2)
        features: list[Tensor] = []
        w = torch.cat([self.generator.mapping(z), twin_styles])
        fake, drawn = self.generator.synthesis(w, features).split(len(z))

        losses = gan.both_losses(self.patches, real, fake)
        losses["twins"] = TWIN_WEIGHT * self.twins.likeness**3 * self.twins.loss(drawn, shots)
        losses["structure"] = STRUCTURE_WEIGHT * self.structure_loss(z, features)
        if index % gan.R1_EVERY == 0:
            losses["r1"] = R1_WEIGHT * gan.R1_EVERY * gan.r1_penalty(self.patches, real)
        return losses

    def structure_loss(self, z: Tensor, features: list[Tensor]) -> Tensor:
        maps = [min(index, len(features) - 2) for index in STRUCTURE_MAPS]
        with torch.no_grad(), disable_adapter(self.generator):
            w = self.generator.mapping(z)
            base = list(islice(self.generator.synthesis.features(w), max(maps) + 1))
        gaps = [F.mse_loss(_variation(features[i][: len(z)]), _variation(base[i])) for i in maps]
        return torch.stack(gaps).mean()

    def averaged(self) -> list[Tensor]:
        return [p for p in self.generator.parameters() if p.requires_grad]

    def pace(self, progress: float) -> float:
        return min(1.0, 2 * (1 - progress))


def _variation(features: Tensor) -> Tensor:
    """How the samples of a batch differ from their mean, at unit scale."""
    centred = features.float() - features.float().mean(0)
    return centred * (centred.square().mean() + 1e-8).rsqrt()
