"""The time of a diffusion sample beside its KID, for diffusers' schedulers and for leftmod.

\b
    pip install ".[diffusion,metrics]"
    python benchmarks/sampling.py REAL ddim:10 unipc:10 spectral:5 --out samples.png

REAL is a folder of held-out pictures. Each row is a sampler and its steps: diffusers' ddpm, ddim,
dpm++ or unipc, or leftmod's base or spectral. Time is in seconds of one processor, and all rows
start from the same noise and compute in its fastest precision.
"""

import time
from pathlib import Path
from typing import Any

import click
import diffusers
import torch
from runs import print_table
from torch import Tensor

import leftmod
from leftmod.images import to_levels
from leftmod.metrics.distances import kid
from leftmod.metrics.features import Features
from leftmod.utils.devices import computing_in, fastest_dtype
from leftmod.utils.memory import keep_freed_memory

BATCH = 16
# Each scheduler's class, and where its best settings on pixels differ from its defaults.
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddpm": ("DDPMScheduler", {}),
    "ddim": ("DDIMScheduler", {}),
    "dpm++": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "unipc": ("UniPCMultistepScheduler", {"use_karras_sigmas": True}),
}


@torch.no_grad()
def with_diffusers(model: Any, name: str, steps: int, seeds: range) -> Tensor:
    """Run the loop of diffusers' pipelines, on a UNet that has the task merged into it."""
    kind, options = SCHEDULERS[name]
    scheduler = getattr(diffusers, kind).from_config(model.scheduler.config, **options)
    scheduler.set_timesteps(steps)
    x = model.seeded_latents(seeds).view(-1, *model.latent_shape)
    for step in scheduler.timesteps:
        with computing_in(fastest_dtype(x.device), x.device):
            predicted = model.unet(x, step).sample
        x = scheduler.step(predicted.float(), step, x).prev_sample
    return x.clamp(-1, 1)


@click.command(help=__doc__)
@click.argument("real", type=Path)
@click.argument("rows", nargs=-1, required=True)
@click.option("--out", type=Path, required=True, help="A picture of the samples.")
@click.option("--base", default="google/ddpm-cifar10-32", show_default=True)
@click.option("--adapter", help="The folder of a task to sample from.")
@click.option("--count", default=128, show_default=True, help="Samples of each row.")
def main(
    real: Path, rows: tuple[str, ...], out: Path, base: str, adapter: str | None, count: int
) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model: Any = leftmod.load_generator(base)
    merged = leftmod.merge(leftmod.load_adapter(model, adapter) if adapter else model)
    merged.unet.to(memory_format=torch.channels_last)
    features = Features("dinov2-112")
    reference = features.cached([leftmod.load_images(real, model.resolution)])
    table: list[list[object]] = [["Sampler", "Steps", "Seconds an image", "KID"]]
    pictures = {}
    for row in rows:
        name: Any
        (name, steps), start = row.split(":"), time.process_time()
        if name in SCHEDULERS:
            batches = (range(count)[first : first + BATCH] for first in range(0, count, BATCH))
            images = torch.cat([with_diffusers(merged, name, int(steps), b) for b in batches])
        else:
            images = leftmod.generate(model, range(count), steps=int(steps), sampler=name)
        seconds = (time.process_time() - start) / count
        table.append([name, steps, seconds, kid(features(to_levels(images)), reference)])
        pictures[row] = images
    print_table(real.name, table)
    leftmod.grid(pictures, columns=24).save(out)


if __name__ == "__main__":
    main()
