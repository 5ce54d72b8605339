import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import funit
import leftmod
from funit.losses import terms
from funit.recipes import Adversarial
from funit.settings import FunitSettings
from funit.training import build
from leftmod.images import to_float
from leftmod.utils.seeding import seeded
from tests.helpers import assert_same, on_two_processes, run_funit, write_classes
from tests.toy import interrupted_at
from tests.workers import FUNIT_RUN

CONFIGS = Path(__file__).parents[1] / "examples/launch"
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in FUNIT_RUN.items()]


def weights(*networks):
    return torch.cat([p.detach().flatten() for network in networks for p in network.parameters()])


def start():
    with seeded(0):
        return weights(*build(FunitSettings(**FUNIT_RUN), 3))


def saved(folder):
    return weights(funit.load(folder), funit.load_discriminator(folder))


@pytest.fixture(scope="module")
def assert_as_one_process(classes, tmp_path_factory):
    """Checks that a run's weights moved as one process moves them.

    RMSprop takes a full step on a gradient that is only rounding, hence a hundredth of the way.
    """
    funit.train(classes, folder := tmp_path_factory.mktemp("one"), **FUNIT_RUN)

    def check(other):
        assert (saved(other) - saved(folder)).norm() < 0.01 * (saved(folder) - start()).norm()

    return check


def test_the_gradients_do_not_depend_on_the_split():
    """RMSprop would hide a wrong scale, such as that of the official penalty."""
    networks = build(FunitSettings(**FUNIT_RUN), 3)
    batch = *torch.rand(2, 5, 3, 16, 16), *torch.randint(3, (2, 5))

    def gradients(part):
        both = terms(*networks, *(each[part] for each in batch))
        return {
            name: torch.autograd.grad(
                term, [*network.parameters()], retain_graph=True, materialize_grads=True
            )
            for network, own in zip(networks, both, strict=True)
            for name, term in own.items()
        }

    first, second = gradients(slice(2)), gradients(slice(2, 5))
    for name, whole in gradients(slice(5)).items():
        whole, a, b = (
            torch.cat([*map(torch.flatten, g)]) for g in (whole, first[name], second[name])
        )
        assert (0.4 * a + 0.6 * b - whole).norm() < 1e-4 * whole.norm(), name


def test_accumulation_and_workers_change_nothing(classes, assert_as_one_process):
    with interrupted_at(2):
        funit.train(classes, "split", accumulate=2, **FUNIT_RUN)
    funit.train(classes, "split", accumulate=3, workers=1, **FUNIT_RUN)
    assert_as_one_process("split")


def test_two_processes_equal_one_and_resume_exactly(classes, tmp_path, assert_as_one_process):
    on_two_processes("train_funit_and_resume", tmp_path, classes)
    assert_as_one_process(tmp_path / "rank0/whole")


def test_two_machines_on_loopback_equal_one_process(classes, assert_as_one_process):
    """They also take up a checkpoint that only the first one has."""
    with interrupted_at(3):
        funit.train(classes, "machine0", **FUNIT_RUN)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"]
    launch += [f"--config_file={CONFIGS / 'two-machines.yaml'}", "--main_process_ip=127.0.0.1"]
    job = [f"--main_process_port={port}", "-m", "funit", "train", f"--data={classes}", *FLAGS]
    machines = [
        subprocess.Popen(
            [*launch, f"--machine_rank={rank}", *job, f"--out=machine{rank}", "--json"],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        (first, log), (second, _) = (machine.communicate(timeout=180) for machine in machines)
    finally:
        for machine in machines:
            machine.terminate()
    assert [machine.returncode for machine in machines] == [0, 0], log
    assert "from step 2 of 4" in log
    assert (json.loads(first)["model"], second) == ("machine0", "")
    assert_as_one_process("machine0")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_resumes_exactly(classes, precision):
    options = FUNIT_RUN | {"precision": precision, "batch_size": 2}
    funit.train(classes, "whole", **options)
    with interrupted_at(2):
        funit.train(classes, "broken", **options)
    funit.train(classes, "broken", **options)
    assert_same(saved("broken"), saved("whole"))
    assert (saved("whole") - start()).abs().mean() > 1e-3


def test_a_model_is_not_replaced_and_other_pictures_are_not_mixed_in(tmp_path):
    data = write_classes(tmp_path / "data", "ab")
    command = ["train", "--data", data, *FLAGS, "--out"]
    assert run_funit(*command, "done").exit_code == 0
    assert funit.load_discriminator("done").config.classes == 2
    assert "done holds a model" in run_funit(*command, "done").output
    with pytest.raises(ValueError, match=r"FUNIT translator\. Open it with funit\.load"):
        leftmod.load_generator("done")
    with interrupted_at(2):
        funit.train(data, "half", **FUNIT_RUN)
    write_classes(data, "c")
    assert "holds another run: images was" in run_funit(*command, "half").output


@pytest.mark.parametrize(
    "options",
    [
        {"paired": True, "learning_rate": 0.002},
        {"preset": "small", "learning_rate": 0.001},
        {"learning_rate": 0.004},
    ],
)
def test_training_learns_to_take_the_shots_colour(classes, options):
    translator = funit.train(classes, "model", size=16, width=4, steps=80, **options)
    a, b = (to_float(leftmod.load_images(classes / name, 16)) for name in "ab")
    with torch.no_grad():
        assert (translator(a, b) - b).abs().mean() < (a - b).abs().mean() / 2


def test_the_preset_is_the_papers_and_a_flag_overrides_it():
    settings = FunitSettings(preset="paper", feature_weight=0)
    assert (settings.batch_size, settings.penalty_weight, settings.feature_weight) == (
        64,
        10 / 64,
        0,
    )
    with torch.device("meta"):
        translator, discriminator = build(settings, 119)
    assert translator.config == type(translator.config)()
    assert discriminator.config == type(discriminator.config)(119)
    with pytest.raises(ValueError, match="Leave --feature-weight out"):
        FunitSettings(paired=True, feature_weight=2)


def test_more_steps_extend_a_finished_run_and_the_earlier_model_is_kept(classes, monkeypatch):
    whole = funit.train(classes, "whole", **FUNIT_RUN | {"steps": 6})
    short = funit.train(classes, "out", **FUNIT_RUN | {"steps": 4})
    taken, step = [], Adversarial.step
    monkeypatch.setattr(Adversarial, "step", lambda *a: taken.append(a[1].index) or step(*a))
    funit.train(classes, "out", **FUNIT_RUN | {"steps": 6})
    assert taken == [4, 5]
    assert_same(weights(funit.load("out")), weights(whole))
    assert_same(weights(funit.load("out/run/model-4")), weights(short))
    with pytest.raises(FileExistsError, match="holds a model"):
        funit.train(classes, "out", **FUNIT_RUN | {"steps": 5})
    with pytest.raises(ValueError, match="seed was 0"):
        funit.train(classes, "out", **FUNIT_RUN | {"steps": 7, "seed": 1})


def test_a_run_starts_from_a_translator_of_other_classes(classes):
    first, data = funit.train(classes, "first", **FUNIT_RUN), write_classes(Path("two"), "xy")
    still = ["train", "--data", data, "--steps", 1, "--batch-size", 2, "--learning-rate", 0]
    for start, out in {"first": "second", "avatars": "third"}.items():
        assert run_funit(*still, "--from", start, "--out", out).exit_code == 0
        assert_same(weights(funit.load(out)), weights(funit.load(start)))
    old, new = map(funit.load_discriminator, ("first", "second"))
    assert_same(weights(new.blocks), weights(old.blocks))
    assert (new.config.classes, funit.load("second").config) == (2, first.config)
    assert "Leave --width out" in run_funit(*still, "--from=first", "--width=4", "--out=x").stderr
