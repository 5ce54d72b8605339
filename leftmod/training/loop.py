"""The loop around a recipe's steps: data, devices, progress, logs, samples and checkpoints."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast, reduce, send_to_device
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from leftmod.grids import grid
from leftmod.settings import RunSettings
from leftmod.training.average import MovingAverage
from leftmod.training.checkpoint import Checkpoint
from leftmod.training.processes import leaving_no_state, processes
from leftmod.training.progress import Callback, Progress, log, trackers
from leftmod.training.recipe import Recipe
from leftmod.training.step import Step
from leftmod.training.stepper import Stepper
from leftmod.utils.devices import computing_in, fastest_dtype
from leftmod.utils.seeding import batches, may_draw, seeded

LOG_EVERY = 20  # Reading a loss makes the host wait for the device, so it is not done every step.
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@leaving_no_state()
def fit(
    recipe: Recipe,
    data: Dataset[Any],
    steps: int,
    settings: RunSettings,
    folder: Path,
    identity: Mapping[str, Any],
    overwrite: bool = False,
    workers: int = 0,
    *,
    extendable: bool = False,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Train a recipe's networks in place, or resume from the checkpoint in `folder`.

    Args:
        recipe: What a step computes.
        data: A dataset, which is shuffled for each epoch. If it has no length, it is endless, and
            is taken in order.
        steps: The number of steps.
        settings: The batch size, seed, precision and trackers.
        folder: Where the checkpoint, logs and sample grids go.
        identity: Plain values that describe the run. A checkpoint resumes only if they match.
        overwrite: Whether to replace a checkpoint with another identity.
        workers: The number of processes that read `data` ahead.
        extendable: Whether a checkpoint of a run with fewer steps may go on.
        callbacks: Functions that the main process calls with a `Progress` after every step.

    Raises:
        ValueError: `folder` holds another run, and `overwrite` is False.
        FloatingPointError: Training diverged. The networks are left as they were at the last
            checkpoint, if there is one.

    Examples:
        >>> settings = leftmod.settings.RunSettings(batch_size=2)
        >>> leftmod.training.fit(Mean(), torch.ones(8), 5, settings, pathlib.Path("run"), {})
    """
    # An `Accelerator` would reset the accumulation of the caller's, and fix its precision for good.
    state, logs = processes(), trackers(settings, folder)
    device, launched = state.device, os.environ.get("ACCELERATE_MIXED_PRECISION", "")
    precision = launched if settings.precision == "auto" else settings.precision
    dtype = _DTYPES.get(precision) or fastest_dtype(device)
    shares = _shares(settings, state)

    recipe.to(device)
    stepper = Stepper(recipe, state, dtype, settings.cuda_graphs)
    average = MovingAverage(recipe.averaged())
    identity = {**identity, "steps": steps}
    checkpoint = Checkpoint(folder, identity, recipe, average, stepper.scaler, extendable)
    first = checkpoint.restore(overwrite)
    broadcast(checkpoint.tensors())
    state.wait_for_everyone()
    if first == 0 and state.is_main_process:
        for leftovers in ("samples", "tensorboard"):
            shutil.rmtree(folder / leftovers, ignore_errors=True)
    elif state.is_main_process:
        tqdm.write(f"Resuming {folder} from step {first} of {steps}.", file=sys.stderr)

    loader = _parts(data, settings, shares, first, workers, device)
    for tracker in logs:
        tracker.start()
    draws = may_draw(recipe)
    hidden = None if state.is_main_process else True  # None shows it on a terminal only.
    try:
        with tqdm(desc=folder.name, initial=first, total=steps, unit="step", disable=hidden) as bar:
            for index in range(first, steps):
                with seeded(settings.seed, index, state.process_index, device=device, shared=draws):
                    passes = [(next(loader), len(part) / settings.batch_size) for part in shares]
                    step = stepper(index, passes, recipe.lr_schedule(index / steps))
                done = index + 1
                average.update(recipe.half_life(done))
                bar.update()
                if recipe.checks_at(done):
                    with average.applied(), torch.no_grad(), computing_in(dtype, device):
                        measures = recipe.check(step)
                    log(logs, measures, done)

                saving = done % settings.checkpoint_every == 0 or done == steps
                if saving or index % LOG_EVERY == 0:
                    losses = _checked_losses(step, checkpoint)
                    log(logs, losses, done)
                    bar.set_postfix(losses, refresh=False)
                if saving and state.is_main_process:
                    checkpoint.save(done)
                    with average.applied(), torch.no_grad(), computing_in(dtype, device):
                        _draw(recipe.samples(), folder / "samples" / f"{done:06}.png")
                if state.is_main_process:
                    for callback in callbacks:
                        callback(Progress(done, steps, step.losses, recipe, average, logs))
    except FloatingPointError:
        if checkpoint.restore(overwrite=True):
            average.swap()
        raise
    finally:
        del loader  # Stops its workers now, even if a traceback holds on to this frame.
        for tracker in logs:
            tracker.finish()
    average.swap()
    recipe.finish()
    state.wait_for_everyone()


def _draw(samples: Mapping[str, torch.Tensor], path: Path) -> None:
    if samples:
        path.parent.mkdir(exist_ok=True)
        grid(samples).save(path)


def _shares(settings: RunSettings, state: PartialState) -> list[range]:
    """Return the positions in a batch that each of this process's passes takes."""
    parts = state.num_processes * settings.accumulate
    if settings.batch_size < parts:
        raise ValueError(
            f"A batch of {settings.batch_size} cannot be split among {state.num_processes} "
            f"process(es) of {settings.accumulate} pass(es) each. "
            f"Pass --batch-size {parts} or more."
        )
    first = state.process_index * settings.accumulate
    return [
        range(part, settings.batch_size, parts)
        for part in range(first, first + settings.accumulate)
    ]


def _parts(
    data: Any,
    settings: RunSettings,
    shares: list[range],
    first: int,
    workers: int,
    device: torch.device,
) -> Iterator[Any]:
    """Return this process's parts of each batch. A GPU gets them without the host's waiting."""
    size = len(data) if isinstance(data, Sized) else None

    def parts() -> Iterator[list[int]]:
        for batch in batches(size, settings.batch_size, settings.seed, first):
            for positions in shares:
                yield [batch[position] for position in positions]

    pinned = device.type == "cuda"
    loader = DataLoader(
        data,
        batch_sampler=parts(),
        generator=torch.Generator(),
        num_workers=workers,
        pin_memory=pinned,
    )
    return (send_to_device(part, device, non_blocking=pinned) for part in loader)


def _checked_losses(step: Step, checkpoint: Checkpoint) -> dict[str, float]:
    """Return the step's losses over all processes, or stop a run that has diverged."""
    values = reduce(torch.stack(list(step.losses.values())), "sum")
    sums = torch.stack([tensor.sum().float() for tensor in checkpoint.tensors().values()])
    # In fp16 a loss may overflow now and then: the scaler skips that update, and halves its scale.
    forgiven = step.scaler.is_enabled() and step.scaler.get_scale() >= 1
    if not (sums.isfinite().all() and (forgiven or values.isfinite().all())):
        raise FloatingPointError(
            f"Training diverged: a loss or a weight is not finite at step {step.index + 1}. "
            "Nothing that was saved has changed. "
            "Run again with --overwrite, and another --seed or --precision fp32."
        )
    return dict(zip(step.losses, values.tolist(), strict=True))
