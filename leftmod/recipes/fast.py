"""The default recipe. It needs no downloaded network.

Four pulls act on the adapter:
- Patches: a discriminator judges free samples patch by patch, at three scales.
- Twins: each shot is redrawn from the style of the base's sample that is most like it.
- Lines: free samples keep their lines where the base's samples have them.
- Palette: free samples use only the shots' colours.

How hard each pulls follows from a survey of the base: see `weights_for`.
"""

import logging

import torch
from torch import Tensor, nn

from leftmod.models.patches import PatchDiscriminator, Trunk, taps_from_32
from leftmod.models.stylegan2 import Generator
from leftmod.models.view import GeneratorView
from leftmod.modulators import KernelModulator, MatrixModulator
from leftmod.recipes import gan
from leftmod.recipes.few_shot import FewShot
from leftmod.recipes.restyling import line_loss, palette_loss
from leftmod.recipes.survey import Survey
from leftmod.recipes.twins import Twins
from leftmod.settings import TrainSettings
from leftmod.training import Losses, Step

logger = logging.getLogger("leftmod")
# Figures fall apart at 0.1 on a StyleGAN2, and already at 0.04 on a StyleSwin.
STYLEGAN2_RATE, MOMENTUM, RATE = 0.04, 0.8, 0.014
TWIN_RATE, TRUNK_RATE, HEAD_RATE = 0.05, 0.002, 0.02
MAPPING_RATE = 1e-4  # Much faster, and some seeds turn into other figures.
R1_WEIGHT = 10
MAX_SAMPLES = 512
KIN = 0.15  # From this kinship on, the shots show the kind of figure that the base draws.


def weights_for(survey: Survey, keep_shapes: bool | None) -> dict[str, float]:
    """Return the weights of the pulls, beside that of the patches.

    Where shots and twins line up, redrawing teaches the change directly. Where they are only the
    same kind of figure, it would teach a blur, so the lines hold the figure while the patches
    restyle it. Where they share no layout, the base's figures must go, and redrawing leads again.
    """
    aligned = 100 * survey.likeness**2
    if keep_shapes is None and not (keep_shapes := survey.kinship >= KIN):
        logger.warning(
            "The pictures share no layout with the base's, so its figures will be replaced. "
            "To restyle them instead, pass --keep-shapes."
        )
    if keep_shapes:
        return {"twins": 2 + aligned, "lines": 3 - 2.5 * survey.likeness, "palette": 5}
    return {"twins": 25 + aligned, "lines": 0.5, "palette": 0}


class Fast(FewShot):
    def __init__(
        self,
        generator: nn.Module,
        discriminator: Trunk,
        shots: Tensor,
        settings: TrainSettings,
    ) -> None:
        super().__init__(generator, shots, flip=bool(settings.flip))
        # The survey takes one sample a step, so it is a small share of any run.
        self.survey = Survey(self.view, shots, min(MAX_SAMPLES, 1 + (settings.steps or 1)))
        self.twins = Twins(self.view, self.survey)
        self.weights = weights_for(self.survey, settings.keep_shapes)
        if self.survey.polarity < 0:
            _start_as_negative(self.view)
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
        bold = isinstance(self.view.model, Generator)
        rate, momentum = (STYLEGAN2_RATE, MOMENTUM) if bold else (RATE, 0.0)
        self.optimizers = [gan.adam(adapter, rate, momentum=momentum), gan.adam(judge, TRUNK_RATE)]

    def step(self, step: Step) -> None:
        adapter, judge = self.optimizers
        step.play(lambda batch: self.losses(self.prepared(batch), step.index), [judge], [adapter])

    def losses(self, real: Tensor, index: int) -> tuple[Losses, Losses]:
        """Return the discriminator's losses and the adapter's."""
        z, guides = self.survey.draw(len(real))
        twin_styles, shots = self.twins.draw(max(1, len(z) // 2))
        fake, drawn = self.view.draw(torch.cat([self.view.styles(z), twin_styles])).split(len(z))

        judge, adapter = gan.both_losses(self.patches, real, fake)
        adapter["twins"] = self.weights["twins"] * self.twins.loss(drawn, shots)
        adapter["lines"] = self.weights["lines"] * line_loss(fake, guides)
        if weight := self.weights["palette"]:
            adapter["palette"] = weight * palette_loss(fake, self.survey.shots)
        if index % gan.R1_EVERY == 0:
            judge["r1"] = R1_WEIGHT * gan.R1_EVERY * gan.r1_penalty(self.patches, real)
        return judge, adapter

    def averaged(self) -> list[Tensor]:
        return [p for p in self.generator.parameters() if p.requires_grad]

    def pace(self, progress: float) -> float:
        return min(1.0, 2 * (1 - progress))


@torch.no_grad()
def _start_as_negative(view: GeneratorView) -> None:
    """Negate the layers that write colours. Learning that would pass through a blank picture."""
    channels = 1 if view.grey else 3
    for each in view.generator.modules():
        if isinstance(each, KernelModulator | MatrixModulator) and each.layout.outputs == channels:
            each.m_in.neg_()
