"""Time `leftmod.generate` on a full-width StyleGAN2 with an active adapter.

    python benchmarks/generation.py
    python benchmarks/generation.py --peer my_module:make

Every figure is a ratio from this one run: a share of the device's dense convolution rate, or a
speed-up over a peer. `make(size, device)` must return a function from latents [n, 512] to images.
"""

import pkgutil
from collections.abc import Callable
from functools import partial

import click
import torch
from timing import dense_conv, median_seconds

import leftmod
from leftmod.devices import best_device, fastest_dtype
from leftmod.models.stylegan2 import Generator, GeneratorConfig

PEER_BATCH_SIZES = (1, 4)


def flops_per_image(widths: tuple[int, ...]) -> int:
    """Count the 3x3 convolutions. An upsampling one works at its input's resolution."""
    same = sum(width**2 * (4 << level) ** 2 for level, width in enumerate(widths))
    up = sum(widths[i] * widths[i + 1] * (4 << i) ** 2 for i in range(len(widths) - 1))
    return 18 * (same + up)


@click.command(help=__doc__)
@click.option("--size", default=256, show_default=True)
@click.option("--count", default=8, show_default=True, help="Images in each timed call.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--peer", help="MODULE:FUNCTION that makes another implementation to time.")
@torch.no_grad()
def main(size: int, count: int, rounds: int, peer: str | None) -> None:
    device = best_device()
    widths = tuple(min(512, 32768 // (4 << level)) for level in range(size.bit_length() - 2))
    generator = leftmod.wrap(Generator(GeneratorConfig(widths=widths)).to(device))
    dtypes = list(dict.fromkeys([torch.float32, fastest_dtype(device)]))

    jobs: dict[str, Callable[[], object]] = {}
    for dtype in dtypes:
        jobs[f"dense {dtype}"], dense_flops = dense_conv(dtype, device)
        jobs[f"leftmod {dtype}"] = partial(leftmod.generate, generator, range(count), dtype=dtype)
    if peer:
        draw = pkgutil.resolve_name(peer)(size, device)

        def run_peer(batch_size: int) -> object:
            return [draw(z).cpu() for z in torch.randn(count, 512, device=device).split(batch_size)]

        jobs |= {f"peer at batch {n}": partial(run_peer, n) for n in PEER_BATCH_SIZES}
    seconds = median_seconds(jobs, rounds)

    click.echo(
        f"{size} px on {device}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    peers = {name: each for name, each in seconds.items() if name.startswith("peer")}
    for name, each in peers.items():
        click.echo(f"{name}: {each / count:.3f} s an image")
    for dtype in dtypes:
        ours, dense_rate = seconds[f"leftmod {dtype}"], dense_flops / seconds[f"dense {dtype}"]
        share = flops_per_image(widths) * count / ours / dense_rate
        click.echo(
            f"leftmod in {dtype}: {ours / count:.3f} s an image, "
            f"{share:.0%} of the dense rate ({dense_rate / 1e9:.0f} GFLOP/s)"
            + (f", {min(peers.values()) / ours:.2f}x the peer's best" if peers else "")
        )
    if torch.bfloat16 not in dtypes:
        click.echo("bfloat16 was not timed: this device would emulate it.")


if __name__ == "__main__":
    main()
