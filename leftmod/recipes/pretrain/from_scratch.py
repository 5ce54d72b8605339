"""The adversarial game that trains a base."""

import torch
from torch import Tensor, nn

from leftmod.images import to_float
from leftmod.inference.view import GeneratorView
from leftmod.models.pixels import to_native
from leftmod.models.stylegan2 import Discriminator
from leftmod.models.stylegan2.styled import StyledGenerator
from leftmod.recipes import gan
from leftmod.recipes.augmentation import augment, mirrored_at_random
from leftmod.recipes.pretrain.cells import Cells
from leftmod.recipes.pretrain.projected import ProjectedDiscriminator, pretrained_network
from leftmod.recipes.pretrain.stages import Stages
from leftmod.recipes.pretrain.warm_up import (
    DiscriminatorWarmUp,
    MappingWarmUp,
    SynthesisWarmUp,
    pixel_loss,
)
from leftmod.settings import LEAST_PROJECTED, SMALL_SET, PretrainSettings
from leftmod.training import Losses, Recipe, Step
from leftmod.training.checkpoint import saved_run
from leftmod.training.schedules import trapezoid
from leftmod.utils import rng
from leftmod.utils.digest import digest
from leftmod.utils.seeding import seeded

RATE, PROJECTED_RATE = 0.0025, 0.001
MIXING = 0.9
PIXEL_WEIGHT = 200
MAPPING_BATCH_FACTOR = 32  # The mapping is cheap, so it takes much larger batches.


def pretrain_gan(generator: nn.Module, discriminator: nn.Module, stages: Stages) -> None:
    settings, images, traits = stages.settings, stages.images, stages.traits
    if traits is None:
        return _play(generator, discriminator, stages)
    stages.refuse("flip", "augment", "projected", reason="The traits decide each picture")
    if not (isinstance(generator, StyledGenerator) and isinstance(discriminator, Discriminator)):
        raise ValueError(f"{settings.arch} has no styles to give traits. Leave --traits out.")

    stages.rest_on("w_dim", "batch_size", "seed", *settings.given("arch"))
    stages.identity["traits"] = digest(traits)
    cells = Cells(images, traits, settings.z_dim)
    with seeded(settings.seed, 1):
        drawing = SynthesisWarmUp(generator, traits)
    stages.run("synthesis", drawing, settings.warm_up_steps, images, traits)
    stages.rest_on("z_dim", "mapping_depth", "warm_up_steps")
    with seeded(settings.seed, 2):
        mapping = MappingWarmUp(generator, cells, drawing.styles.detach(), traits)
        game = AfterWarmUp(generator, discriminator, settings, cells)
        naming = DiscriminatorWarmUp(discriminator, len(drawing.styles))
    stages.run("mapping", mapping, settings.warm_up_steps, traits, factor=MAPPING_BATCH_FACTOR)
    stages.run("discriminator", naming, 1 + settings.warm_up_steps // 10, images, traits)
    stages.rest_on()
    return stages.run("adversarial", game, settings.steps, images, traits)


def _play(generator: nn.Module, discriminator: nn.Module, stages: Stages) -> None:
    """Run the game alone. What the settings leave open, a resumed run decides as it did before."""
    settings, images = stages.settings, stages.images
    saved = None if stages.overwrite else saved_run(stages.folder / "adversarial")
    augmented, projected = settings.augment, settings.projected
    if augmented is None:
        augmented = bool(saved.identity.get("augment")) if saved else len(images) < SMALL_SET
    if projected is None and saved:
        projected = bool(saved.identity.get("projected"))
    elif projected is None and min(images.shape[2:]) < LEAST_PROJECTED:
        projected = False
    network = pretrained_network(projected)
    stages.rest_on()
    stages.identity |= {"augment": augmented or None, "projected": bool(network) or None}
    with seeded(settings.seed, 1):
        second = ProjectedDiscriminator(network, images) if network else None
        game = FromScratch(generator, discriminator, settings, augmented, second)
    stages.run("adversarial", game, settings.steps, images)


class FromScratch(Recipe):
    """StyleGAN2's game, without the path length penalty. Batches are uint8 images.

    With `projected`, the generator plays against that discriminator too. The pixel discriminator
    catches the artefacts that frozen features miss, and is the one that the base keeps.
    """

    periods = (gan.R1_EVERY,)
    preview: Tensor

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        settings: PretrainSettings,
        augmented: bool = False,
        projected: ProjectedDiscriminator | None = None,
    ) -> None:
        super().__init__()
        self.generator, self.discriminator, self.projected = generator, discriminator, projected
        self.view, self.augmented, self.flip = GeneratorView(generator), augmented, settings.flip
        side = self.view.size[0]
        self.r1_weight = gan.r1_weight((side, side), settings.batch_size)
        self.register_buffer("preview", rng.randn(60, self.view.z_dim))
        self.optimizers = [
            gan.adam(self.averaged(), RATE),
            gan.adam(discriminator.parameters(), RATE),
        ]
        if projected:
            self.optimizers.append(gan.adam(projected.parameters(), PROJECTED_RATE))

    def step(self, step: Step) -> None:
        def losses(batch: list[Tensor]) -> tuple[Losses, Losses]:
            real = mirrored_at_random(to_float(batch[0])) if self.flip else to_float(batch[0])
            fake, extra = self.draw(real, *batch[1:])
            d_losses, g_losses = gan.both_losses(self.logits, real, fake)
            if step.index % gan.R1_EVERY == 0:
                d_losses["r1"] = gan.R1_EVERY * self.r1_weight * gan.r1_penalty(self.logits, real)
            if projected := self.projected:
                d, g = gan.both_losses(lambda x: projected(augment(x, 0.5, cutout=0)), real, fake)
                d_losses["projected d"], g_losses["projected g"] = d["d"], g["g"]
            return d_losses, g_losses | extra

        step.play(losses, self.optimizers[1:], self.optimizers[:1])

    def logits(self, images: Tensor) -> Tensor:
        images = augment(images) if self.augmented else images
        return self.discriminator(to_native(self.discriminator, images))

    def draw(self, real: Tensor, *traits: Tensor) -> tuple[Tensor, Losses]:
        """Return a batch of fakes, and any further losses on them."""
        return self.view.draw(gan.mixed_styles(self.view, len(real), MIXING)), {}

    def averaged(self) -> list[Tensor]:
        return list(self.generator.parameters())

    def samples(self) -> dict[str, Tensor]:
        return {"samples": self.view.images(self.preview)}


class AfterWarmUp(FromScratch):
    """The game for a warmed-up generator, which keeps its mapping. Batches hold traits too.

    Most fakes are drawn from the real images' cells and held close to those images, so the game
    sharpens lines and drops no trait. The others mix styles, which the warm-up never did.
    """

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        settings: PretrainSettings,
        cells: Cells,
    ) -> None:
        super().__init__(generator, discriminator, settings)
        self.cells = cells

    def draw(self, real: Tensor, *traits: Tensor) -> tuple[Tensor, Losses]:
        paired = len(real) - len(real) // 4
        with torch.no_grad():
            w = gan.mixed_styles(self.view, len(real), 1.0)
            w[:paired] = self.view.styles(self.cells(traits[0][:paired]))[:, None]
        fake = self.view.draw(w)
        return fake, {"pixels": PIXEL_WEIGHT * pixel_loss(fake[:paired], real[:paired])}

    def averaged(self) -> list[Tensor]:
        return list(self.generator.get_submodule("synthesis").parameters())

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.05, start=0.05)
