"""Print the table of speeds: every job, in each precision that the device has, beside its peers.

\b
    python benchmarks/speed.py
    python benchmarks/speed.py --job stylegan2-256 --peers my_module

A module of peers has a dict `PEERS`, from a job's name to contenders by name. See `timing.py`.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec

import click
import peers
import torch
import workloads as ours
from timing import Contender, Work, dense_conv, operations, race

from leftmod.utils.devices import best_device, fastest_dtype


@dataclass
class Job:
    work: Callable[[torch.dtype, torch.device], Work]
    peers: dict[str, Contender] = field(default_factory=dict)
    rounds: int = 3
    any_precision: bool = True
    counted: bool = True
    apart: bool = True


def forward(batch: int) -> Job:
    kinds = {"no adapter": peers.bare_forward, "LoRA": peers.lora_forward}
    kinds["leftmod, in use_adapter"] = ours.kept_forward
    others: dict[str, Contender] = {name: partial(kinds[name], batch) for name in kinds}
    return Job(partial(ours.adapted_forward, batch), others, 100 // batch, False, apart=False)


def transformer(batch: int) -> Job:
    others: dict[str, Contender] = {"LoRA": partial(peers.lora_transformer_step, batch)}
    return Job(partial(ours.transformer_step, batch), others, 3 + 16 // batch, counted=False)


def jobs(device: torch.device, scored: int) -> dict[str, Job]:
    on_cpu, side = device.type == "cpu", 64 if device.type == "cpu" else 256
    long = 0 if on_cpu else 3  # A step of many seconds needs no warming up.
    torch_alone: dict[str, Contender] = {"torch": partial(ours.python, ["-c", "import torch"])}
    fidelity: dict[str, Contender] = {"torch-fidelity": partial(peers.fidelity, scored)}
    table = {
        "stylegan2-256": Job(partial(ours.generation, ours.stylegan2, 256), rounds=7),
        "stylegan2-1024": Job(partial(ours.generation, ours.stylegan2, 1024), rounds=7),
        "styleswin-256": Job(partial(ours.generation, ours.styleswin, 256)),
        f"paper-step-{side}": Job(partial(ours.gan_step, "paper", side), rounds=long),
        f"fast-step-{side}": Job(partial(ours.gan_step, "fast", side), rounds=long or 1),
        "diffusion-step": Job(
            ours.diffusion_step,
            {
                "diffusers, LoRA": peers.lora_step,
                "the same, on every layer": partial(peers.lora_step, everywhere=True),
            },
            7,
        ),
        "diffusion-sampling": Job(
            ours.diffusion_sampling, {"diffusers, LoRA": peers.lora_sampling}
        ),
        "transformer-step-1": transformer(1),
        "transformer-step-4": transformer(4),
        "forward-1": forward(1),
        "forward-4": forward(4),
        "b-lpips": Job(ours.b_lpips, rounds=0, any_precision=False),
        "funit-step": Job(ours.funit_step, rounds=long),
        "funit-translation": Job(ours.funit_translation, rounds=7),
        "import": Job(
            partial(ours.python, ["-c", "from leftmod import wrap"]), torch_alone, 9, False, False
        ),
        "help": Job(
            partial(ours.python, ["-m", "leftmod", "--help"]), torch_alone, 3, False, False
        ),
    }
    if find_spec("torch_fidelity"):
        table["scoring"] = Job(partial(ours.scoring, scored), fidelity, 0, False, scored <= 1000)
    if not on_cpu:
        compiled = partial(ours.gan_step, "fast", side, compiled=True)
        table["fast-run-256"] = Job(ours.whole_run, rounds=0, counted=False)
        replayed = partial(ours.gan_step, "fast", side, graphs=True)
        table["fast-step-256-graphs"] = Job(replayed, counted=False)
        table["fast-step-256-compiled"] = Job(compiled, counted=False)
    return table


@cache
def seconds_per_operation(dtype: torch.dtype) -> float:
    return race({"dense": partial(dense_conv, dtype)}, 5)["dense"].seconds


def rows(name: str, job: Job, dtypes: list[torch.dtype]) -> list[list[str]]:
    own = {f"leftmod, {str(dtype).removeprefix('torch.')}": dtype for dtype in dtypes}
    contenders: dict[str, Contender] = {who: partial(job.work, own[who]) for who in own}
    count = operations(contenders[next(iter(own))]) if job.counted else 0
    results = race(contenders | job.peers, job.rounds, job.apart)
    best = min((results[peer].seconds for peer in job.peers), default=0)
    table = []
    for who, result in results.items():
        share = count * seconds_per_operation(own[who]) if count and who in own else 0
        table.append(
            [
                *(name, who, f"{result.seconds:.4g}", f"{result.first:.3g}"),
                "" if name in ("import", "help") or not job.apart else f"{result.peak / 1e9:.2f}",
                f"{share / result.seconds:.0%}" if share else "",
                f"{best / result.seconds:.3g}" if best else "",
            ]
        )
    return table


@click.command(help=__doc__)
@click.option("--job", "names", multiple=True, help="Time only this job. May be repeated.")
@click.option("--peers", "module", help="A module with more peers.")
@click.option("--scored", default=500, show_default=True, help="Pictures in the scoring job.")
def main(names: tuple[str, ...], module: str | None, scored: int) -> None:
    device = best_device()
    table = jobs(device, scored)
    if unknown := set(names) - table.keys():
        raise click.UsageError(f"No job {min(unknown)} here. Choose {', '.join(table)}.")
    more = importlib.import_module(module).PEERS if module else {}
    # A GPU's float32 is no one's default, and would double the run.
    dtypes = [*dict.fromkeys([torch.float32] * (device.type == "cpu") + [fastest_dtype(device)])]
    click.echo(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    click.echo("| Job | Who | Seconds | First round | Peak GB | Of dense | Speed over best peer |")
    click.echo("| --- " * 7 + "|")
    failed = False
    for name in names or table:
        job = table[name]
        job.peers = job.peers | more.get(name, {})
        try:
            for row in rows(name, job, dtypes if job.any_precision else [torch.float32]):
                click.echo(f"| {' | '.join(row)} |")
        except (OSError, ImportError, RuntimeError) as error:  # Such as a download, when offline.
            click.echo(f"| {name} | Failed: {str(error).splitlines()[0]} |")
            failed = True
    if "scoring" not in table:
        click.echo('\nScoring was not timed: pip install "leftmod[fid]"')
    if torch.bfloat16 not in dtypes:
        click.echo("\nbfloat16 was not timed: this device is faster in float32.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
