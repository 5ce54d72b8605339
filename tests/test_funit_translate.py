import json
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

import funit
import leftmod
from funit.builtin import CONTENT, LOOKS, MODELS
from funit.networks.layers import UpConv, channels_last, normalised
from leftmod.formats.folder import save_base
from leftmod.images import read_images, to_float, to_levels
from tests.helpers import assert_same, run, run_funit, tiny_translator, write_pictures


@pytest.fixture
def model(tmp_path):
    save_base(tmp_path / "tiny", tiny_translator(), None, {}, "funit")
    return tmp_path / "tiny"


@given(height=st.integers(2, 7), width=st.integers(2, 7))
def test_the_folded_upsampling_is_the_plain_one_at_the_borders_too(height, width):
    layer, x = UpConv(3, 2), torch.randn(2, 3, height, width, requires_grad=True)
    plain = F.conv2d(F.pad(F.interpolate(x, scale_factor=2), (2,) * 4, "reflect"), layer.weight)
    pull = torch.randn_like(plain)
    ours, theirs = (
        (y, *torch.autograd.grad(y, [x, layer.weight], pull)) for y in (layer(x), plain)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@given(height=st.integers(1, 40), width=st.integers(1, 40), k=st.integers(1, 4))
@torch.no_grad()
def test_any_size_comes_back_and_a_batch_changes_nothing(height, width, k):
    translator = tiny_translator()
    content, shots = torch.randn(3, 3, height, width), torch.randn(k, 3, width, height)
    together = translator(content, shots)
    assert together.shape == content.shape
    torch.testing.assert_close(translator(content[1:2], shots), together[1:2], atol=2e-3, rtol=0)


@pytest.mark.parametrize("side", [16, 128])
def test_a_flat_picture_is_normalised_exactly(side):
    x = channels_last(2 + 0.03 * torch.randn(1, 8, side, side))
    torch.testing.assert_close(
        normalised(x), F.instance_norm(x.double()).float(), atol=1e-3, rtol=0
    )


def test_tensors_of_the_wrong_kind_are_explained():
    images = torch.zeros(2, 3, 16, 16)
    with pytest.raises(ValueError, match=r"class images must be \[n, 3, h, w\]"):
        tiny_translator()(images, images[0])
    with pytest.raises(ValueError, match=r"floats in \[-1, 1\]"):
        tiny_translator()(images.byte(), images)


def test_many_inputs_keep_their_shapes_and_their_own_files(model, shots, tmp_path):
    folder = write_pictures(tmp_path / "in", 2)
    Image.new("RGB", (300, 100)).save(folder / "00000.jpg")
    Image.new("L", (50, 70)).save("00000-2.png")
    command = ["translate", folder, "00000-2.png", "--like", shots, "--model", model, "--out"]
    result = json.loads(run_funit(*command, "out", "--json").output)
    assert {Path(path).name: Image.open(path).size for path in result["images"]} == {
        "00000.png": (48, 16),
        "00000-3.png": (16, 16),
        "00001.png": (16, 16),
        "00000-2.png": (16, 22),
    }
    content, like = (to_float(leftmod.load_images(each, 16)) for each in (folder, shots))
    expected = to_levels(tiny_translator()(content[2:], like))[0].permute(1, 2, 0).int()
    assert np.abs(np.asarray(Image.open("out/00001.png")) - expected.numpy()).mean() < 2
    assert "exists" in run_funit(*command, "out").output
    assert "would replace the input" in run_funit(*command, folder, "--overwrite").output


def test_an_interpolation_ends_on_the_two_translations(model, classes):
    a, b, c = (classes / name for name in "abc")
    translator, options = tiny_translator(), {"dtype": torch.float32}
    first, *_ = funit.interpolate(translator, a, b, c, 3, **options)
    ends = [next(funit.translate(translator, a, like, **options)) for like in (b, c)]
    torch.testing.assert_close(first[::2], torch.stack(ends), atol=1e-4, rtol=0)
    assert not torch.allclose(first[1], first[0], atol=1e-3)
    run_funit("interpolate", a, "--like", b, "--like", c, "--model", model, "--steps", 5)
    assert Image.open("interpolation.png").size == (5 * 16, 6 * 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--like", "nowhere"], "or a built-in look: afro"),
        (["missing.png", "--like", "afro"], "missing.png does not exist"),
        (["--like", "afro", "--model", "nowhere"], "There is no translator 'nowhere'"),
        (["--like", "afro", "--model", leftmod.builtin.BASES["portraits"]], "not a FUNIT"),
        (["--like", "afro", "--size", 10**6], "size must be 1 to"),
        ([], "Pass --like"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    result = run_funit("translate", *arguments, "--out", "out")
    assert (result.exit_code, message in result.output) == (1, True)
    assert not Path("out").exists()


def test_help_does_not_load_torch():
    code = "import sys, funit.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_built_in_translator_keeps_the_pose_and_takes_an_unseen_look():
    assert sum(path.stat().st_size for path in MODELS["avatars"].iterdir()) <= 10**7
    # Some poses occur in two looks, and there the true translation is known.
    paths = [path for look in LOOKS if look != "martian" for path in LOOKS[look].iterdir()]
    pairs = [(a, b) for a, b in permutations([*CONTENT.iterdir(), *paths], 2) if a.name == b.name]
    pairs = [(a, b) for a, b in pairs if b.parent != CONTENT]
    assert len(pairs) >= 3
    for content, truth in pairs:
        like = [path for path in truth.parent.iterdir() if path != truth]
        (drawn,) = funit.translate(funit.load(), content, like)
        gaps = (to_float(read_images([truth, content, *like], 64)) - drawn).abs().mean((1, 2, 3))
        assert gaps.argmin() == 0
        assert gaps[0] < gaps[1] / 3


def test_sharpening_learns_a_class_and_leaves_the_base_alone():
    like = LOOKS["martian"]
    before = torch.stack([*funit.translate(funit.load(), CONTENT, like)])
    assert run_funit("sharpen", "--task", "m", "--like", "martian", "--steps", 60).exit_code == 0
    assert "already exists" in run_funit("sharpen", "--task", "m", "--like", like).output
    assert run_funit("translate", "--task", "m", "--out", "out").exit_code == 0
    after, real = (to_float(leftmod.load_images(each, 64)) for each in ("out", like))
    greens = [
        (images[:, 1] - images[:, 0] > 0.2).float().mean() for images in (before, after, real)
    ]
    assert greens[0] < greens[2] / 10 < greens[2] / 2 < greens[1] < greens[2] * 1.5
    assert "funit translate --task" in run("generate", "--task", "m", "--out", "other").output
    translator = leftmod.AdapterStore().load(funit.load(), "m")
    with leftmod.disable_adapter(translator):
        assert_same(torch.stack([*funit.translate(translator, CONTENT, like)]), before)


def test_a_translator_and_its_adapter_come_back_from_the_hub(hub, model, shots):
    def drawn(translator):
        return list(funit.translate(translator, "picture.png", "shots"))

    def from_card(repo):
        card = ModelCard(hub.repos[repo].files()["README.md"].decode())
        exec(card.text.split("```")[1].removeprefix("python"), scope := {})
        return scope["images"]

    Path("shots").symlink_to(shots)
    Path("picture.png").symlink_to(shots / "00000.png")
    assert run_funit("push", model, "me/tiny").exit_code == 0
    assert hub.repos["me/tiny"].private
    assert_same(from_card("me/tiny"), drawn(tiny_translator()))
    with pytest.raises(ValueError, match="Pass --content"):
        funit.sharpen("t", shots, "me/tiny")
    sharpened = funit.sharpen("t", shots, "me/tiny", content=shots, steps=3)
    assert run_funit("push", "me/tiny", "me/sharp", "--task", "t").exit_code == 0
    assert_same(from_card("me/sharp"), drawn(sharpened))
    assert not torch.equal(drawn(sharpened)[0], drawn(tiny_translator())[0])


def test_sharpening_takes_class_folders_and_own_pictures_get_a_word_on_the_avatars(classes):
    funit.sharpen("t", classes / "a", model=tiny_translator(), content=classes, steps=1)
    result = run_funit("translate", classes / "a" / "0.png", "--like", "afro", "--out", "out")
    assert "only cartoon avatars" in result.stderr
