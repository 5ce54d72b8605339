"""Training a base, from scratch or from another base."""

import logging
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from leftmod.adapters import adapted_part
from leftmod.backbones import backbone_named, backbone_of
from leftmod.backbones.base import Backbone
from leftmod.images import find_images, read_images
from leftmod.inference.view import GeneratorView
from leftmod.jobs.load import discriminator_of, holds_a_model, load_discriminator, load_generator
from leftmod.recipes.pretrain.stages import Stages
from leftmod.recipes.pretrain.traits import read_traits
from leftmod.settings import PretrainOptions, PretrainSettings
from leftmod.training.checkpoint import FILE_NAME as CHECKPOINT_NAME
from leftmod.training.model_folders import replace_model, require_no_model, training_into
from leftmod.training.processes import from_main, leaving_no_state
from leftmod.utils.archives import unpacked
from leftmod.utils.digest import digest
from leftmod.utils.files import replacing
from leftmod.utils.seeding import seeded

logger = logging.getLogger("leftmod")


@leaving_no_state()
def pretrain(
    data: str | Path,
    out: str | Path,
    *,
    start: str | Path | None = None,
    traits: str | Path | None = None,
    overwrite: bool = False,
    **options: Unpack[PretrainOptions],
) -> Path:
    """Train a base on many pictures.

    The same call resumes an interrupted run. With more `steps`, it extends a finished one, and
    keeps the earlier base in `out/runs`.

    Args:
        data: A folder or zip file of pictures, or of folders of them.
        out: The folder to write the base to.
        start: A base to go on from. It decides the architecture.
        traits: A CSV file of each picture's traits, which gives a new GAN a head start.
        overwrite: Whether to replace a base, or a run with other settings, in `out`.
        **options: The fields of `PretrainSettings`.

    Returns:
        The folder `out`.

    Raises:
        FileExistsError: `out` holds a base that this call does not extend.
        FloatingPointError: Training diverged.
        ValueError: A picture or a setting cannot be used.

    Examples:
        >>> folder = leftmod.pretrain("photos/", "new-base", size=16, steps=2)
    """
    settings = PretrainSettings(traits=None if traits is None else str(traits), **options)
    out = Path(out).expanduser()
    runs = out / "runs"
    has_run = from_main(lambda: any(runs.glob(f"*/{CHECKPOINT_NAME}")))
    require_no_model(out, overwrite or has_run)
    identity: dict[str, Any] = {}
    size: int | tuple[int, int] = settings.size
    if start is None:
        backbone = backbone_named(settings.arch)
        identity["widths"] = settings.widths(settings.width)
        with seeded(settings.seed, 0):
            generator, discriminator = backbone.build(settings)
    else:
        backbone, generator, discriminator = _networks_of(start, settings)
        identity["start"] = digest(*generator.state_dict().values())
        size = GeneratorView(generator).size
    with unpacked(Path(data).expanduser()) as folder:
        paths = find_images(folder, subfolders=True)
        names = [path.relative_to(folder).as_posix() for path in paths]
        table = None if traits is None else read_traits(Path(traits).expanduser(), names)
        images = read_images(paths, size)
    identity["images"] = digest(images)

    with training_into(out, overwrite=True):
        extending = not overwrite and from_main(lambda: holds_a_model(out))
        stages = Stages(settings, images, table, runs, overwrite, identity, extending)
        backbone.pretrain(generator, discriminator, stages)
        if extending:
            from_main(lambda: _keep_earlier(out, backbone))
        replace_model(out, lambda to: backbone.save(to, generator, discriminator, stages.identity))
    return out


def _networks_of(
    start: str | Path, settings: PretrainSettings
) -> tuple[Backbone, nn.Module, nn.Module | None]:
    """Open a base for further training."""
    if flags := " and ".join(settings.architecture_flags):
        raise ValueError(f"The base {start} decides the architecture. Leave {flags} out.")
    generator = load_generator(start)
    if GeneratorView(generator).classes:
        raise ValueError(f"{start} has classes, and pretrain has no labels. Pass another --from.")
    backbone = backbone_of(generator)
    adapted_part(generator).train().requires_grad_()
    if hasattr(generator, "mean_offset"):  # A checkpoint's own mean style is about to go stale.
        del generator.mean_offset
    if not backbone.adversarial:
        return backbone, generator, None
    return backbone, generator, load_discriminator(start).train().requires_grad_()


def _keep_earlier(out: Path, backbone: Backbone) -> None:
    """Copy the base that an extended run replaces, since adapters may have been trained on it."""
    generator = load_generator(out)
    kept = out / "runs" / f"earlier-{digest(*generator.state_dict().values())[:8]}"
    with replacing(kept) as scratch:
        backbone.save(scratch, generator, discriminator_of(generator), {})
    logger.warning("The earlier base is now in %s. Pass that as --base to its adapters.", kept)
