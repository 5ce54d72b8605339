"""A store under kills and under other processes."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import leftmod
from leftmod.store.adapter import Adapter
from tests.helpers import assert_same, trainable

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
DISK_CALLS = {"mkdir", "open", "write", "fsync", "replace", "unlink", "flock", "close"}


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 3)


def version(rank):
    model = leftmod.wrap(layer(), rank, task="t")
    trainable(model)[0].data += rank
    return Adapter.of(model, "t", {"version": rank})


def stored_version(store):
    """Return the version in the store, having checked that all of it is that version."""
    model = store.load(layer(), "t")
    adapter = Adapter.of(model, "t")
    assert_same(adapter.factors, version(adapter.config.rank).factors)
    assert adapter.config.training == {"version": adapter.config.rank}
    return adapter.config.rank


def forked(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def killed_at(moment, action):
    """Run `action`, and die just before or after the given one of its calls to the disk."""
    calls = itertools.count()

    def watch(frame, event, function):
        if event.startswith("c_") and function.__name__ in DISK_CALLS and next(calls) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    action()


@pytest.mark.parametrize("replacing", [True, False])
def test_a_kill_at_any_moment_of_a_save_leaves_the_old_or_the_new(replacing):
    store, old, new, seen = leftmod.AdapterStore("store"), version(1), version(2), []
    for moment in itertools.count():
        if replacing:
            store.add(old, "t", overwrite=True, origin="/old/Linear")
            assert len(list(store.folder("t").iterdir())) == 2  # It cleared up after the kill.
        else:
            shutil.rmtree("store", ignore_errors=True)
        process = forked(killed_at, moment, lambda: store.add(new, "t", True, "/new/Other"))
        process.join()
        seen.append(stored_version(store) if store.tasks() else 0)
        if seen[-1]:
            assert store.config("t").rank == seen[-1]
        if seen[-1] == 1:
            assert store.base_of("t") == "/old/Linear"
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert seen == sorted(seen)
    assert set(seen) == {int(replacing), 2}
    assert len(seen) > 30


def test_of_two_processes_that_save_one_name_only_one_wins():
    store, barrier = leftmod.AdapterStore("store"), multiprocessing.get_context("fork").Barrier(2)

    def race(adapter):
        for index in range(30):
            barrier.wait()
            with suppress(FileExistsError):
                store.add(adapter, f"{index}", overwrite=False)
                Path(f"won {index} {adapter.config.rank}").touch()

    for process in [forked(race, version(rank)) for rank in (1, 2)]:
        process.join()
    winners = sorted(path.name for path in Path().glob("won *"))
    assert winners == sorted(f"won {task} {store.config(task).rank}" for task in store.tasks())
    assert len(winners) == 30


def test_a_reader_always_sees_a_whole_adapter_while_others_write():
    store = leftmod.AdapterStore("store")
    store.add(version(1), "t", overwrite=False)

    def write(adapter):
        for _ in range(100):
            store.add(adapter, "t", overwrite=True)

    writers, seen = [forked(write, version(rank)) for rank in (2, 3)], set()
    while any(writer.is_alive() for writer in writers):
        seen.add(stored_version(store))
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert seen | {stored_version(store)} <= {1, 2, 3}


def test_a_task_in_training_is_neither_trained_again_nor_removed(base, shots):
    store = leftmod.AdapterStore("adapters")
    store.add(version(1), "t", overwrite=False)
    with store.training("t"):
        with pytest.raises(OSError, match="Another process is training 't'"):
            leftmod.train("t", shots, base, steps=1, overwrite=True)
        with pytest.raises(OSError, match="Another process is training 't'"):
            store.delete("t")
    assert stored_version(store) == 1
