"""Training a base from scratch."""

from pathlib import Path
from typing import Any

from leftmod.backbones import backbone_named
from leftmod.digest import digest
from leftmod.images import find_images, read_images
from leftmod.model_folders import replace_model, require_no_model, training_into
from leftmod.recipes.stages import Stages
from leftmod.settings import PretrainSettings
from leftmod.training.order import seeded
from leftmod.traits import read_traits


def pretrain(
    data: str | Path,
    out: str | Path,
    *,
    traits: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Train a base on a folder of images or of class folders, and return the base's folder.

    `options` are the fields of `PretrainSettings`. `traits` is a CSV file of each image's traits,
    which gives a GAN a head start. The same call resumes an interrupted run.
    """
    settings = PretrainSettings(traits=None if traits is None else str(traits), **options)
    backbone, out = backbone_named(settings.arch), Path(out).expanduser()
    require_no_model(out, overwrite)
    paths = find_images(data := Path(data).expanduser(), subfolders=True)
    names = [path.relative_to(data).as_posix() for path in paths]
    table = None if traits is None else read_traits(Path(traits).expanduser(), names)
    with seeded(settings.seed, 0):
        generator, discriminator = backbone.build(settings)
    images = read_images(paths, settings.size)

    identity = {"images": digest(images), "widths": settings.widths(settings.width)}
    stages = Stages(settings, images, table, out / "runs", overwrite, identity)
    with training_into(out, overwrite):
        backbone.pretrain(generator, discriminator, stages)
        replace_model(out, lambda to: backbone.save(to, generator, discriminator, stages.identity))
    return out
