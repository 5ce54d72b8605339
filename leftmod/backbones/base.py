"""What the commands ask of a model family.

Recipes are imported where they are used: they load Accelerate, which sampling has no need of.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from leftmod.adapters import unwrap
from leftmod.formats import folder
from leftmod.formats.onnx import write_onnx
from leftmod.formats.source import Source
from leftmod.formats.weights import NoDiscriminatorError
from leftmod.inference.view import GeneratorView
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig
from leftmod.settings import DEFAULT_STEPS, PROMPT_SETTINGS, PretrainSettings, TrainSettings
from leftmod.store.config import AdapterConfig

if TYPE_CHECKING:
    from leftmod.recipes.few_shot.base import FewShot
    from leftmod.recipes.pretrain.stages import Stages

Writer = Callable[[Any, Path], None]


class Backbone:
    """What the commands need to know about a model family.

    The defaults suit any GAN, and serve generators that belong to no backbone. With
    `generator_type` and `build`, a subclass can be pretrained, saved, opened, adapted, exported and
    pushed. `recognises` and the two readers add a file format.

    Args:
        name: The name that it was registered under.

    Examples:
        >>> from dcgan_backbone import DCGAN
        >>> issubclass(DCGAN, leftmod.Backbone)
        True
    """

    generator_type: ClassVar[type[nn.Module] | None] = None
    discriminator_type: ClassVar[type[nn.Module] | None] = None
    adversarial: ClassVar[bool] = True  # Whether its recipes need a discriminator.
    steps: ClassVar[Mapping[str, int]] = DEFAULT_STEPS  # For each recipe.
    # Adam's rate for the baselines that train every weight. Equalised layers take a higher one.
    fine_tuning_rate: ClassVar[float] = 1e-4
    # Each writes a merged generator to a path. The first is the default format.
    writers: ClassVar[Mapping[str, Writer]] = {"onnx": write_onnx}

    def __init__(self, name: str) -> None:
        self.name = name

    def owns(self, generator: nn.Module) -> bool:
        """Tell whether a generator is of this family.

        Args:
            generator: Any module.

        Returns:
            By default, whether it is a `generator_type`.
        """
        return self.generator_type is not None and isinstance(generator, self.generator_type)

    def recognises(self, source: Source) -> bool:
        """Tell whether this backbone opens a source.

        Args:
            source: A file or folder.

        Returns:
            By default, whether `save` wrote it.
        """
        return folder.architecture(source) == self.name

    def read_generator(self, source: Source) -> nn.Module:
        """Open the generator in a source that this backbone recognises.

        Args:
            source: A file or folder.

        Returns:
            The generator.

        Raises:
            ValueError: The source is damaged.
        """
        if self.generator_type is None:
            raise ValueError(f"The backbone {self.name!r} must set `generator_type`.")
        return folder.read_network(source, "generator", self.generator_type)

    def read_discriminator(self, source: Source) -> nn.Module:
        """Open the discriminator in a source that this backbone recognises.

        Args:
            source: A file or folder.

        Returns:
            The discriminator.

        Raises:
            ValueError: The source is damaged, or has no discriminator.
        """
        if self.discriminator_type is None:
            raise NoDiscriminatorError(source.path)
        return folder.read_network(source, "discriminator", self.discriminator_type)

    def save(
        self, out: Path, generator: Any, discriminator: nn.Module | None, training: dict[str, Any]
    ) -> None:
        """Write a base's folder. Its `config.json` or `model_index.json` must come last.

        Args:
            out: The folder.
            generator: A generator of this family, with no adapters.
            discriminator: Its discriminator, if it has one.
            training: Plain values to record about how it was trained.

        Raises:
            ValueError: The generator is not of this family.
        """
        if not self.owns(generator):
            raise ValueError(f"A {self.name} has no backbone to save it. Register one.")
        folder.save_base(out, generator, discriminator, training, self.name)

    def student(
        self, generator: Any, pictures: Sequence[Path], settings: TrainSettings
    ) -> nn.Module:
        """Make the model that a few-shot run trains.

        Args:
            generator: The caller's generator, which must not change.
            pictures: The files of the training pictures.
            settings: The settings of the run.

        Returns:
            By default, a copy in float32 with no adapters.

        Raises:
            ValueError: A setting does not suit this family.
        """
        unsuited = (*PROMPT_SETTINGS, *["gradient_checkpointing"] * self.adversarial)
        if given := settings.given(*unsuited):
            raise ValueError(f"{self.name} takes no --{given[0].replace('_', '-')}. Leave it out.")
        return unwrap(copy.deepcopy(generator)).float()

    def recipe(
        self, generator: Any, discriminator: Any, shots: Tensor, settings: TrainSettings
    ) -> FewShot:
        """Choose what trains the generator's active task.

        Args:
            generator: A wrapped generator of this family.
            discriminator: A copy of its discriminator, or None unless `adversarial`.
            shots: The training pictures, as uint8 [n, 3, h, w].
            settings: The settings of the run.

        Returns:
            The recipe that `settings.recipe` names.
        """
        from leftmod.recipes.few_shot.baselines import Augmented, Correspondence
        from leftmod.recipes.few_shot.fast import Fast
        from leftmod.recipes.few_shot.paper import Paper

        kinds: dict[str, Any] = {"fast": Fast, "paper": Paper, "cdc": Correspondence}
        kind = kinds.get(settings.recipe, partial(Augmented, rate=self.fine_tuning_rate))
        return kind(generator, discriminator, shots, settings)

    def new_discriminator(self, view: GeneratorView) -> Discriminator:
        """Build a discriminator for a base that comes with none.

        Args:
            view: The generator, with its images' size.

        Returns:
            A discriminator with random weights.
        """
        levels = max(2, (max(view.size) - 1).bit_length() - 1)
        widths = tuple(min(256, 16 << level) for level in reversed(range(levels)))
        return Discriminator(DiscriminatorConfig(widths=widths))

    def command_for(self, config: AdapterConfig) -> str | None:
        """Claim an adapter for another package's command.

        Args:
            config: A stored adapter's config.

        Returns:
            The command, if leftmod's own cannot use the adapter, and otherwise None.
        """
        return None

    def steps_for(self, settings: TrainSettings) -> int:
        """Decide the length of a few-shot run.

        Args:
            settings: The settings of the run.

        Returns:
            The number of steps.

        Raises:
            ValueError: This family does not have the recipe.
        """
        if settings.recipe not in self.steps:
            raise ValueError(
                f"{self.name} has no recipe {settings.recipe!r}. Choose {' or '.join(self.steps)}."
            )
        return settings.steps or self.steps[settings.recipe]

    def build(self, settings: PretrainSettings) -> tuple[nn.Module, nn.Module | None]:
        """Build new networks, for `leftmod pretrain --arch`.

        Args:
            settings: The settings of the run, with the size and the widths.

        Returns:
            A generator, and its discriminator or None.

        Raises:
            ValueError: This family cannot be pretrained.
        """
        raise ValueError(f"The backbone {self.name!r} cannot be pretrained. Pass another --arch.")

    def pretrain(self, generator: Any, discriminator: Any, stages: Stages) -> None:
        """Train the networks that `build` gave, in place.

        Args:
            generator: The generator.
            discriminator: Its discriminator, or None.
            stages: The pictures and settings, with a method that runs a recipe on them.
        """
        from leftmod.recipes.pretrain.from_scratch import pretrain_gan

        stages.refuse("autoencoder", reason=f"{self.name} has no autoencoder")
        pretrain_gan(generator, discriminator, stages)
