"""The promises that hold for every kind of layer."""

import copy
import io
import pickle

import pytest
import torch

import leftmod
from tests.helpers import assert_same, snapshot, train_briefly
from tests.layers import CASES

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")


def build(name):
    make, shape = CASES[name]
    model, x = make(), torch.randn(shape)
    model(x)  # Settles any statistics.
    return model.eval(), x


def adapted(name):
    model, x = build(name)
    base = model(x)
    train_briefly(leftmod.wrap(model, rank=2).train(), x)
    assert not torch.allclose(model.eval()(x), base, atol=1e-3)
    return model, x


@pytest.mark.parametrize("name", CASES)
def test_the_adapter_learns_and_the_base_stays_as_it_was(name):
    model, x = build(name)
    next(model.parameters()).requires_grad_(False)
    output, state = model(x), snapshot(model)
    kinds = [type(module) for module in model.modules()]
    flags = [parameter.requires_grad for parameter in model.parameters()]

    leftmod.wrap(model, rank=2)
    torch.testing.assert_close(model(x), output)
    train_briefly(model.train(), x)
    with torch.no_grad():
        assert not torch.allclose(model.eval()(x), output, atol=1e-3)
    with leftmod.disable_adapter(model):
        torch.testing.assert_close(model(x), output)

    leftmod.unwrap(model)
    assert_same(model(x), output)
    assert_same(snapshot(model), state)
    assert [type(module) for module in model.modules()] == kinds
    assert [parameter.requires_grad for parameter in model.parameters()] == flags


@pytest.mark.parametrize("name", CASES)
def test_a_merged_copy_keeps_the_effect_and_does_not_need_leftmod(name):
    model, x = adapted(name)
    output = model(x)
    merged = leftmod.merge(model)
    torch.testing.assert_close(merged(x), output)
    assert not any(
        "leftmod" in kind.__module__ for m in merged.modules() for kind in type(m).__mro__
    )
    if name != "parametrized weight":  # torch leaves a hook of its own that cannot be pickled.
        assert b"leftmod" not in pickle.dumps(merged)
    for parameter in merged.parameters():
        parameter.data.zero_()
    assert_same(model(x), output)


@pytest.mark.parametrize("name", CASES)
def test_copies_and_pickles_keep_every_task(name):
    model, x = adapted(name)
    output = model(x)
    leftmod.wrap(model, task="second")
    copies = [copy.deepcopy(model)]
    if "parametrized" not in name:  # torch itself refuses to pickle those.
        torch.save(model, file := io.BytesIO())
        copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    leftmod.unwrap(model)
    for each in copies:
        assert leftmod.list_adapters(each) == ["default", "second"]
        leftmod.set_adapter(each, "default")
        assert_same(each(x), output)


@pytest.mark.parametrize("name", CASES)
def test_a_saved_adapter_loads_onto_the_same_base(name):
    model, x = adapted(name)
    leftmod.save_adapter(model, "adapter")
    fresh = leftmod.unwrap(copy.deepcopy(model))
    assert_same(leftmod.load_adapter(fresh, "adapter", trainable=True)(x), model(x))


@pytest.mark.parametrize(
    "name",
    [
        "conv",
        "transposed",
        "grouped",
        "grouped transposed",
        "depthwise",
        "dilated",
        "1-d",
        "3-d",
        "five axes",
        "Conv1D",
    ],
)
def test_factors_lie_along_the_true_axes(name):
    model, x = build(name)
    channel = -1 if name == "Conv1D" else 1
    if hasattr(model, "bias"):
        model.bias.data.zero_()
    inputs, outputs = torch.rand(4) + 0.5, torch.rand(model(x).shape[channel]) + 0.5
    expected = model((x.movedim(channel, -1) * inputs).movedim(-1, channel))
    expected = (expected.movedim(channel, -1) * outputs).movedim(-1, channel)

    factors = {n.split(".")[-1]: p for n, p in leftmod.wrap(model).named_parameters()}
    factors["m_in"].data[:, 0], factors["m_out"].data[:, 0] = inputs, outputs
    torch.testing.assert_close(model(x), expected)


def test_tied_weights_share_one_modulator_and_stay_tied():
    model, _ = adapted("tied")
    assert_same(model[0].weight, model[2].weight)
    assert not any(key.startswith("2.weight") for key in leftmod.adapter_state_dict(model))
    merged = leftmod.merge(model)
    assert merged[0].weight is merged[2].weight


def test_batch_norm_gives_repeatable_outputs_in_training_mode_and_resumes_after_unwrap():
    model, x = adapted("batch norm")
    assert_same(model.train()(x), model.eval()(x))
    leftmod.unwrap(model.train())
    assert model[1].training


@pytest.mark.parametrize("name", ["attention", "cross attention"])
def test_every_projection_of_attention_adapts(name):
    model, x = build(name)
    weights = {n for n, _ in model.named_parameters() if n.endswith("weight")}
    leftmod.wrap(model)(x).square().sum().backward()
    moved = (n for n, p in model.named_parameters() if n.endswith("m_in") and p.grad.any())
    assert {n.partition("_left")[0] for n in moved} == weights
