"""Training a base from scratch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import TensorDataset

from leftmod.digest import digest
from leftmod.images import find_images, read_images
from leftmod.models.folder import CONFIG_NAME, save_base
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator, GeneratorConfig
from leftmod.recipes.cells import Cells
from leftmod.recipes.from_scratch import AfterWarmUp, FromScratch
from leftmod.recipes.warm_up import DiscriminatorWarmUp, MappingWarmUp, SynthesisWarmUp
from leftmod.settings import PretrainSettings
from leftmod.training import Recipe, fit
from leftmod.training.order import seeded
from leftmod.training.processes import processes
from leftmod.traits import read_traits

MAPPING_BATCH_FACTOR = 32  # The mapping is cheap, so it takes much larger batches.


def pretrain(
    data: str | Path,
    out: str | Path,
    *,
    traits: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Train a generator and a discriminator on a folder of images, and return the base's folder.

    `options` are the fields of `PretrainSettings`. `traits` is a CSV file of each image's traits,
    which gives the generator a head start. The same call resumes an interrupted run.
    """
    settings, out = PretrainSettings(**options), Path(out).expanduser()
    if (out / CONFIG_NAME).exists() and not overwrite:
        raise FileExistsError(f"{out} holds a model. Choose another --out, or pass --overwrite.")
    paths = find_images(data)
    table = None if traits is None else read_traits(Path(traits).expanduser(), paths)
    images = read_images(paths, settings.size)
    with seeded(settings.seed, 0):
        generator, discriminator = _networks(settings, noise=table is None)

    # A stage's identity has only what that stage rests on, so later stages can be run again
    # with other settings.
    identity: dict[str, Any] = {"images": digest(images), "widths": generator.config.widths}
    identity |= {name: getattr(settings, name) for name in ("w_dim", "batch_size", "seed")}

    def run(stage: str, recipe: Recipe, steps: int, *tensors: Tensor, factor: int = 1) -> None:
        each = replace(settings, batch_size=settings.batch_size * factor)
        fit(recipe, TensorDataset(*tensors), steps, each, out / "runs" / stage, identity, overwrite)
        recipe.cpu()

    if table is None:
        identity |= settings.identity()
        with seeded(settings.seed, 1):
            game = FromScratch(generator, discriminator, settings.batch_size)
        run("adversarial", game, settings.steps, images)
    else:
        identity["traits"] = digest(table)
        cells = Cells(images, table, settings.z_dim)
        with seeded(settings.seed, 1):
            drawing = SynthesisWarmUp(generator.synthesis, settings.w_dim, table)
        run("synthesis", drawing, settings.warm_up_steps, images, table)
        identity |= {n: getattr(settings, n) for n in ("z_dim", "mapping_depth", "warm_up_steps")}
        with seeded(settings.seed, 2):
            mapping = MappingWarmUp(generator, cells, drawing.styles.detach(), table)
            game = AfterWarmUp(generator, discriminator, settings.batch_size, cells)
            naming = DiscriminatorWarmUp(discriminator, len(drawing.styles))
        run("mapping", mapping, settings.warm_up_steps, table, factor=MAPPING_BATCH_FACTOR)
        run("discriminator", naming, 1 + settings.warm_up_steps // 10, images, table)
        identity |= settings.identity()
        run("adversarial", game, settings.steps, images, table)

    state = processes()
    if state.is_main_process:
        save_base(out, generator, discriminator, identity)
    state.wait_for_everyone()
    return out


def _networks(settings: PretrainSettings, noise: bool) -> tuple[Generator, Discriminator]:
    """The discriminator is two thirds as wide as the generator, which makes it as costly."""
    levels = range(settings.size.bit_length() - 2)[::-1]

    def widths(narrowest: int) -> tuple[int, ...]:
        return tuple(min(narrowest << level, settings.max_width) for level in levels)

    config = GeneratorConfig(
        widths=widths(settings.width),
        z_dim=settings.z_dim,
        w_dim=settings.w_dim,
        mapping_depth=settings.mapping_depth,
        noise=noise,
    )
    return Generator(config), Discriminator(
        DiscriminatorConfig(widths=widths(settings.width * 2 // 3))
    )
