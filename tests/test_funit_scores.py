import json
import re

import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import funit
from funit.metrics.classifier import Tally
from funit.metrics.dipd import dipd, structure
from leftmod.formats.folder import save_base
from leftmod.images import load_images, to_float
from leftmod.metrics import resnet
from leftmod.metrics.features import Features
from leftmod.metrics.lpips import LPIPS
from leftmod.models.pixels import IMAGENET
from tests.helpers import run_funit, tiny_translator, write_classes


class Colour(nn.Module):
    def forward(self, images):
        return images.mean((2, 3))


class Painter(nn.Module):
    """Gives the content the code's colour, or with a strength of 0, leaves it alone."""

    def __init__(self, strength):
        super().__init__()
        self.strength = strength

    def forward(self, content, codes):
        lit = (content + 1) * ((codes + 1) / (content + 1).mean((2, 3)))[..., None, None] - 1
        return content.lerp(lit, self.strength)


def painter(strength):
    translator = tiny_translator()
    translator.content_encoder, translator.class_encoder = nn.Identity(), Colour()
    translator.decoder, translator.anchor = Painter(strength), nn.Linear(1, 1)
    return translator


@pytest.fixture
def unseen(tmp_path):
    return write_classes(tmp_path / "unseen", ["red", "green", "blue", "white"], count=10)


def test_a_true_translator_scores_full_marks_and_a_copier_chance(vgg, embedded, classes, unseen):
    options = {"shots": [5], "features": "dinov2"}
    true, copier = (funit.evaluate(painter(s), classes, unseen, **options) for s in (1.0, 0.0))
    assert (true["content_images"], true["test_classes"], true["real"]["top1_test"]) == (18, 4, 1)
    (true,), (copier,) = true["scores"], copier["scores"]
    assert (true["top1_test"], true["top1_all"], copier["top1_test"]) == (1, 1, 0.25)
    assert copier["top1_all"] < 0.1
    assert copier["dipd"] == 0 < true["dipd"]
    assert true["mfid"] < copier["mfid"] / 10


def test_the_inception_score_counts_the_classes_that_are_told_apart():
    sure, unsure = Tally(), Tally()
    for label in range(7):
        sure.add(torch.eye(7).double()[[label, label]], label)
        unsure.add(torch.full((2, 7), 1 / 7).double(), label)
    assert sure.scores() == pytest.approx({"top1": 1, "top5": 1, "is": 7})
    assert unsure.scores() == pytest.approx({"top1": 0, "top5": 0, "is": 1})


def test_dipd_minds_a_new_pose_more_than_new_colours(vgg):
    images, network = to_float(load_images(funit.builtin.CONTENT, 64)), LPIPS()
    same, recoloured, mirrored = (
        structure(network, x) for x in (images, images.flip(1), images.flip(3))
    )
    assert dipd(same, recoloured).mean() < dipd(same, mirrored).mean() / 2


def test_resnet_features_are_those_of_transformers(download):
    from transformers import ResNetConfig, ResNetModel

    features = download(lambda: Features("resnet18"))
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4}
    model = ResNetModel(ResNetConfig(**sizes, layer_type="basic")).eval()
    state, weights = {}, load_file(hf_hub_download(resnet.REPO, "model.safetensors"))
    for key in model.state_dict():
        *_, part, kind = key.split(".")
        name = "conv" if part == "convolution" else "bn"
        if place := re.search(r"stages\.(\d)\.layers\.(\d)\.(?:layer\.(\d)|shortcut)", key):
            inner = f"{name}{int(place[3]) + 1}" if place[3] else f"downsample.{int(name == 'bn')}"
            name = f"layer{int(place[1]) + 1}.{place[2]}.{inner}"
        else:
            name += "1"
        state[key] = weights[f"{name}.{kind}"]
    model.load_state_dict(state)
    images = load_images(funit.builtin.CONTENT, 64)
    mean, std = torch.tensor(IMAGENET)[..., None, None]
    expected = model((images / 255 - mean) / std).pooler_output.flatten(1)
    torch.testing.assert_close(features(images), expected, atol=1e-3, rtol=1e-3)


def test_the_command_prints_each_k_and_plots_the_codes(vgg, embedded, classes, unseen, tmp_path):
    save_base(tmp_path / "tiny", tiny_translator(), None, {}, "funit")
    command = [
        "evaluate",
        "--model",
        "tiny",
        "--data",
        classes,
        "--features",
        "dinov2",
        "--count",
        4,
    ]
    assert (
        f"{unseen / 'blue'} has 10 picture(s), and needs 24"
        in run_funit(*command, "--test", unseen).output
    )
    assert "is a source class too" in run_funit(*command, "--test", classes).output
    command += ["--test", unseen, "--shots", 1, "--shots", 3]
    result = json.loads(run_funit(*command, "--plot", "codes.png", "--json").output)
    assert [row["k"] for row in result["scores"]] == [1, 3]
    assert Image.open("codes.png").width > 500
    assert f"{result['scores'][1]['dipd']:.4g}" in run_funit(*command).output.splitlines()[2]
