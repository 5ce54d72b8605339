"""Learning one task from a few pictures."""

import copy
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from leftmod.adapter_files import Adapter, save_adapter
from leftmod.adapters import (
    bare,
    copy_adapter,
    disable_adapter,
    list_adapters,
    unwrap,
    wrap,
)
from leftmod.backbones import backbone_of
from leftmod.builtin import DEFAULT_BASE, TASKS
from leftmod.critics import critic_for
from leftmod.digest import digest
from leftmod.files import replacing
from leftmod.grids import grid
from leftmod.images import find_images, read_images, to_float
from leftmod.loading import load_generator
from leftmod.memory import reusing_memory
from leftmod.metrics.symptoms import symptoms
from leftmod.models.readers.pipelines import from_pipeline
from leftmod.models.view import GeneratorView
from leftmod.origin import base_name
from leftmod.recipes.few_shot import FewShot
from leftmod.sampling import generate
from leftmod.settings import TrainSettings
from leftmod.store import DEFAULT_STORE, AdapterStore
from leftmod.training import fit
from leftmod.training.checkpoint import FILE_NAME as CHECKPOINT_NAME
from leftmod.training.order import seeded
from leftmod.training.processes import from_main, held_by_main, processes

logger = logging.getLogger("leftmod")
SHOWN = 10


@reusing_memory()
def train(
    task: str,
    data: str | Path | None = None,
    base: str | Path | nn.Module = DEFAULT_BASE,
    *,
    discriminator: str | Path | nn.Module | None = None,
    store: str | Path | AdapterStore = DEFAULT_STORE,
    overwrite: bool = False,
    **options: Any,
) -> Any:
    """Learn a task from a folder of images, store it, and return the generator with it active.

    `base` is a source, a diffusers pipeline, or any module from latents to images.
    Without `data`, the task is a built-in one. `options` are the fields of `TrainSettings`.
    A module passed as `base` gains the task once training has succeeded, and is otherwise left
    alone, as is `discriminator`. The same call resumes an interrupted run.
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
    settings = replace(settings, steps=(steps := settings.steps or backbone.steps[settings.recipe]))
    shots = read_shots(paths, view)

    state = processes()
    student = unwrap(copy.deepcopy(bare(generator))).float()
    base_digest = digest(*student.state_dict().values())
    with seeded(settings.seed, device=state.device):
        additive, activation = settings.additive, settings.activation
        wrap(student, settings.rank, task=task, additive=additive, activation=activation)
        recipe, identity = recipe_for(student.to(state.device), discriminator, shots, settings)
    identity["base"] = base_digest

    with held_by_main(store.training(task, overwrite)):
        try:
            fit(recipe, recipe.data, steps, settings, run_folder, identity, overwrite)
        except FloatingPointError as error:
            if not (
                state.is_main_process and all(p.isfinite().all() for p in student.parameters())
            ):
                raise
            kept = save_adapter(student, run_folder / "last-good", overwrite=True)
            raise FloatingPointError(f"{error} The last good adapter is in {kept}.") from error
        if state.is_main_process:
            replaced = _set_aside(store, task)
            store_trained(store, student, task, settings, paths[0].parent, len(shots), overwrite)
            (run_folder / CHECKPOINT_NAME).unlink(missing_ok=True)
            sound = _review(student, task, shots, store.picture(task))
            if replaced and sound:
                shutil.rmtree(replaced)
            elif replaced:
                logger.warning("The adapter that it replaced is in %s.", replaced)
    state.wait_for_everyone()
    copy_adapter(student, generator, task)
    return generator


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
    backbone, critic = backbone_of(student), None
    identity = {**settings.identity(), "images": digest(shots)}
    if backbone.adversarial:
        critic = critic_for(GeneratorView(student), discriminator)
        identity["discriminator"] = digest(*critic.state_dict().values())
    elif flags := " and ".join(settings.gan_flags):
        raise ValueError(f"{backbone.name} is not a GAN. Leave {flags} out.")
    return backbone.recipe(student.eval(), critic, shots, settings).train(), identity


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


def _set_aside(store: AdapterStore, task: str) -> Path | None:
    """Copy a stored task, in case its replacement turns out badly."""
    try:
        adapter = Adapter.read(store.folder(task))
    except (ValueError, OSError):  # There is none, or none worth keeping.
        return None
    adapter.write(folder := store.run_folder(task) / f"replaced-{adapter.config.checksum[:8]}")
    return folder


def _built_in(task: str) -> Path:
    if task not in TASKS:
        raise ValueError(
            f"{task!r} is not a built-in task. Pass --data with a folder of its pictures, "
            f"or choose one of: {', '.join(TASKS)}."
        )
    return TASKS[task]


def _review(generator: nn.Module, task: str, shots: Tensor, picture: Path) -> bool:
    """Draw the shots, the base and the result. If that looks wrong, say so and return False."""
    after = generate(generator, range(SHOWN))
    with disable_adapter(generator):
        before = generate(generator, range(SHOWN))
    rows = {"shots": to_float(shots[:SHOWN]), base_name(generator): before}
    with replacing(picture) as scratch:
        grid(rows | {f"{base_name(generator)} + {task}": after}).save(scratch)
    for symptom in (found := list(symptoms(after, before, to_float(shots[:100])))):
        logger.warning("The task %r %s", task, symptom)
    return not found
