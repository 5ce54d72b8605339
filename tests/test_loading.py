import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import leftmod
from leftmod.formats.rosinality import discriminator_key, generator_key
from tests.helpers import assert_same, tiny_discriminator, tiny_generator


@pytest.fixture
def state(generator):
    return {generator_key(key): tensor for key, tensor in generator.state_dict().items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: state,
        lambda state: {"g": state},
        lambda state: {"g": {}, "g_ema": {f"module.{k}": v.double() for k, v in state.items()}},
    ],
)
def test_a_checkpoint_opens_under_any_name_and_at_any_width(generator, z, state, pack):
    torch.save(pack(state), "base.safetensors.bak")
    loaded = leftmod.load_generator("base.safetensors.bak")
    assert (loaded.resolution, loaded.z_dim, loaded.training) == (16, 8, False)
    assert_same(loaded(z), generator(z))


def test_a_checkpoint_without_noise_maps_gives_the_same_images_each_time(z, state):
    torch.save({key: value for key, value in state.items() if "noises" not in key}, "base.pt")
    assert_same(leftmod.load_generator("base.pt")(z), leftmod.load_generator("base.pt")(z))


def test_any_missing_weight_is_named(state):
    for missing in (key for key in state if "noises" not in key):
        torch.save({key: value for key, value in state.items() if key != missing}, "base.pt")
        with pytest.raises(ValueError, match=f"lacks the weight {missing}"):
            leftmod.load_generator("base.pt")


def test_a_weight_of_the_wrong_shape_is_named(state):
    torch.save(state | {"convs.1.conv.weight": torch.zeros(1, 10, 10, 5, 5)}, "base.pt")
    with pytest.raises(ValueError, match=r"convs\.1\.conv\.weight"):
        leftmod.load_generator("base.pt")


def test_the_discriminator_opens_or_is_said_to_be_absent(state):
    discriminator, images = tiny_discriminator(), torch.randn(5, 3, 16, 16)
    theirs = {discriminator_key(key): value for key, value in discriminator.state_dict().items()}
    torch.save({"g_ema": state, "d": theirs}, "both.pt")
    assert_same(leftmod.load_discriminator("both.pt")(images), discriminator(images))
    torch.save({"g_ema": state}, "alone.pt")
    with pytest.raises(ValueError, match=r"alone\.pt holds no discriminator"):
        leftmod.load_discriminator("alone.pt")


def test_a_pickle_that_names_code_is_refused_and_not_run(state):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"g_ema": state, "args": Trap()}, "base.pt")
    with pytest.raises(ValueError, match="never run"):
        leftmod.load_generator("base.pt")
    assert not Path("ran").exists()


def test_other_things_are_refused_for_what_they_are(generator):
    Path("notes.pt").write_text("hello")
    torch.save({"synthesis.L0_36_512.weight": torch.zeros(1)}, "other.pt")
    leftmod.save_adapter(leftmod.wrap(generator), "adapter")
    for source, message in {
        "nowhere": "no base 'nowhere'.*portraits",
        "notes.pt": "not a PyTorch checkpoint",
        "other.pt": "holds StyleGAN3",
        "adapter": "an adapter, not a base",
        "adapter/adapter_model.safetensors": "an adapter, not a base",
        ".": "not a base",
    }.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            leftmod.load_generator(source)


def test_a_folder_opens_whole_or_not_at_all(base, z):
    assert_same(leftmod.load_generator(base)(z), tiny_generator()(z))
    weights = Path(shutil.copytree(base, "copy"), "generator.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"generator\.safetensors"):
        leftmod.load_generator("copy")


def test_a_checkpoint_opens_as_safetensors_and_in_torchs_old_format(generator, z, state):
    safetensors.torch.save_file(state, "new")
    torch.save(state, "old", _use_new_zipfile_serialization=False)
    for name in ("new", "old"):
        assert_same(leftmod.load_generator(name)(z), generator(z))


def test_a_forks_class_conditional_checkpoint_is_refused(state):
    state["style.1.weight"] = state["style.1.weight"].repeat(1, 2)
    torch.save({"g_ema": state}, "fork.pt")
    with pytest.raises(ValueError, match="class-conditional"):
        leftmod.load_generator("fork.pt")
