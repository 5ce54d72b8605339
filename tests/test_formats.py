"""What a release wrote must keep opening. `formats/1` was made with the settings below."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import funit
import leftmod
from leftmod.utils.digest import digest
from tests.helpers import assert_same, tiny_generator

OLD = Path(__file__).parent / "formats" / "1"
RUN = {"data": OLD / "shots", "base": OLD / "base", "steps": 4, "checkpoint_every": 2}


def drawn():
    return safetensors.torch.load_file(OLD / "images.safetensors")["images"]


def test_an_old_adapter_on_an_old_base_draws_what_it_drew():
    generator = leftmod.load_adapter(leftmod.load_generator(OLD / "base"), OLD / "adapter")
    torch.testing.assert_close(leftmod.generate(generator, [0], dtype=torch.float32), drawn())


def test_an_adapter_of_format_2_draws_what_it_drew():
    generator = leftmod.load_adapter(leftmod.load_generator(OLD / "base"), OLD.parent / "2/adapter")
    torch.testing.assert_close(leftmod.generate(generator, [0], dtype=torch.float32), drawn())


def test_an_old_pickle_of_a_whole_model_keeps_its_tasks():
    generator = torch.load(OLD / "wrapped.pt", weights_only=False)
    assert leftmod.list_adapters(generator) == ["first", "second"]
    for task in ("first", None, "second"):
        leftmod.set_adapter(generator, task)
    torch.testing.assert_close(leftmod.generate(generator, [0], dtype=torch.float32), drawn())


def test_an_old_checkpoints_adapter_is_recovered_whole(caplog):
    Path("adapters/_runs/old").mkdir(parents=True)
    shutil.copy(OLD / "checkpoint.pt", "adapters/_runs/old")
    with pytest.raises(ValueError, match="holds another run"):
        leftmod.train("old", OLD / "shots", tiny_generator(seed=5, widths=(4, 4)), steps=4)
    leftmod.train("old", **RUN)
    assert "held 2 steps" in caplog.text
    kept = Path("adapters/_runs/old/recovered")
    assert (kept / "checkpoint.pt").read_bytes() == (OLD / "checkpoint.pt").read_bytes()

    model = leftmod.load_adapter(leftmod.load_generator(OLD / "base"), kept, trainable=True)
    recovered = {n: p.detach() for n, p in model.named_parameters() if p.requires_grad}
    saved = torch.load(OLD / "checkpoint.pt")["tensors"]
    # The checkpoint names its factors, and holds their averages in the same order.
    names = [n for n in saved if n.startswith("generator.") and ".active." in n and "unit" not in n]
    averages = {n.removeprefix("generator."): saved[f"average.{i}"] for i, n in enumerate(names)}
    assert_same(recovered, averages)


def test_an_old_funit_checkpoint_resumes_to_the_translator_that_it_gave(capsys):
    Path("model/run").mkdir(parents=True)
    shutil.copy(OLD / "funit/checkpoint.pt", "model/run")
    run = {"size": 16, "width": 1, "steps": 4, "batch_size": 2, "precision": "fp32"}
    translator = funit.train(OLD / "funit/classes", "model", **run).cpu()
    assert "from step 2 of 4" in capsys.readouterr().err
    image = torch.linspace(-1, 1, 768).view(1, 3, 16, 16)
    expected = safetensors.torch.load_file(OLD / "funit/images.safetensors")["images"]
    torch.testing.assert_close(translator(image, image.flip(1)), expected, atol=2e-3, rtol=0)


def test_the_built_in_base_is_the_one_that_adapters_were_trained_on():
    state = leftmod.load_generator("portraits").state_dict()
    assert digest(*state.values()) == "875edffb989bd6c47c0c6fffcd62e7b4"
