"""LeFT beside PEFT's LoRA on a diffusion base, given the same training time.

    pip install ".[diffusion,metrics]"
    python benchmarks/diffusion.py SHOTS HELD_OUT --out DIR

Each row is scored on DINOv2 features against the held-out pictures. DIR gets the samples, and a
row that is already there is not trained again. Times are processor seconds, so run it on a CPU.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch
from peers import with_lora
from torch import Tensor

import leftmod
from leftmod.grids import grid
from leftmod.images import to_float, to_levels
from leftmod.metrics.distances import kid, precision
from leftmod.metrics.diversity import Clusters
from leftmod.metrics.features import Features
from leftmod.metrics.lpips import LPIPS
from leftmod.recipes.diffusion import Denoising, encoded
from leftmod.recipes.few_shot.base import FewShot
from leftmod.settings import TrainSettings

LORA_RATES = {"every layer": 0.001, "attention": 0.003}
Trainer = Callable[[Any], int]


def left(shots: Path, out: Path) -> Trainer:
    def train(model: Any) -> int:
        FewShot.samples = lambda self: {}  # type: ignore[method-assign]
        leftmod.train("left", shots, model, store=out, overwrite=True)
        return leftmod.AdapterStore(out).config("left").training["steps"]

    return train


def lora(shots: Path, seconds: float, everywhere: bool, rate: float) -> Trainer:
    """Rank 4, with leftmod's own batch size, mirroring, loss and schedule."""

    def train(model: Any) -> int:
        start, steps = time.process_time(), 0
        with_lora(model.unet.to(memory_format=torch.channels_last), everywhere)
        images = leftmod.load_images(shots, model.resolution)
        data = encoded(model, torch.cat([images, images.flip(3)]))
        loss = Denoising(model, focused=True)
        optimizer = torch.optim.Adam(trainable(model), betas=(0.9, 0.99), fused=True)
        while (progress := (time.process_time() - start) / seconds) < 1:
            optimizer.param_groups[0]["lr"] = rate * min(1, 0.1 + 20 * progress, 2 - 2 * progress)
            batch = data[torch.randperm(len(data))[: TrainSettings.batch_size]]
            loss(model, batch)["denoising"].backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        return steps

    return train


def trainable(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.unet.parameters() if parameter.requires_grad]


def run(path: Path, base: str, count: int, train: Trainer | None) -> dict[str, Any]:
    if not path.exists():
        torch.manual_seed(0)
        model = leftmod.load_generator(base)
        start = time.process_time()
        steps = train(model) if train else 0
        row = {"seconds": time.process_time() - start, "steps": steps}
        row["parameters"] = sum(p.numel() for p in trainable(model)) if train else 0
        torch.save(row | {"images": leftmod.generate(model, range(count))}, path)
    return torch.load(path)


@click.command(help=__doc__)
@click.argument("shots", type=Path)
@click.argument("held_out", type=Path)
@click.option("--out", type=Path, required=True)
@click.option("--base", default="google/ddpm-cifar10-32", show_default=True)
@click.option("--count", default=48, show_default=True, help="Samples of each row.")
def main(shots: Path, held_out: Path, out: Path, base: str, count: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    rows = {"The base": run(out / "base.pt", base, count, None)}
    rows["LeFT, rank 1"] = ours = run(out / "left.pt", base, count, left(shots, out))
    for where, rate in LORA_RATES.items():
        train = lora(shots, ours["seconds"], where != "attention", rate)
        path = out / f"lora-{where}-{rate}.pt"
        rows[f"LoRA, rank 4, {where}, rate {rate}"] = run(path, base, count, train)

    side, features, lpips = ours["images"].shape[2], Features("dinov2"), LPIPS()
    taught, unseen = to_float(leftmod.load_images(shots, side)), leftmod.load_images(held_out, side)
    real = features.cached([unseen[count:]])
    rows["Held-out pictures"] = {"images": to_float(unseen[:count])}
    for name, row in rows.items():
        made, clusters = features(to_levels(row["images"])), Clusters(lpips, taught)
        clusters.add(row["images"])
        scores = {"kid": kid(made, real), "precision": precision(made, real)} | clusters.scores()
        print(name, json.dumps({k: v for k, v in row.items() if k != "images"} | scores))
    pictures = {"The shots": taught} | {name: row["images"] for name, row in rows.items()}
    grid(pictures, columns=24).save(out / "samples.png")


if __name__ == "__main__":
    main()
