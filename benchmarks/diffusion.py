"""LeFT's default recipe beside PEFT's LoRA on a diffusion base, by time to a KID.

    pip install ".[diffusion,metrics]"
    python benchmarks/diffusion.py TASK --out DIR

TASK has the folders `shots` and `held-out`. LoRA trains for --seconds, and is scored halfway and
at the end. LeFT trains for half of that. Only the steps are timed, in seconds of one processor.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch
from peers import with_lora
from runs import print_table
from torch import Tensor

import leftmod
from leftmod.images import to_float, to_levels
from leftmod.jobs.train import recipe_for
from leftmod.metrics.distances import kid
from leftmod.metrics.features import Features
from leftmod.recipes.diffusion import Denoising, encoded
from leftmod.settings import TrainSettings
from leftmod.utils.memory import keep_freed_memory

LORA_RATE, SAMPLING_STEPS = 0.001, 7
Training = Callable[[float], int]  # It trains for some seconds, and returns its steps.


def training(
    model: Any, loss: Denoising, data: Tensor, optimizer: Any, schedule: Callable[[float], float]
) -> Training:
    rates = [group["lr"] for group in optimizer.param_groups]

    def train(seconds: float) -> int:
        start, steps = time.process_time(), 0
        while (progress := (time.process_time() - start) / seconds) < 1:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * schedule(progress)
            batch = data[torch.randperm(len(data))[: TrainSettings.batch_size]]
            loss(model, batch)["denoising"].backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        return steps

    return train


def left(model: Any, shots: Tensor) -> Training:
    recipe: Any = recipe_for(leftmod.wrap(model), None, shots, TrainSettings())[0]
    data, (optimizer,) = recipe.data.tensors[0], recipe.optimizers
    return training(model, recipe.denoising, data, optimizer, recipe.lr_schedule)


def lora(model: Any, shots: Tensor) -> Training:
    """Rank 4 on every layer, with the plain loss and the constant rate of diffusers' scripts."""
    with_lora(model.unet.to(memory_format=torch.channels_last), everywhere=True)
    factors = [p for p in model.parameters() if p.requires_grad]
    data = encoded(model, torch.cat([shots, shots.flip(3)]))
    optimizer = torch.optim.AdamW(factors, LORA_RATE, fused=True)
    return training(model, Denoising(model, focused=False), data, optimizer, lambda _: 1)


@click.command(help=__doc__)
@click.argument("task", type=Path)
@click.option("--out", type=Path, required=True, help="A folder for the picture of the samples.")
@click.option("--base", default="google/ddpm-cifar10-32", show_default=True)
@click.option("--seconds", default=480, show_default=True)
@click.option("--count", default=48, show_default=True, help="Samples of each row.")
def main(task: Path, out: Path, base: str, seconds: int, count: int) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    features, side = Features("dinov2-112"), leftmod.load_generator(base).resolution
    shots, held_out = (leftmod.load_images(task / name, side) for name in ("shots", "held-out"))
    real, pictures = features.cached([held_out]), {"The shots": to_float(shots)}
    table: list[list[object]] = [["Method", "Seconds", "Steps", "KID"]]
    for name, (method, halves) in {"LoRA": (lora, 2), "LeFT": (left, 1)}.items():
        torch.manual_seed(0)
        model, steps = leftmod.load_generator(base), 0
        train = method(model, shots)
        for half in range(1, halves + 1):
            steps, spent = steps + train(seconds / 2), half * seconds // 2
            images = leftmod.generate(model, range(count), steps=SAMPLING_STEPS)
            table.append([name, spent, steps, kid(features(to_levels(images)), real)])
            pictures[f"{name}, {spent} s"] = images
    print_table(task.name, table)
    out.mkdir(parents=True, exist_ok=True)
    leftmod.grid(pictures, columns=24).save(out / f"{task.name}.png")


if __name__ == "__main__":
    main()
