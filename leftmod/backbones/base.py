"""What the commands ask of a model family.

Recipes are imported where they are used: they load Accelerate, which sampling has no need of.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from leftmod.formats import folder
from leftmod.formats.onnx import write_onnx
from leftmod.formats.source import Source
from leftmod.formats.weights import NoDiscriminatorError
from leftmod.settings import DEFAULT_STEPS, PretrainSettings, TrainSettings

if TYPE_CHECKING:
    from leftmod.recipes.few_shot.base import FewShot
    from leftmod.recipes.pretrain.stages import Stages

Writer = Callable[[Any, Path], None]


class Backbone:
    """The defaults suit any GAN, and serve generators that belong to no backbone.

    With `generator_type` and `build`, a subclass can be pretrained, saved, opened, adapted,
    exported and pushed. `recognises` and the two readers add a file format of its own.
    """

    generator_type: ClassVar[type[nn.Module] | None] = None
    discriminator_type: ClassVar[type[nn.Module] | None] = None
    adversarial: ClassVar[bool] = True  # Whether its recipes need a discriminator.
    steps: ClassVar[Mapping[str, int]] = DEFAULT_STEPS  # For each recipe.
    # Each writes a merged generator to a path. The first is the default format.
    writers: ClassVar[Mapping[str, Writer]] = {"onnx": write_onnx}

    def __init__(self, name: str) -> None:
        self.name = name

    def owns(self, generator: nn.Module) -> bool:
        return self.generator_type is not None and isinstance(generator, self.generator_type)

    def recognises(self, source: Source) -> bool:
        return folder.architecture(source) == self.name

    def read_generator(self, source: Source) -> nn.Module:
        if self.generator_type is None:
            raise ValueError(f"The backbone {self.name!r} must set `generator_type`.")
        return folder.read_network(source, "generator", self.generator_type)

    def read_discriminator(self, source: Source) -> nn.Module:
        if self.discriminator_type is None:
            raise NoDiscriminatorError(source.path)
        return folder.read_network(source, "discriminator", self.discriminator_type)

    def save(
        self, out: Path, generator: Any, discriminator: nn.Module | None, training: dict[str, Any]
    ) -> None:
        """Write a base's folder. Its `config.json` or `model_index.json` must come last."""
        if not self.owns(generator):
            raise ValueError(f"A {self.name} has no backbone to save it. Register one.")
        folder.save_base(out, generator, discriminator, training, self.name)

    def recipe(
        self, generator: Any, discriminator: Any, shots: Tensor, settings: TrainSettings
    ) -> FewShot:
        """Return what trains the generator's active task on uint8 shots [n, 3, h, w]."""
        from leftmod.recipes.few_shot.baselines import Augmented, Correspondence
        from leftmod.recipes.few_shot.fast import Fast
        from leftmod.recipes.few_shot.paper import Paper

        kinds: dict[str, Any] = {"fast": Fast, "paper": Paper, "cdc": Correspondence}
        return kinds.get(settings.recipe, Augmented)(generator, discriminator, shots, settings)

    def steps_for(self, settings: TrainSettings) -> int:
        """Return how many steps a few-shot run takes, if this family has its recipe."""
        if settings.recipe not in self.steps:
            raise ValueError(
                f"{self.name} has no recipe {settings.recipe!r}. Choose {' or '.join(self.steps)}."
            )
        return settings.steps or self.steps[settings.recipe]

    def build(self, settings: PretrainSettings) -> tuple[nn.Module, nn.Module | None]:
        """Return a new generator and discriminator, for `leftmod pretrain --arch`."""
        raise ValueError(f"The backbone {self.name!r} cannot be pretrained. Pass another --arch.")

    def pretrain(self, generator: Any, discriminator: Any, stages: Stages) -> None:
        from leftmod.recipes.pretrain.from_scratch import pretrain_gan

        pretrain_gan(generator, discriminator, stages)
