"""Learning one task from a few pictures."""

import copy
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import TensorDataset

from leftmod.adapter_files import save_adapter
from leftmod.adapters import (
    copy_adapter,
    delete_adapter,
    disable_adapter,
    list_adapters,
    unwrap,
    wrap,
)
from leftmod.builtin import DEFAULT_BASE, TASKS
from leftmod.digest import digest
from leftmod.files import replacing
from leftmod.grids import grid
from leftmod.images import find_images, read_images, to_float
from leftmod.metrics.symptoms import symptoms
from leftmod.models.loading import load_discriminator, load_generator
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator
from leftmod.models.weights import NoDiscriminatorError
from leftmod.origin import base_name, origin_of
from leftmod.recipes.fast import Fast
from leftmod.recipes.paper import Paper
from leftmod.sampling import generate
from leftmod.settings import DEFAULT_STEPS, TrainSettings
from leftmod.store import DEFAULT_STORE, AdapterStore
from leftmod.training import fit
from leftmod.training.checkpoint import FILE_NAME as CHECKPOINT_NAME
from leftmod.training.order import seeded
from leftmod.training.processes import processes

logger = logging.getLogger("leftmod")
RECIPES = {"fast": Fast, "paper": Paper}
SHOWN = 10


def train(
    task: str,
    data: str | Path | None = None,
    base: str | Path | nn.Module = DEFAULT_BASE,
    *,
    discriminator: str | Path | Discriminator | None = None,
    store: str | Path | AdapterStore = DEFAULT_STORE,
    overwrite: bool = False,
    **options: Any,
) -> Generator:
    """Learn a task from a folder of images, store it, and return the generator with it active.

    Without `data`, the task is a built-in one. `options` are the fields of `TrainSettings`.
    A module passed as `base` gains the task once training has succeeded, and is otherwise left
    alone, as is `discriminator`. The same call resumes an interrupted run.
    """
    settings = TrainSettings(**options)
    settings = replace(settings, steps=(steps := settings.steps or DEFAULT_STEPS[settings.recipe]))
    store = store if isinstance(store, AdapterStore) else AdapterStore(store)
    run_folder = store.run_folder(task)
    paths = find_images(_built_in(task) if data is None else data)
    if not overwrite:
        store.require_free(task)
    generator = _generator(base)
    if task in list_adapters(generator) and not overwrite:
        raise ValueError(f"The generator already has a task {task!r}. Pass overwrite=True.")
    shots = read_images(paths, generator.resolution)

    state = processes()
    student = unwrap(copy.deepcopy(generator)).float()
    identity = {
        **settings.identity(),
        "images": digest(shots),
        "base": digest(*student.state_dict().values()),
    }
    with seeded(settings.seed, device=state.device):
        additive, activation = settings.additive, settings.activation
        wrap(student, settings.rank, task=task, additive=additive, activation=activation)
        critic = _discriminator(discriminator, generator)
        identity["discriminator"] = digest(*critic.state_dict().values())
        student.to(state.device).eval()
        recipe = RECIPES[settings.recipe](student, critic, shots, settings).train()
    try:
        fit(recipe, TensorDataset(shots), steps, settings, run_folder, identity, overwrite)
    except FloatingPointError as error:
        if not (state.is_main_process and all(p.isfinite().all() for p in student.parameters())):
            raise
        kept = save_adapter(student, run_folder / "last-good", overwrite=True)
        raise FloatingPointError(f"{error} The last good adapter is in {kept}.") from error

    if state.is_main_process:
        training = settings.identity() | {"images": len(shots)}
        store.save(student, task, overwrite, training=training)
        (run_folder / CHECKPOINT_NAME).unlink(missing_ok=True)
        _review(student, task, shots, store.picture(task))
    state.wait_for_everyone()
    if task in list_adapters(generator):
        delete_adapter(generator, task)
    copy_adapter(student, generator, task)
    return generator


def _built_in(task: str) -> Path:
    if task not in TASKS:
        raise ValueError(
            f"{task!r} is not a built-in task. Pass --data with a folder of its pictures, "
            f"or choose one of: {', '.join(TASKS)}."
        )
    return TASKS[task]


def _generator(base: str | Path | nn.Module) -> Generator:
    generator = base if isinstance(base, nn.Module) else load_generator(base)
    if not isinstance(generator, Generator) or generator.config.classes:
        raise ValueError(
            "The recipes train unconditional StyleGAN2 generators from load_generator. To adapt "
            f"this {type(generator).__name__}, call leftmod.wrap on it and use your own loop."
        )
    return generator


def _discriminator(given: str | Path | Discriminator | None, generator: Generator) -> Discriminator:
    """Return a copy of the given discriminator, or else the base's own, or else a new one."""
    found = given
    if found is None and (origin := origin_of(generator)):
        with suppress(NoDiscriminatorError, FileNotFoundError):
            found = load_discriminator(origin)
    if found is None:
        logger.warning(
            "%s comes with no discriminator, so a new one is trained. "
            "If you have its own, pass it with --discriminator.",
            base_name(generator),
        )
        return Discriminator(DiscriminatorConfig(widths=generator.config.widths))
    critic = copy.deepcopy(found) if isinstance(found, nn.Module) else load_discriminator(found)
    if critic.resolution != generator.resolution:
        raise ValueError(
            f"The discriminator takes {critic.resolution} px, and the generator makes "
            f"{generator.resolution} px. Pass the discriminator that was trained with this base."
        )
    return critic.float().requires_grad_()


def _review(generator: Generator, task: str, shots: Tensor, picture: Path) -> None:
    """Draw the shots, the base and the result, and say so if the result looks wrong."""
    after = generate(generator, range(SHOWN))
    with disable_adapter(generator):
        before = generate(generator, range(SHOWN))
    rows = {"shots": to_float(shots[:SHOWN]), base_name(generator): before}
    with replacing(picture) as scratch:
        grid(rows | {f"{base_name(generator)} + {task}": after}).save(scratch)
    for symptom in symptoms(after, before, to_float(shots[:100])):
        logger.warning("The task %r %s", task, symptom)
