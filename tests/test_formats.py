"""What a release wrote must keep opening. `formats/1` was made with the settings below."""

import shutil
from pathlib import Path

import safetensors.torch
import torch

import leftmod
from leftmod.digest import digest
from leftmod.recipes.fast import MOMENTUM
from leftmod.training import fit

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


def test_an_old_checkpoint_resumes_with_its_twins_and_the_recipes_momentum(capsys, monkeypatch):
    Path("adapters/_runs/old").mkdir(parents=True)
    shutil.copy(OLD / "checkpoint.pt", "adapters/_runs/old")
    seen = {}

    def watched(recipe, *arguments):
        seen["styles"] = recipe.twins.styles.clone()
        fit(recipe, *arguments)
        seen["betas"] = recipe.optimizers[0].param_groups[0]["betas"]

    monkeypatch.setattr("leftmod.few_shot.fit", watched)
    leftmod.train("old", **RUN)
    assert "from step 2 of 4" in capsys.readouterr().err
    assert seen["betas"][0] == MOMENTUM
    if not seen["styles"].is_cuda:  # The seed pairs each shot with the same twin as it did then.
        saved = torch.load(OLD / "checkpoint.pt")["tensors"]["twins.styles"]
        torch.testing.assert_close(seen["styles"], saved)


def test_the_built_in_base_is_the_one_that_adapters_were_trained_on():
    state = leftmod.load_generator("portraits").state_dict()
    assert digest(*state.values()) == "875edffb989bd6c47c0c6fffcd62e7b4"
