"""`leftmod.train` on generators that belong to no backbone."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import leftmod
from leftmod.models.foreign import ForeignDiscriminator
from tests.helpers import assert_same, snapshot


def dcgan():
    return nn.Sequential(
        *(nn.ConvTranspose2d(6, 16, 4), nn.BatchNorm2d(16), nn.ReLU(True)),
        *(nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True)),
        *(nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh()),
    )


def dcgan_judge():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 4, 2, 1), nn.LeakyReLU(0.2, True)),
        *(nn.Conv2d(8, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.LeakyReLU(0.2, True)),
        *(nn.Conv2d(16, 1, 4), nn.Sigmoid()),
    )


def grey_mlp():
    layers = nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 120), nn.Unflatten(1, (1, 10, 12))
    return nn.Sequential(*layers, nn.Sigmoid())


def grey_judge():
    return nn.Sequential(nn.Flatten(), nn.Linear(120, 1))


@pytest.fixture
def white():
    Path("white").mkdir()
    Image.new("RGB", (20, 20), "white").save("white/0.png")
    return "white"


@pytest.mark.parametrize(
    ("build", "judge"), [(dcgan, None), (dcgan, dcgan_judge), (grey_mlp, grey_judge)]
)
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_it_learns_and_the_base_and_the_discriminator_stay(build, judge, recipe, white, vgg):
    generator, discriminator = build(), judge and judge()
    before, weights = leftmod.generate(generator, range(8)), snapshot(discriminator or nn.Module())
    steps = 60 if recipe == "fast" else 3
    leftmod.train("t", white, generator, discriminator=discriminator, recipe=recipe, steps=steps)
    after = leftmod.generate(generator, range(8))
    assert not torch.equal(after, before)
    if recipe == "fast":
        assert after.mean() > before.mean() + 0.3
    assert_same(leftmod.generate(leftmod.unwrap(generator), range(8)), before)
    assert_same(snapshot(discriminator or nn.Module()), weights)


def test_a_grey_generator_that_ends_in_a_sigmoid_gives_standard_images():
    generator = grey_mlp()
    generator[2].weight.data.zero_()
    generator[2].bias.data.fill_(-20)
    torch.testing.assert_close(leftmod.generate(generator, [0]), -torch.ones(1, 3, 10, 12))


def test_a_functional_sigmoid_counts_only_if_it_comes_last():
    class Dark(nn.Linear):
        def forward(self, z):
            return self.finish((super().forward(z) - 30).sigmoid()).view(-1, 3, 2, 2)

    for finish in (lambda x: x, lambda x: 2 * x - 1):
        (generator := Dark(4, 12)).finish = finish
        with torch.inference_mode():
            torch.testing.assert_close(leftmod.generate(generator, [0]), -torch.ones(1, 3, 2, 2))


def test_a_discriminator_gives_logits_and_a_map_of_each_size():
    judge, images = dcgan_judge().eval(), torch.randn(2, 3, 16, 16)
    expected = judge(images).flatten(1).logit()
    trunk = ForeignDiscriminator(judge, (16, 16), grey=False)
    torch.testing.assert_close(trunk(images), expected)
    assert trunk.map_shapes == [(8, 8), (16, 4)]


def test_what_does_not_fit_is_refused_before_training(white):
    with pytest.raises(ValueError, match=r"does not map latents to images.*give \[2, 4\]"):
        leftmod.train("t", white, nn.Linear(3, 4))
    with pytest.raises(ValueError, match="cannot judge the generator's 16x16"):
        leftmod.train("t", white, dcgan(), discriminator=grey_judge())
    assert leftmod.AdapterStore("adapters").tasks() == []


def test_the_example_adapts_its_dcgan():
    example = Path(__file__).parents[1] / "examples" / "adapt_dcgan.py"
    subprocess.run([sys.executable, example, "--steps", "5"], check=True)
    assert leftmod.AdapterStore("dcgan-adapters").config("martians").base == "Generator"
