"""Training a translator on a dataset of many classes."""

import logging
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from accelerate.utils import gather_object
from torch.utils.data import default_collate
from tqdm.auto import trange

from funit.bottleneck import Bottleneck
from funit.catalog import catalogued
from funit.episodes import Classmates, Episodes, PairedEpisodes
from funit.loading import ARCHITECTURE, load, load_discriminator
from funit.networks import Discriminator, DiscriminatorConfig, Translator, TranslatorConfig
from funit.networks.compact import FrozenClassEncoder, pooled
from funit.probe import set_aside
from funit.recipes import Adversarial, Paired, Translating
from funit.settings import FunitOptions, FunitSettings
from leftmod.formats.folder import save_base
from leftmod.formats.source import Source
from leftmod.formats.weights import NoDiscriminatorError
from leftmod.images import to_float
from leftmod.training import fit
from leftmod.training.checkpoint import SavedRun, saved_run
from leftmod.training.model_folders import replace_model, require_no_model, training_into
from leftmod.training.processes import from_main, leaving_no_state, processes, together
from leftmod.utils.digest import digest
from leftmod.utils.files import replacing
from leftmod.utils.origin import record_origin
from leftmod.utils.seeding import seeded

logger = logging.getLogger("leftmod")
SHOWN = 10
GPU_WORKERS = 4
FITTED_PAIRS = 2048


@leaving_no_state()
def train(
    data: str | Path,
    out: str | Path,
    *,
    listing: str | Path | None = None,
    start: str | Path | None = None,
    overwrite: bool = False,
    **options: Unpack[FunitOptions],
) -> Translator:
    """Train a translator on pictures of many classes.

    The same call resumes an interrupted run. With more `steps`, it extends a finished one, and
    keeps the earlier model in `out/run`.

    Args:
        data: A folder with one folder of pictures for each class.
        out: The folder to write the model to.
        listing: A file that names the pictures to use, with one CLASS/PICTURE on each line.
        start: A translator to go on from, whose classes may have been others. It decides the
            architecture, and the size unless that is given.
        overwrite: Whether to replace a model, or a run with other settings, in `out`.
        **options: The fields of `FunitSettings`.

    Returns:
        The translator, in eval mode.

    Raises:
        FileExistsError: `out` holds a model that this call does not extend.
        FloatingPointError: Training diverged.
        ValueError: The pictures or a setting cannot be used.

    Examples:
        >>> translator = funit.train("animals/", "my-translator", size=16)
    """
    out, state = Path(out).expanduser(), processes()
    first = None if start is None else _translator_to_train(start, options)
    earlier = None if overwrite else saved_run(out / "run")
    settings = _settings(options, first, earlier)
    extending = earlier is not None and 0 < from_main(lambda: _steps_of_model(out)) < settings.steps
    require_no_model(out, overwrite or extending)
    least = 2 * state.num_processes * settings.accumulate
    if settings.preset == "fast" and settings.batch_size < least:
        raise ValueError(
            "--preset fast translates between the classes of one pass, so each pass needs two. "
            f"Pass --batch-size {least} or more."
        )
    with ExitStack() as stack:
        with together():
            if out.resolve().is_relative_to(Path(data).expanduser().resolve()) and not listing:
                raise ValueError(
                    f"{out} would be taken for a class. Choose an --out outside {data}."
                )
            whole = stack.enter_context(catalogued(data, listing))
            catalog, probe = set_aside(whole, settings)
            episodes = (PairedEpisodes if settings.paired else Episodes)(catalog, settings)
            preview = default_collate([episodes[number] for number in range(SHOWN)])
        if len(set(gather_object([catalog.digest]))) > 1:
            raise ValueError(f"{data} differs between the machines. Give each the same pictures.")
        with together(), seeded(settings.seed):
            translator, discriminator = build(settings, len(catalog.classes))
        identity = settings.identity() | {"images": catalog.digest}
        if first is not None and start is not None:
            identity["start"] = digest(*first.state_dict().values())
            with seeded(settings.seed):
                translator = Translator(replace(first.config, resolution=settings.size))
            translator.load_state_dict(first.state_dict())
            discriminator = discriminator and _with_trunk_of(start, discriminator, settings.seed)
        if discriminator is not None:
            recipe: Translating = Adversarial(translator, discriminator, settings, preview)
        elif settings.paired:
            recipe = Paired(translator, settings, preview)
        else:
            episodes = Classmates(catalog, settings, episodes.reported)
            with seeded(settings.seed, 1):
                recipe = Bottleneck(translator, settings, preview)
            if first is None and earlier is None:  # Otherwise it has been fitted.
                _fit_class_encoder(translator.to(state.device), episodes)
        if probe:
            recipe.watch(probe, settings)
        workers = settings.workers
        if workers is None:
            workers = 0 if state.device.type == "cpu" else GPU_WORKERS
        stack.enter_context(training_into(out, overwrite or extending))
        run = (settings.steps, settings, out / "run", identity, overwrite, workers)
        fit(recipe, episodes, *run, extendable=True)
        if extending:
            from_main(lambda: _keep_earlier(out))
        replace_model(
            out, lambda to: save_base(to, translator, discriminator, identity, ARCHITECTURE)
        )
    record_origin(translator, str(out.resolve()))
    return translator.eval()


def _settings(
    options: FunitOptions, first: Translator | None, run: SavedRun | None
) -> FunitSettings:
    """Take what is not given from the run to resume, or from the translator to go on from."""
    defaults: dict[str, Any] = {}
    if first is not None:
        defaults = {"size": first.resolution} | (
            {} if first.config.pose_dim else {"preset": "small"}
        )
    if run is not None:
        defaults["preset"] = run.identity.get("preset")
    defaults |= {name: value for name, value in options.items() if value is not None}
    settings = FunitSettings(**defaults)
    if first is not None and first.config.pose_dim and settings.size != first.resolution:
        raise ValueError(f"That translator works at {first.resolution} px alone. Leave --size out.")
    if first is not None and settings.preset == "fast" and not first.config.pose_dim:
        raise ValueError("That translator has the paper's networks. Pass --preset small or paper.")
    return settings


@torch.no_grad()
def _fit_class_encoder(translator: Translator, episodes: Episodes) -> None:
    encoder, count = translator.class_encoder, min(FITTED_PAIRS, len(episodes.catalog))
    assert isinstance(encoder, FrozenClassEncoder)
    features = []
    for start in trange(0, count, 16, desc="measuring", disable=None, leave=False, delay=2):
        pairs = default_collate([episodes[n] for n in range(start, min(count, start + 16))])
        stages = (encoder.network.stages(to_float(x.to(translator.device))) for x in pairs)
        features.append(torch.stack([pooled([*each]) for each in stages]))
    encoder.fit(*torch.cat(features, dim=1))


def _translator_to_train(start: str | Path, options: FunitOptions) -> Translator:
    for name in ("width", "joint_norm"):
        if options.get(name) is not None:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"The translator {start} decides the architecture. Leave {flag} out.")
    with together():
        return load(start)


def _with_trunk_of(start: str | Path, new: Discriminator, seed: int) -> Discriminator:
    """Return that model's discriminator with new heads for the classes, or with none, `new`."""
    try:
        old = load_discriminator(start)
    except NoDiscriminatorError:
        return new
    with seeded(seed):
        found = Discriminator(replace(old.config, classes=new.config.classes))
    found.load_state_dict(old.state_dict() | found.heads.state_dict(prefix="heads."))
    return found


def _steps_of_model(out: Path) -> int:
    """Return the steps that the model in a folder has had, or 0 if there is none yet."""
    return Source(out).json("config.json").get("training", {}).get("steps", 0)


def _keep_earlier(out: Path) -> None:
    """Copy the model that an extended run replaces, since adapters may have been trained on it."""
    with replacing(kept := out / "run" / f"model-{_steps_of_model(out)}") as scratch:
        scratch.mkdir()
        for path in (out / "config.json", *out.glob("*.safetensors")):
            shutil.copy(path, scratch)
    logger.warning("The earlier model is now in %s. Pass that as --model to its tasks.", kept)


def build(settings: FunitSettings, classes: int) -> tuple[Translator, Discriminator | None]:
    """Return a preset's networks. Of the paper's, small pictures get fewer halvings."""
    if settings.preset == "fast":
        compact = TranslatorConfig(settings.size, settings.width, code_dim=96, pose_dim=16)
        return Translator(compact), None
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
