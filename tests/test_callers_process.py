"""A library call leaves the caller's process as it found it, and uses few private APIs."""

import ctypes
import re
import threading
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import leftmod
from leftmod.utils import private
from tests.helpers import assert_same, run

ROOT = Path(__file__).parents[1]


@pytest.fixture
def no_accelerator():
    def reset():
        AcceleratorState._reset_state(True)
        GradientState._reset_state()

    reset()
    yield
    reset()


def test_training_leaves_accelerates_state_as_it_was(base, shots, no_accelerator):
    leftmod.train("first", shots, base, steps=1)
    assert not private.accelerate_state()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4, mixed_precision="bf16")
    before = dict(private.accelerate_state())
    assert before["device"] == PartialState().device
    leftmod.train("second", shots, base, steps=1)
    assert (accelerator.gradient_accumulation_steps, accelerator.mixed_precision) == (4, "bf16")
    assert private.accelerate_state() == before


def test_only_a_command_sets_the_allocator(base, shots, monkeypatch):
    calls, library = [], ctypes.CDLL

    class Watched(library):
        def mallopt(self, *setting):
            calls.append(setting)

    monkeypatch.setattr(ctypes, "CDLL", Watched)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", ""))
    leftmod.generate(leftmod.train("t", shots, base, steps=1), [0])
    assert not calls
    run("list")
    assert calls


@pytest.mark.parametrize("recipe", ["fast", "styles"])
def test_a_run_and_a_thread_that_draws_numbers_do_not_disturb_each_other(base, shots, recipe):
    def trained(task):
        return leftmod.adapter_state_dict(leftmod.train(task, shots, base, steps=3, recipe=recipe))

    def draw():
        while not done.wait(0.001):
            drawn.append(torch.rand(1))

    expected, done, drawn = trained("alone"), threading.Event(), []
    torch.manual_seed(7)
    (thread := threading.Thread(target=draw)).start()
    try:
        assert_same(trained("beside"), expected)
    finally:
        done.set()
        thread.join()
    torch.manual_seed(7)
    assert drawn and drawn == [torch.rand(1) for _ in drawn]


def test_private_apis_are_called_from_one_module():
    pattern = re.compile(
        r"""(?<!")\b(torch|forward_ad|accelerate|\w+Parallel)(\.\w+)*\._[a-zA-Z]"""
    )
    sources = [*ROOT.glob("leftmod/**/*.py"), *ROOT.glob("funit/**/*.py")]
    assert [path.name for path in sources if pattern.search(path.read_text())] == ["private.py"]


def test_is_eager_knows_each_way_of_tracing():
    seen, x = [], torch.ones(2)

    def note(x):
        seen.append(private.is_eager())
        return x + 1

    note(x)
    torch.vmap(note)(x)
    torch.compile(note, backend="eager", fullgraph=True)(x)
    for context in (FlopCounterMode(display=False), forward_ad.dual_level()):
        with context:
            note(x)
    assert seen == [True] + [False] * 4


def test_writes_are_counted_and_many_tensors_move_at_once():
    x = torch.zeros(2)
    before = private.writes_to(x)
    private.lerp_all([x], [torch.ones(2)], 0.25)
    assert x.tolist() == [0.25] * 2 and private.writes_to(x) > before
    with torch.inference_mode():
        assert private.writes_to(torch.ones(1)) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_regions_notes_reach_its_recomputation(reentrant):
    seen = []

    def region(x):
        running, recomputing = private.checkpointed_regions()
        for notes in running:
            notes["said"] = "hello"
        seen.append(recomputing)
        return x.sin()

    checkpoint(region, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert seen == [[], [{"said": "hello"}]]
    assert private.checkpointed_regions() == ([], [])


def test_a_batched_gradient_is_told_from_a_plain_one():
    x, seen = torch.ones(2, requires_grad=True), []
    (y := 2 * x).register_hook(lambda gradient: seen.append(private.is_batched(gradient)))
    torch.autograd.grad(y, x, x, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]
