"""What a step of training computes: the paper's game, or a regression."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from funit.losses import reconstruction_losses, terms
from funit.networks import Discriminator, Translator
from funit.probe import Probe
from funit.settings import FunitSettings
from leftmod.images import to_float
from leftmod.training import Losses, Recipe, Step
from leftmod.training.muon import Muon
from leftmod.training.schedules import trapezoid

PAPER_HALF_LIFE = math.log(0.5) / math.log(0.999)  # In steps, of an update weight of 0.001.


class Translating(Recipe):
    """`preview` is a batch, whose content and shots are shown at each checkpoint."""

    periods: tuple[int, ...] | None = ()
    content: Tensor
    shots: Tensor

    def __init__(self, translator: Translator, preview: Sequence[Tensor]) -> None:
        super().__init__()
        self.translator = translator
        self.probe: Probe | None = None
        self.checked_at: Callable[[int], bool] = lambda _: False
        self.note = ""
        self.register_buffer("content", to_float(preview[0]), persistent=False)
        self.register_buffer("shots", to_float(preview[1]), persistent=False)

    def samples(self) -> dict[str, Tensor]:
        drawn = self.translator.translate(self.content, self.translator.class_encoder(self.shots))
        return {"content": self.content, "class": self.shots, f"translation{self.note}": drawn}

    def watch(self, probe: Probe, settings: FunitSettings) -> None:
        """Measure the translations at each checkpoint."""
        self.probe = probe
        self.checked_at = lambda done: (
            done % settings.checkpoint_every == 0 or done == settings.steps
        )

    def checks_at(self, steps_done: int) -> bool:
        return self.checked_at(steps_done)

    def check(self, step: Step) -> Losses:
        assert self.probe is not None
        accuracy = self.probe(self.translator)
        self.note = f": {accuracy:.0%} right in {len(self.probe.pictures)} unseen classes"
        return {"accuracy": accuracy}


def muon_and_adam(translator: Translator, settings: FunitSettings) -> list[torch.optim.Optimizer]:
    weights, rate = list(translator.parameters()), settings.learning_rate
    return [
        Muon([w for w in weights if w.ndim > 1], rate, settings.weight_decay),
        torch.optim.Adam([w for w in weights if w.ndim == 1], rate, (0.9, 0.99), fused=True),
    ]


class Adversarial(Translating):
    def __init__(
        self,
        translator: Translator,
        discriminator: Discriminator,
        settings: FunitSettings,
        preview: Sequence[Tensor],
    ) -> None:
        super().__init__(translator, preview)
        self.discriminator = discriminator
        self.weights = {
            **dict.fromkeys(("adversarial", "real", "fake"), settings.adversarial_weight),
            **dict.fromkeys(
                ("feature_reconstruction", "feature_translation"), settings.feature_weight
            ),
            "image_reconstruction": settings.reconstruction_weight,
            "penalty": settings.penalty_weight,
        }
        rate, decay = settings.learning_rate, settings.weight_decay
        self.optimizers = [
            torch.optim.RMSprop(network.parameters(), rate, weight_decay=decay)
            for network in (translator, discriminator)
        ]

    def step(self, step: Step) -> None:
        step.play(lambda batch: self.losses(*batch), *([each] for each in self.optimizers))

    def losses(self, content: Tensor, shots: Tensor, *labels: Tensor) -> list[Losses]:
        both = terms(
            self.translator, self.discriminator, to_float(content), to_float(shots), *labels
        )
        return [{name: self.weights[name] * term for name, term in own.items()} for own in both]

    def averaged(self) -> list[Tensor]:
        return list(self.translator.parameters())

    def half_life(self, steps_done: int) -> float:
        return min(super().half_life(steps_done), PAPER_HALF_LIFE)


class Paired(Translating):
    def __init__(
        self, translator: Translator, settings: FunitSettings, preview: Sequence[Tensor]
    ) -> None:
        super().__init__(translator, preview)
        self.optimizers = muon_and_adam(translator, settings)

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.losses(*map(to_float, batch)), *self.optimizers)

    def losses(self, content: Tensor, shots: Tensor, truth: Tensor) -> Losses:
        drawn = self.translator.translate(content, self.translator.class_encoder(shots))
        return reconstruction_losses(drawn, truth)

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.01, decay=0.8)
