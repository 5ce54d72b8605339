"""Kills, Ctrl-C and a full disk, at random moments of training, saving and pulling.

python -m tests.faults --rounds 200 --fault kill
"""

import collections
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import click
import pytest
import torch

import leftmod
from leftmod.recipes.few_shot.fast import Fast
from leftmod.store.adapter import Adapter
from tests.helpers import learned, tiny_discriminator, tiny_generator, write_pictures
from tests.hub_server import Hub, point_client_at

STEPS, INTERVAL = 12, 3
FAULTS = ("kill", "ctrl-c", "full")
processes = multiprocessing.get_context("forkserver")
HEAVY = ["leftmod.jobs.train", "leftmod.jobs.share", "torch._dynamo", "torch.utils.tensorboard"]
HEAVY += ["diffusers.models.unets", "diffusers.models.autoencoders"]
processes.set_forkserver_preload(["tests.faults", *HEAVY])


def train(home, progress):
    step = Fast.step

    def noting(recipe, current):
        progress.value = current.index  # The steps before it are done.
        step(recipe, current)

    Fast.step = noting
    options = {"steps": STEPS, "checkpoint_every": INTERVAL, "overwrite": True}
    critic = tiny_discriminator()
    leftmod.train(
        "t", home / "shots", tiny_generator(), discriminator=critic, store=home / "store", **options
    )


def save(home, progress):
    model = leftmod.load_adapter(tiny_generator(), home / "new")
    for _ in range(10):
        leftmod.AdapterStore(home / "store").save(model, "t", overwrite=True)


def pull(home, progress):
    leftmod.pull("me/t", store=home / "store", overwrite=True)


def child(job, home, url, progress, started):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    point_client_at(url, home, pytest.MonkeyPatch())
    sys.stderr = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    started.set()
    try:
        job(home, progress)
    except OSError:  # What the commands show as one line.
        sys.exit(3)


class Trial:
    """One job that replaces the task `t`, in a store that holds another task too."""

    def __init__(self, job, home, url):
        self.job, self.home, self.url = job, home, url
        self.store = leftmod.AdapterStore(home / "store")
        torch.manual_seed(0)  # The trials share the store.
        self.old = Adapter.of(learned(tiny_generator(), "t"), "t")
        self.store.add(self.old, "other", overwrite=True)
        self.checkpoint = self.store.run_folder("t") / "checkpoint.pt"
        self.begin()
        self.seconds = self.run(None, 0)[2]
        self.new = self.stored("t")
        assert self.new != self.old.config.checksum

    def begin(self):
        self.store.add(self.old, "t", overwrite=True)
        shutil.rmtree(self.home / "cache", ignore_errors=True)

    def stored(self, task):
        return Adapter.of(self.store.load(tiny_generator(), task), task).config.checksum

    def run(self, fault, delay, room=0):
        progress, started = processes.RawValue("i", 0), processes.Event()
        arguments = (self.job, self.home, self.url, progress, started)
        process = processes.Process(target=child, args=arguments)
        process.start()
        assert started.wait(120)
        start = time.monotonic()
        if fault:
            time.sleep(delay)
            try:
                if fault == "full":  # From now on, no file can grow past `room` bytes.
                    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
                else:
                    os.kill(process.pid, signal.SIGKILL if fault == "kill" else signal.SIGINT)
            except ProcessLookupError:
                pass
        process.join(60)
        code = process.exitcode
        process.kill()
        assert code is not None, f"{self.job.__name__} hangs after {fault}"
        assert code in (0, 3) or fault in ("kill", "ctrl-c"), f"{fault} gave the code {code}"
        assert code == 0 or fault
        return code, progress.value, time.monotonic() - start

    def suffer(self, fault, rng):
        """Return whether the fault came in time to stop the job."""
        self.begin()
        code, done, _ = self.run(fault, rng.uniform(0, self.seconds), rng.choice([0, 100, 5000]))
        assert self.stored("other") == self.old.config.checksum
        assert self.stored("t") in ([self.old.config.checksum, self.new] if code else [self.new])
        if self.stored("t") != self.new:
            saved = torch.load(self.checkpoint)["steps_done"] if self.checkpoint.exists() else 0
            assert done - saved <= INTERVAL
        if code:  # The same command finishes the job, with the result of an unbroken one.
            self.run(None, 0)
            assert self.stored("t") == self.new
            assert not [*self.store.folder("t").glob(".*")]
        return code != 0


def suffer(rounds, faults, seed=0):
    """Go on until `rounds` faults have stopped a job, and return their counts."""
    rng, counts, hub = random.Random(seed), collections.Counter(), Hub()
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        home, new = Path(scratch), learned(tiny_generator(), "t", rank=2)
        point_client_at(hub.url, home, patch)
        write_pictures(home / "shots", 4)
        leftmod.save_adapter(new, home / "new")
        leftmod.push_to_hub(new, "me/t")
        trials = [Trial(job, home, hub.url) for job in (train, save, pull)]
        while (done := counts.total()) < rounds:
            trial, fault = trials[done % 3], faults[done // 3 % len(faults)]
            counts[trial.job.__name__, fault] += trial.suffer(fault, rng)
    hub.shutdown()
    return counts


@click.command(help=__doc__)
@click.option("--rounds", default=200, show_default=True)
@click.option("--fault", "faults", type=click.Choice(FAULTS), multiple=True, default=FAULTS)
@click.option("--seed", default=0, show_default=True)
def main(rounds, faults, seed):
    from tests.faults import suffer  # Under the name by which its processes know it.

    print(f"Nothing was lost: {dict(suffer(rounds, faults, seed))}")


if __name__ == "__main__":
    main()
