import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F

import leftmod
from leftmod.models.ops import convolution, recast, winograd
from leftmod.models.ops.convolution import conv3x3, conv_up
from leftmod.models.stylegan2.resample import blur, upsample
from tests.helpers import assert_same, tiny_discriminator, tiny_generator, train_briefly


@pytest.mark.parametrize(
    "operation", [lambda x: blur(x, 1), lambda x: blur(x, 2), lambda x: blur(x, 1, 2), upsample]
)
def test_filters_have_right_first_and_second_derivatives(operation):
    x = torch.randn(1, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(operation, x)
    assert torch.autograd.gradgradcheck(lambda x: operation(x).square(), x)


@pytest.fixture
def transforms(monkeypatch):
    """The names of Winograd's functions that have run."""
    seen = set()

    def watched(function):
        return lambda *arguments: seen.add(function.__name__) or function(*arguments)

    monkeypatch.setattr(convolution, "_WINOGRAD", tuple(map(watched, convolution._WINOGRAD)))
    monkeypatch.setattr(winograd, "convolve", watched(winograd.convolve))
    return seen


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(
    "shape", [(1, 128, 128, 64), (4, 130, 36, 32), (1, 128, 64, 66), (6, 256, 12, 8)]
)
def test_the_fast_convolution_equals_the_direct_one(shape, padding, transforms):
    x = F.pad(torch.randn(shape), (1 - padding,) * 4, "reflect")
    weight, bias = torch.randn(260, shape[1], 3, 3) / 50, torch.randn(260)
    with torch.no_grad():
        fast = conv3x3(x, weight, bias, padding)
    torch.testing.assert_close(fast, F.conv2d(x, weight, bias, padding=padding), atol=2e-4, rtol=0)
    assert transforms == (set() if shape[3] % 4 else {"convolve"})  # Its tiles are 4 px wide.


@pytest.mark.parametrize(("shape", "padding"), [((3, 128, 34, 18), 0), ((4, 130, 16, 16), 1)])
def test_the_fast_convolution_has_the_direct_ones_first_and_second_derivatives(
    shape, padding, transforms
):
    inputs = torch.randn(shape), torch.randn(260, shape[1], 3, 3) / 50, torch.randn(260)
    inputs = [each.requires_grad_() for each in inputs]

    def derivatives(convolve):
        y = convolve(*inputs, padding=padding)
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(g.square().mean() for g in first), inputs)

    for fast, direct in zip(derivatives(conv3x3), derivatives(F.conv2d), strict=True):
        assert 0 < (fast - direct).norm() < 1e-4 * direct.norm()
    assert transforms == {"convolve", "input_gradient", "weight_gradient"}


def test_the_fast_convolution_serves_autograds_other_modes(transforms):
    x, weight = torch.randn(1, 128, 32, 32), torch.randn(96, 128, 3, 3)
    pulls = torch.randn(2, 1, 96, 32, 32)

    def results(convolve):
        inputs = [each.clone().requires_grad_() for each in (x, weight)]
        y = convolve(*inputs, padding=1)
        batched = torch.autograd.grad(y, inputs, pulls, retain_graph=True, is_grads_batched=True)
        with torch.autocast("cpu"):
            plain = torch.autograd.grad(y, inputs, pulls[0])
        with forward_ad.dual_level():
            dual = convolve(forward_ad.make_dual(x, x.flip(2)), weight, padding=1)
            return *batched, *plain, forward_ad.unpack_dual(dual).tangent

    torch.testing.assert_close(results(conv3x3), results(F.conv2d), atol=5e-3, rtol=0)
    assert len(transforms) == 3


@pytest.mark.parametrize("up", [False, True])
@pytest.mark.parametrize("widths", [(320, 324), (40, 48)])
def test_resampling_convolutions_have_the_direct_ones_values_and_derivatives(
    up, widths, transforms
):
    x = torch.randn(2, widths[0], *((36, 32) if up else (73, 65)), requires_grad=True)
    weight = (torch.randn(*widths[::-1], 3, 3) / 50).requires_grad_()

    def derivatives(y):
        first = torch.autograd.grad(y.sin().sum(), (x, weight), create_graph=True)
        return y, *first, *torch.autograd.grad(first[0].square().mean(), (x, weight))

    if up:
        pair = conv_up(x, weight), F.conv_transpose2d(x, weight.transpose(0, 1), stride=2)
    else:
        pair = conv3x3(x, weight, padding=0, stride=2), F.conv2d(x, weight, stride=2)
    errors = [(a - b).norm() / b.norm() for a, b in zip(*map(derivatives, pair), strict=True)]
    assert 0 < max(errors) < 1e-4
    assert len(transforms) == (3 if widths[0] == 320 else 1)


def test_noise_is_stored_in_eval_mode_and_fresh_in_training_mode(generator, z):
    assert_same(generator(z), generator(z))
    assert not torch.equal(generator.train()(z), generator(z))


def test_truncation_pulls_towards_the_active_tasks_own_mean(generator, z):
    train_briefly(leftmod.wrap(generator, include="mapping.*"), z, steps=10, lr=0.1)
    centre = generator.synthesis(generator.mapping(torch.randn(50_000, 8)).mean(0, keepdim=True))
    with leftmod.disable_adapter(generator):
        base_gap = (generator(z, truncation=0) - centre).abs().mean()
    assert (generator(z, truncation=0) - centre).abs().mean() < base_gap / 5


def test_labels_matter_to_conditional_networks(z):
    generator = tiny_generator(classes=3, w_dim=12)
    discriminator = tiny_discriminator(classes=3, residual=False, clamp=2.0)
    labels = torch.arange(3)
    images = generator(z, labels)
    assert not torch.allclose(images, generator(z, labels.roll(1)))
    assert discriminator(images, labels).shape == (3, 1)
    assert not torch.allclose(discriminator(images, labels), discriminator(images, labels.roll(1)))
    with pytest.raises(ValueError, match="3 classes"):
        generator(z)
    by_seed = leftmod.generate(generator, [0, 0], labels=[0, 1], batch_size=1)
    assert_same(by_seed[1:], leftmod.generate(generator, [0], labels=1))


def test_a_seed_gives_nvidias_latent_at_any_batch_size(generator):
    z = torch.from_numpy(np.random.RandomState(49).randn(1, 8)).float()
    images = leftmod.generate(generator, range(50), batch_size=7, dtype=torch.float32)
    assert images.shape == (50, 3, 16, 16)
    torch.testing.assert_close(images[49:], generator(z).clamp(-1, 1))
    torch.testing.assert_close(images, leftmod.generate(generator, range(50), dtype=torch.float32))


def test_generate_runs_in_eval_mode_and_gives_the_mode_back(generator):
    expected = leftmod.generate(generator, [1, 2])
    assert_same(leftmod.generate(generator.train(), [1, 2]), expected)
    assert all(module.training for module in generator.modules())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lower_precision_is_used_and_is_close(generator, dtype):
    exact = leftmod.generate(leftmod.wrap(generator), range(4), dtype=torch.float32)
    images = leftmod.generate(generator, range(4), dtype=dtype)
    assert images.dtype == torch.float32
    assert 0 < (images - exact).abs().mean() < 0.01


@pytest.mark.parametrize("seeds", [[], [-1], [2**32], 4])
def test_bad_seeds_are_refused(generator, seeds):
    with pytest.raises(ValueError, match="seed"):
        leftmod.generate(generator, seeds)


@pytest.mark.parametrize("sides", [(8, 10), (9, 8), (3, 2)])
@pytest.mark.parametrize("stride", [1, 2])
def test_recast_convolutions_and_their_gradients_are_torchs(sides, stride):
    shapes = (2, 5, sides[0] + 2, sides[1] + 2), (3, 5, 3, 3), (3,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    for own, right in (
        (recast.to_few_channels(*inputs), F.conv2d(*inputs)),
        (recast.to_few_pixels(*inputs, stride), F.conv2d(*inputs, stride, 1)),
    ):
        torch.testing.assert_close(own, right)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sin().sum(), inputs) for y in (own, right))
        )


def test_a_wide_transposed_convolution_in_bfloat16_is_torchs():
    x, weight = torch.randn(2, 8, 3, 5).bfloat16(), torch.randn(256, 8, 3, 3).bfloat16()
    expected = F.conv_transpose2d(x.float(), weight.float().transpose(0, 1), stride=2)
    torch.testing.assert_close(conv_up(x, weight), expected.bfloat16())
