"""The default recipe. It needs no downloaded network.

Four pulls act on the adapter:
- Patches: a discriminator judges free samples patch by patch, at three scales.
- Twins: each shot is redrawn from the style of the base's sample that is most like it.
- Lines: free samples keep their lines where the base's samples have them.
- Palette: free samples use only the shots' colours.

Where shots and twins line up, redrawing teaches the change directly, and it takes the lead. Where
they do not, it would only teach a blur, and the lines hold the figure while the patches restyle it.
"""

import copy

import torch
from torch import Tensor, nn

from leftmod.adapters import disable_adapter, list_adapters
from leftmod.models.patches import PatchDiscriminator, Trunk, taps_from_32
from leftmod.models.view import GeneratorView
from leftmod.recipes import gan
from leftmod.recipes.few_shot import FewShot
from leftmod.recipes.restyling import line_loss, palette_loss
from leftmod.recipes.twins import Twins
from leftmod.settings import TrainSettings
from leftmod.training import Losses, Step

RATE, TWIN_RATE, TRUNK_RATE, HEAD_RATE = 0.014, 0.05, 0.002, 0.02
MAPPING_RATE = 1e-4  # Much faster, and some seeds turn into other figures.
TWIN_WEIGHT, LINE_WEIGHT, PALETTE_WEIGHT, R1_WEIGHT = 200, 3, 5, 1
MAX_CANDIDATES = 512


class Fast(FewShot):
    def __init__(
        self,
        generator: nn.Module,
        discriminator: Trunk,
        shots: Tensor,
        settings: TrainSettings,
    ) -> None:
        super().__init__(generator, shots, flip=bool(settings.flip))
        # The guide is the generator as it was: with its adapter off, or if it has none, a copy.
        self.guide = self.view
        if not list_adapters(generator):
            self.guide = GeneratorView(copy.deepcopy(generator).train())
        # The search for twins takes one sample a step, so it is a small share of any run.
        self.twins = Twins(self.view, shots, min(MAX_CANDIDATES, 1 + (settings.steps or 1)))
        taps = taps_from_32(discriminator)[:3]
        self.patches = PatchDiscriminator(discriminator, taps, activate=False)
        for weight in self.patches.heads.parameters():
            weight.data.mul_(0.1)  # Random verdicts would only add noise to the first steps.

        mapping = dict.fromkeys(self.view.mapping_parameters().values())
        synthesis = [p for p in self.averaged() if p not in mapping]
        adapter = [
            {"params": synthesis},
            {"params": list(mapping), "lr": MAPPING_RATE},
            {"params": [self.twins.drifts], "lr": TWIN_RATE},
        ]
        judge = [
            {"params": discriminator.parameters()},
            {"params": self.patches.heads.parameters(), "lr": HEAD_RATE},
        ]
        self.optimizers = [
            gan.adam(adapter, RATE),
            gan.adam(judge, TRUNK_RATE),
        ]

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.losses(self.prepared(batch), step.index), *self.optimizers)

    def losses(self, real: Tensor, index: int) -> Losses:
        z = self.view.latents(len(real))
        with torch.no_grad(), disable_adapter(self.guide.generator):
            base = self.guide.draw(self.guide.styles(z))
        twin_styles, shots = self.twins.draw(max(1, len(z) // 2))
        w = torch.cat([self.view.styles(z), twin_styles])
        fake, drawn = self.view.draw(w).split(len(z))

        likeness = self.twins.likeness
        losses = gan.both_losses(self.patches, self.patches, real, fake)
        losses["g"] = (1 - likeness) * losses["g"]
        losses["twins"] = TWIN_WEIGHT * likeness**3 * self.twins.loss(drawn, shots)
        losses["lines"] = LINE_WEIGHT * (1 - likeness) * line_loss(fake, self.twins.polarity * base)
        losses["palette"] = PALETTE_WEIGHT * palette_loss(fake, self.twins.shots)
        if index % gan.R1_EVERY == 0:
            losses["r1"] = R1_WEIGHT * gan.R1_EVERY * gan.r1_penalty(self.patches, real)
        return losses

    def averaged(self) -> list[Tensor]:
        return [p for p in self.generator.parameters() if p.requires_grad]

    def pace(self, progress: float) -> float:
        return min(1.0, 2 * (1 - progress))
