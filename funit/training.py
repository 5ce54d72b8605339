"""Training a translator on a dataset of many classes."""

from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from accelerate.utils import gather_object
from torch.utils.data import default_collate

from funit.catalog import catalogued
from funit.episodes import Episodes, PairedEpisodes
from funit.loading import ARCHITECTURE
from funit.networks import Discriminator, DiscriminatorConfig, Translator, TranslatorConfig
from funit.recipes import Adversarial, Paired
from funit.settings import FunitOptions, FunitSettings
from leftmod.formats.folder import save_base
from leftmod.training import fit
from leftmod.training.model_folders import replace_model, require_no_model, training_into
from leftmod.training.processes import leaving_no_state, processes, together
from leftmod.utils.origin import record_origin
from leftmod.utils.seeding import seeded

SHOWN = 10
GPU_WORKERS = 4


@leaving_no_state()
def train(
    data: str | Path,
    out: str | Path,
    *,
    listing: str | Path | None = None,
    overwrite: bool = False,
    **options: Unpack[FunitOptions],
) -> Translator:
    """Train a translator on pictures of many classes.

    The same call resumes an interrupted run.

    Args:
        data: A folder with one folder of pictures for each class.
        out: The folder to write the model to.
        listing: A file that names the pictures to use, with one CLASS/PICTURE on each line.
        overwrite: Whether to replace a model, or a run with other settings, in `out`.
        **options: The fields of `FunitSettings`.

    Returns:
        The translator, in eval mode.

    Raises:
        FileExistsError: `out` holds a model, and `overwrite` is False.
        FloatingPointError: Training diverged.
        ValueError: The pictures or a setting cannot be used.

    Examples:
        >>> translator = funit.train("animals/", "my-translator", size=16)
    """
    settings, out, state = FunitSettings(**options), Path(out).expanduser(), processes()
    require_no_model(out, overwrite)
    with ExitStack() as stack:
        with together():
            if out.resolve().is_relative_to(Path(data).expanduser().resolve()) and not listing:
                raise ValueError(
                    f"{out} would be taken for a class. Choose an --out outside {data}."
                )
            catalog = stack.enter_context(catalogued(data, listing))
            episodes = (PairedEpisodes if settings.paired else Episodes)(catalog, settings)
            preview = default_collate([episodes[number] for number in range(SHOWN)])
        if len(set(gather_object([catalog.digest]))) > 1:
            raise ValueError(f"{data} differs between the machines. Give each the same pictures.")
        with seeded(settings.seed):
            translator, discriminator = build(settings, len(catalog.classes))
        if discriminator is None:
            recipe: Paired | Adversarial = Paired(translator, settings, preview)
        else:
            recipe = Adversarial(translator, discriminator, settings, preview)
        identity = settings.identity() | {"images": catalog.digest}
        workers = settings.workers
        if workers is None:
            workers = 0 if state.device.type == "cpu" else GPU_WORKERS
        stack.enter_context(training_into(out, overwrite))
        fit(recipe, episodes, settings.steps, settings, out / "run", identity, overwrite, workers)
        replace_model(
            out, lambda to: save_base(to, translator, discriminator, identity, ARCHITECTURE)
        )
    record_origin(translator, str(out.resolve()))
    return translator.eval()


def build(settings: FunitSettings, classes: int) -> tuple[Translator, Discriminator | None]:
    """Return the paper's networks. Small pictures get fewer halvings."""
    halvings = settings.size.bit_length() - 1  # Down to one pixel.
    translator = TranslatorConfig(
        resolution=settings.size,
        width=settings.width,
        content_downs=min(3, halvings - 3),
        class_downs=min(4, halvings - 2),
        joint_norm=settings.joint_norm,
    )
    levels = 5 if halvings > 6 else min(4, halvings - 1)
    discriminator = DiscriminatorConfig(classes, settings.width, levels)
    return Translator(translator), None if settings.paired else Discriminator(discriminator)
