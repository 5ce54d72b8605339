"""Time a FUNIT training step and a translation, at the paper's size.

    python benchmarks/funit_speed.py
    python benchmarks/funit_speed.py --peer my_module:make

Every figure is a ratio from this one run. `make(batch, device)` must return a dict of functions
that take no arguments: "step" trains both networks on `batch` images, and "translation" translates
`batch` images from one class image.
"""

import pkgutil
from collections.abc import Callable

import click
import torch
from accelerate import Accelerator
from timing import median_seconds
from torch.amp import GradScaler

from funit.recipes import Adversarial
from funit.settings import FunitSettings
from funit.training import build
from funit.translating import running
from leftmod.devices import fastest_dtype
from leftmod.images import to_float
from leftmod.training import Step
from leftmod.training.average import MovingAverage

CLASSES = 119
Jobs = dict[str, Callable[[], object]]


def ours(batch: int, accelerator: Accelerator, dtype: torch.dtype) -> Jobs:
    settings, device = FunitSettings(preset="paper"), accelerator.device
    translator, discriminator = build(settings, CLASSES)
    assert discriminator is not None
    shape = (2, batch, 3, settings.size, settings.size)
    content, shots = torch.randint(256, shape, dtype=torch.uint8, device=device)
    recipe = Adversarial(translator, discriminator, settings, (content, shots)).to(device)
    average, scaler = MovingAverage(recipe.averaged()), GradScaler(enabled=False)
    passes = [((content, shots, *torch.randint(CLASSES, (2, batch), device=device)), 1.0)]

    def step() -> None:
        recipe.step(Step(0, 0.0, passes, accelerator, dtype, scaler))
        average.update(recipe.half_life(1))

    def translation() -> object:
        with running(translator, dtype):
            return translator(to_float(content), to_float(shots[:1]))

    return {"step": step, "translation": translation}


@click.command(help=__doc__)
@click.option("--batch", default=4, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--job", "names", multiple=True, default=("translation", "step"), show_default=True)
@click.option("--peer", help="MODULE:FUNCTION that makes another implementation to time.")
def main(batch: int, rounds: int, names: tuple[str, ...], peer: str | None) -> None:
    accelerator = Accelerator()
    device = accelerator.device
    dtypes = dict.fromkeys([torch.float32, fastest_dtype(device)])
    rivals = {f"funit in {dtype}": ours(batch, accelerator, dtype) for dtype in dtypes}
    if peer:
        rivals["peer"] = pkgutil.resolve_name(peer)(batch, device)
    threads = torch.get_num_threads()
    click.echo(f"Batch {batch} on {device}, {threads} threads, torch {torch.__version__}")
    for job in names:
        seconds = median_seconds({name: jobs[job] for name, jobs in rivals.items()}, rounds)
        for name, each in seconds.items():
            ratio = f", {seconds['peer'] / each:.2f}x the peer" if peer and name != "peer" else ""
            click.echo(f"{job}, {name}: {each / batch:.3f} s an image{ratio}")
    if torch.bfloat16 not in dtypes:
        click.echo("bfloat16 was not timed: this device would emulate it.")


if __name__ == "__main__":
    main()
