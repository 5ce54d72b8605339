import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import leftmod
from leftmod.modulators import ACTIVATIONS
from tests.helpers import assert_same, learned, train_briefly, trainable


@given(
    rank=st.integers(1, 5),
    activation=st.sampled_from(sorted(ACTIVATIONS)),
    additive=st.booleans(),
    inputs=st.integers(1, 20),
    kernel=st.integers(1, 3),
)
def test_a_new_adapter_changes_nothing(rank, activation, additive, inputs, kernel):
    model = nn.Sequential(nn.Conv2d(inputs, 4, kernel), nn.Linear(5 - kernel, 3))
    x = torch.randn(2, inputs, 4, 4)
    before = model(x)
    leftmod.wrap(model, rank, activation=activation, additive=additive)
    torch.testing.assert_close(model(x), before)
    if activation in ("relu", "identity", "leaky_relu"):
        assert_same(model(x), before)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rank", [1, 3])
def test_every_column_of_every_factor_trains(generator, z, rank, activation):
    leftmod.wrap(generator, rank, activation=activation)
    before = leftmod.adapter_state_dict(generator)
    train_briefly(generator, z, steps=4)
    for key, factor in leftmod.adapter_state_dict(generator).items():
        moved = factor != before[key]
        assert moved.any(0).all() if moved.ndim == 2 else moved.any(), key


@pytest.mark.parametrize("rank", [1, 2, 4])
@pytest.mark.parametrize("make", [lambda: nn.Linear(9, 8), lambda: nn.Conv1d(9, 8, 3)])
def test_rank_r_is_really_rank_r(make, rank):
    layer = make().double()
    base = layer.weight.detach().clone()
    leftmod.wrap(layer, rank, additive=False)
    train_briefly(layer, torch.randn(32, 9, 9, dtype=torch.float64), steps=20)
    gamma = (layer.weight / base).transpose(0, 1).flatten(1)
    assert torch.linalg.matrix_rank(gamma, rtol=1e-4) == rank


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_additive_terms_learn_at_one_relative_rate_whatever_the_weights_size(shape):
    changes = []
    for std in (100, 1, 0.02):
        torch.manual_seed(0)
        layer = nn.Module()
        layer.weight = nn.Parameter(std * torch.randn(shape))
        base = layer.weight.detach().clone()
        leftmod.wrap(layer)
        additive = [p for n, p in layer.named_parameters() if ".a_" in n or ".a2_" in n]
        optimizer = torch.optim.Adam(additive, 0.002)
        for _ in range(50):
            optimizer.zero_grad()
            ((layer.weight - base) / std - 1).square().mean().backward()
            optimizer.step()
        changes.append(((layer.weight - base).norm() / base.norm()).item())
    assert min(changes) > 0.05
    assert max(changes) < 2 * min(changes)


def test_without_additive_terms_a_zero_weight_stays_zero():
    layer = nn.Conv2d(3, 3, 3)
    layer.weight.data[0] = 0
    leftmod.wrap(layer, additive=False)
    train_briefly(layer, torch.randn(2, 3, 5, 5))
    assert not layer.weight[0].any()
    assert len(trainable(layer)) == 3


@pytest.mark.parametrize("std", [100, 1, 0.02])
def test_a_bias_moves_in_units_of_its_weight(std):
    (layer := nn.Linear(32, 32)).weight.data.normal_(std=std)
    before = layer.bias.detach().clone()
    leftmod.wrap(layer).bias.sum().backward()
    torch.optim.Adam([layer.get_parameter("bias_left.active.0.b_add")], 0.01).step()
    assert 0.005 < (layer.bias - before).abs().mean() / std < 0.02


def moved_and_run(layer, x):
    """Check that the backward pass keeps nothing of the weight's size but the weight itself."""
    saved = []
    for factor in trainable(layer):
        factor.data += 0.3 * torch.randn_like(factor)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = layer(x)
    large = {each.untyped_storage() for each in saved if each.numel() >= 256 * 300}
    assert large == {layer.state_dict()["weight"].untyped_storage()}
    return output


@pytest.mark.parametrize("additive", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_linear_layer_trains_without_a_copy_of_its_weight(additive, bias):
    layer, x = torch.nn.Linear(256, 300, bias).double(), torch.randn(2, 3, 256).double()
    base = layer(x)
    assert leftmod.wrap(layer, additive=additive)(x).equal(base)
    inputs = [x.requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]
    output = moved_and_run(layer, x)
    expected = torch.nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(output, expected)
    gradients = (torch.autograd.grad(y.sin().sum(), inputs) for y in (output, expected))
    torch.testing.assert_close(*gradients)
    compiled = torch.compile(layer.float(), backend="eager", fullgraph=True)
    for each in (layer, compiled):
        with torch.autocast("cpu"):
            torch.testing.assert_close(each(x.float()), expected.bfloat16(), atol=0.5, rtol=0.05)


@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_linear_layer_has_the_second_and_batched_derivatives_of_its_formed_weight(bias):
    layer = learned(torch.nn.Linear(256, 256, bias).double())
    x = torch.randn(3, 256).double().requires_grad_()

    def derivatives(y):
        rows = torch.eye(3).double()[..., None].expand(3, *y.shape)
        batched = torch.autograd.grad(y, x, rows, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(
            y.relu_().sin().sum(), inputs := [x, *trainable(layer)], create_graph=True
        )
        return batched, torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    formed = torch.nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(derivatives(layer(x)), derivatives(formed))


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize("backward", [True, False])
def test_a_wide_linear_layer_has_its_gradients_with_either_pass_under_autocast(forward, backward):
    layer, x = learned(torch.nn.Linear(256, 256)), torch.randn(5, 256, requires_grad=True)
    inputs, weights = [x, *trainable(layer)], torch.randn(5, 256)
    formed = torch.nn.functional.linear(x, layer.weight, layer.bias)
    with torch.autocast("cpu", enabled=forward):
        loss = (layer(x) * weights).sum()
    with torch.autocast("cpu", enabled=backward):
        found = torch.autograd.grad(loss, inputs)
    for own, right in zip(found, torch.autograd.grad(formed, inputs, weights), strict=True):
        assert (own - right).norm() < (0.05 if forward else 1e-5) * right.norm()


@pytest.mark.parametrize("additive", [True, False])
@pytest.mark.parametrize("activation", ["relu", "identity"])
def test_a_wide_pointwise_convolution_trains_without_a_copy_of_its_weight(additive, activation):
    layer = nn.Conv2d(256, 300, 1)
    x = torch.randn(2, 3, 5, 256).movedim(3, 1).requires_grad_()
    base = layer(x)
    assert_same(leftmod.wrap(layer, additive=additive, activation=activation)(x), base)
    x, inputs = x.double(), [x, *trainable(layer.double())]
    output = moved_and_run(layer, x)
    expected = torch.nn.functional.conv2d(x, layer.weight, layer.bias)
    torch.testing.assert_close(output, expected, check_stride=True)
    gradients = [
        torch.autograd.grad(y.relu_().sin().sum(), inputs, retain_graph=True)
        for y in (output, expected)
    ]
    torch.testing.assert_close(*gradients)
