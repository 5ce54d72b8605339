"""Learning one task from a few pictures."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from torch import Tensor, nn

from leftmod.adapters import (
    adapted_part,
    bare,
    copy_adapter,
    list_adapters,
    wrap,
)
from leftmod.backbones import backbone_of
from leftmod.backbones.base import Backbone
from leftmod.builtin import DEFAULT_BASE, TASKS
from leftmod.formats.pipelines import from_pipeline
from leftmod.grids import grid
from leftmod.images import find_images, read_images, to_float
from leftmod.inference.sampling import generate
from leftmod.inference.view import GeneratorView
from leftmod.jobs.load import discriminator_of, load_discriminator, load_generator
from leftmod.jobs.recovery import recover_adapter
from leftmod.jobs.running_scores import RunningScores
from leftmod.metrics.collapse import copies, has_collapsed
from leftmod.models.foreign import ForeignDiscriminator
from leftmod.models.patches import Trunk
from leftmod.models.stylegan2 import Discriminator
from leftmod.recipes.few_shot.base import FewShot
from leftmod.settings import (
    DEFAULT_FEATURES,
    FINE_TUNING,
    RUNNING_SAMPLES,
    SCORE_EVERY,
    TrainOptions,
    TrainSettings,
)
from leftmod.store import DEFAULT_STORE, AdapterStore
from leftmod.store.adapter import Adapter, save_adapter
from leftmod.targets import find_targets
from leftmod.training import Callback, fit
from leftmod.training.checkpoint import FILE_NAME as CHECKPOINT_NAME
from leftmod.training.model_folders import training_task
from leftmod.training.processes import from_main, leaving_no_state, processes
from leftmod.utils.digest import digest
from leftmod.utils.files import replacing
from leftmod.utils.origin import base_name
from leftmod.utils.seeding import may_draw, seeded

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

logger = logging.getLogger("leftmod")
SHOWN = 10
ADVICE = "Train it again with a lower --learning-rate or fewer --steps, or on more varied pictures."


class CollapseError(ValueError):
    """Training gave a generator whose samples are nearly all alike.

    Attributes:
        folder: Where the result lies, since it was not stored.

    Examples:
        >>> try:
        ...     model = leftmod.train("mine", "photos/")
        ... except leftmod.CollapseError as error:
        ...     print(error.folder)
    """

    folder: Path


@leaving_no_state()
def train(
    task: str,
    data: str | Path | None = None,
    base: "str | Path | nn.Module | DiffusionPipeline" = DEFAULT_BASE,
    *,
    discriminator: str | Path | nn.Module | None = None,
    store: str | Path | AdapterStore = DEFAULT_STORE,
    overwrite: bool = False,
    callback: Callback | None = None,
    reference: str | Path | None = None,
    score_every: int = SCORE_EVERY,
    count: int = RUNNING_SAMPLES,
    features: str = DEFAULT_FEATURES,
    **options: Unpack[TrainOptions],
) -> nn.Module:
    """Learn a task from a few pictures, and store its adapter.

    The same call resumes an interrupted run.

    Args:
        task: The name to store the task under.
        data: A folder of about ten pictures. Without it, `task` names a built-in task.
        base: A source that `load_generator` opens, a diffusers pipeline, or any module that maps
            latents to images. A module gains the task if training succeeds, and is otherwise left
            alone.
        discriminator: A discriminator, or where to load it from. By default it is the one that came
            with the base. It is copied, and never changed.
        store: The store of adapters, or its folder.
        overwrite: Whether to replace a task of that name, or a run with other settings.
        callback: A function that is given a `Progress` after every step.
        reference: A folder of held-out pictures, to score against during training.
        score_every: The number of steps between scores.
        count: The number of samples for each score.
        features: The network whose features are compared: "dinov2", "dinov2-112", "inception",
            "pytorch-fid" or "resnet18".
        **options: The fields of `TrainSettings`.

    Returns:
        The generator, with the task active. A baseline that trains every weight returns a new one.

    Raises:
        FileExistsError: The store has this task, and `overwrite` is False.
        CollapseError: The samples came out nearly all alike, so nothing was stored.
        FloatingPointError: Training diverged.
        ValueError: A picture or a setting cannot be used.

    Examples:
        >>> model = leftmod.train("mine", "photos/", base="portraits", rank=2)
    """
    settings = TrainSettings(**options)
    store = store if isinstance(store, AdapterStore) else AdapterStore(store)
    run_folder = store.run_folder(task)
    paths = find_images(_built_in(task) if data is None else data)
    if not overwrite:
        from_main(lambda: store.require_free(task))
    generator = load_generator(base) if isinstance(base, str | Path) else base
    if not isinstance(generator, nn.Module):
        generator = from_pipeline(generator)
    backbone, view = backbone_of(bare(generator)), GeneratorView(generator)
    if task in list_adapters(generator) and not overwrite:
        raise ValueError(f"The generator already has a task {task!r}. Pass overwrite=True.")
    if discriminator is not None and not backbone.adversarial:
        raise ValueError(f"{backbone.name} trains with no discriminator. Leave it out.")
    settings = replace(settings, steps=(steps := backbone.steps_for(settings)))
    if whole := settings.recipe in FINE_TUNING:
        _require_room_for_model(store, task, backbone, generator)
    shots = read_shots(paths, view)

    state = processes()
    callbacks = [callback] if callback else []
    if reference is not None:
        callbacks.insert(0, RunningScores(run_folder, reference, score_every, count, features))
    student = backbone.student(bare(generator), paths, settings)
    base_digest = digest(*student.state_dict().values())
    before = generate(student.to(state.device), range(SHOWN))
    given = [discriminator] if isinstance(discriminator, nn.Module) else []
    with seeded(settings.seed, device=state.device, shared=may_draw(student, *given)):
        _make_trainable(student, task, settings)
        recipe, identity = recipe_for(student, discriminator, shots, settings)
    identity["base"] = base_digest

    def keep(folder: Path) -> Path:
        if not whole:
            return save_adapter(student, folder, overwrite=True)
        training = settings.identity() | {"images": len(shots)}
        with replacing(folder) as scratch:
            backbone.save(scratch, student, None, training)
        return folder

    def conclude() -> None:
        after = generate(student, range(SHOWN))
        name, some = base_name(student), to_float(shots[:100])
        rows = {"shots": some, name: before, f"{name} + {task}": after}
        with replacing(store.picture(task)) as scratch:
            grid({caption: images[:SHOWN] for caption, images in rows.items()}).save(scratch)
        if has_collapsed(after, before, some):
            kept = keep(run_folder / "collapsed")
            (run_folder / CHECKPOINT_NAME).unlink(missing_ok=True)
            error = CollapseError(
                f"The task {task!r} has collapsed, and was not stored: its samples in "
                f"{store.picture(task)} are nearly all alike. {ADVICE} The result is in {kept}."
            )
            error.folder = kept
            raise error
        if copies(after, some):
            logger.warning("The task %r mostly copies its training pictures. %s", task, ADVICE)
            _set_aside(store, task)
        if whole:
            keep(store.model_folder(task))
            store.note_shots(task, paths[0].parent)
        else:
            store_trained(store, student, task, settings, paths[0].parent, len(shots), overwrite)

    with training_task(store, task, overwrite, conclude):
        from_main(lambda: recover_adapter(run_folder, student, {"base": base_digest}))
        try:
            arguments = (recipe.data, steps, settings, run_folder, identity, overwrite)
            fit(recipe, *arguments, callbacks=callbacks)
        except FloatingPointError as error:
            if not (
                state.is_main_process and all(p.isfinite().all() for p in student.parameters())
            ):
                raise
            kept = keep(run_folder / "last-good")
            raise FloatingPointError(f"{error} The last good result is in {kept}.") from error
    if whole:
        return student.requires_grad_(False)
    copy_adapter(student, generator, task)
    return generator


def _make_trainable(student: nn.Module, task: str, settings: TrainSettings) -> None:
    """Leave trainable what the recipe trains: an adapter, offsets to the styles, or the weights."""
    if settings.recipe in FINE_TUNING:
        student.requires_grad_(not (settings.include or settings.exclude))
        for target in find_targets(student, settings.include, settings.exclude):
            for layer, _ in target.holders:
                for parameter in layer.parameters(recurse=False):
                    parameter.requires_grad_()
    elif settings.recipe == "styles":
        if not GeneratorView(student).styled:
            raise ValueError(f"A {type(student).__name__} has no styles. Pass another --recipe.")
        wrap(student, task=task, include=settings.include or "*.affine", exclude=settings.exclude)
        for name, parameter in student.named_parameters():
            parameter.requires_grad_(name.endswith(".b_add"))
    else:
        wrap(student, task=task, **settings.design)


def _require_room_for_model(
    store: AdapterStore, task: str, backbone: Backbone, generator: nn.Module
) -> None:
    if not backbone.owns(bare(generator)):
        raise ValueError(
            f"This recipe stores a whole model, and a {type(bare(generator)).__name__} has no "
            "backbone to save it. Register one, or pass another --recipe."
        )
    if from_main(lambda: task in store):
        raise FileExistsError(
            f"{task!r} is an adapter in {store.path}, which a whole model cannot replace. "
            "Choose another name, or remove it."
        )


def read_shots(paths: Sequence[Path], view: GeneratorView) -> Tensor:
    shots = read_images(paths, view.size)
    return (
        shots.float().mean(1, keepdim=True).round().byte().expand_as(shots) if view.grey else shots
    )


def recipe_for(
    student: nn.Module,
    discriminator: str | Path | nn.Module | None,
    shots: Tensor,
    settings: TrainSettings,
) -> tuple[FewShot, dict[str, Any]]:
    """Return what trains the student's trainable parameters, and the run's identity."""
    backbone, own = backbone_of(student), None
    identity = {**settings.identity(), "images": digest(shots)}
    if backbone.adversarial:
        own = _discriminator_for(GeneratorView(student), discriminator)
        identity["discriminator"] = digest(*own.state_dict().values())
    elif flags := " and ".join(settings.gan_flags):
        raise ValueError(f"{backbone.name} is not a GAN. Leave {flags} out.")
    recipe = backbone.recipe(student.eval(), own, shots, settings).train()
    if settings.learning_rate:
        recipe.set_learning_rate(settings.learning_rate)
    if settings.compile:
        styled = recipe.view.styled
        (styled.synthesis if styled else adapted_part(student)).compile()
    return recipe, identity | recipe.identity


def store_trained(
    store: AdapterStore,
    model: nn.Module,
    task: str,
    settings: TrainSettings,
    shots: Path,
    count: int,
    overwrite: bool,
) -> None:
    """Store a task with its settings, and note the folder of its `count` shots."""
    store.save(model, task, overwrite, training=settings.identity() | {"images": count})
    store.note_shots(task, shots)


def _set_aside(store: AdapterStore, task: str) -> None:
    """Copy a stored task, since its replacement has turned out badly."""
    try:
        adapter = Adapter.read(store.folder(task))
    except (ValueError, OSError):  # There is none, or none worth keeping.
        return
    adapter.write(folder := store.run_folder(task) / f"replaced-{adapter.config.checksum[:8]}")
    logger.warning("The adapter that it replaces is in %s.", folder)


def _built_in(task: str) -> Path:
    if task not in TASKS:
        raise ValueError(
            f"{task!r} is not a built-in task. Pass --data with a folder of its pictures, "
            f"or choose one of: {', '.join(TASKS)}."
        )
    return TASKS[task]


def _discriminator_for(view: GeneratorView, given: str | Path | nn.Module | None) -> Trunk:
    """Return a copy of the given discriminator, or else the base's own, or else a new one."""
    found = copy.deepcopy(bare(given)) if isinstance(given, nn.Module) else None
    if isinstance(given, str | Path):
        found = load_discriminator(given)
    elif given is None:
        found = discriminator_of(view.model)
    if found is None:
        logger.warning(
            "%s comes with no discriminator, so a new one stands in. "
            "If you have its own, pass it with --discriminator.",
            base_name(view.model),
        )
        return backbone_of(view.model).new_discriminator(view)

    trunk = found.float().requires_grad_()
    if not isinstance(trunk, Discriminator):
        trunk = ForeignDiscriminator(trunk, view.size, view.grey)
    if trunk.size != view.size:
        raise ValueError(
            f"The discriminator takes {trunk.size[0]} px, and the generator makes "
            f"{view.size[0]} px. Pass the discriminator that was trained with this base."
        )
    if not trunk.map_shapes:
        logger.warning("The discriminator has no feature maps to judge, so a new one stands in.")
        return backbone_of(view.model).new_discriminator(view)
    return trunk
