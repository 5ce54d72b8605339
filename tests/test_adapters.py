import copy

import accelerate
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import leftmod
from tests.helpers import (
    assert_same,
    snapshot,
    tiny_generator,
    train_briefly,
    trainable,
)


def with_tasks(model, x, *tasks):
    outputs = {None: model(x)}
    for task in tasks:
        train_briefly(leftmod.wrap(model, task=task), x)
        outputs[task] = model(x)
    return outputs


def test_learning_a_task_leaves_earlier_tasks_and_the_base_unchanged(generator, z):
    outputs = with_tasks(generator, z, "sketches", "babies")
    assert not torch.allclose(outputs["babies"], outputs[None])
    assert not torch.allclose(outputs["babies"], outputs["sketches"])
    for task, output in outputs.items():
        leftmod.set_adapter(generator, task)
        assert_same(generator(z), output)


def test_only_the_active_tasks_factors_are_trainable(generator, z):
    keys = set(generator.state_dict())
    with_tasks(generator, z, "a", "b")
    factors = leftmod.adapter_state_dict(generator, "b")
    assert sum(p.numel() for p in trainable(generator)) == sum(map(torch.numel, factors.values()))
    added = [key for key in set(generator.state_dict()) - keys if not key.endswith(("unit", "=b"))]
    assert len(added) == len(factors)
    assert keys < set(generator.state_dict())


def test_a_state_dict_loads_into_its_own_task_and_no_other(generator, z):
    outputs = with_tasks(generator, z, "a")
    state = copy.deepcopy(generator.state_dict())
    train_briefly(generator, z)
    generator.load_state_dict(state)
    assert_same(generator(z), outputs["a"])
    outputs = with_tasks(generator, z, "b")
    with pytest.raises(ValueError, match="set_adapter"):
        generator.load_state_dict(state)
    assert_same(generator(z), outputs["b"])


def test_a_blend_is_the_weighted_sum_of_the_changes():
    layer, x = nn.Linear(4, 4), torch.randn(8, 4)
    y = with_tasks(layer, x, "a", "b")
    leftmod.set_adapter(layer, {"a": 0.7, "b": -0.4})
    expected = y[None] + 0.7 * (y["a"] - y[None]) - 0.4 * (y["b"] - y[None])
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(leftmod.merge(layer)(x), expected)
    with pytest.raises(ValueError, match="name one"):
        leftmod.adapter_state_dict(layer)


def test_disable_adapter_restores_the_task_after_an_error(generator, z):
    outputs = with_tasks(generator, z, "a")
    with pytest.raises(ZeroDivisionError), leftmod.disable_adapter(generator):
        assert_same(generator(z), outputs[None])
        raise ZeroDivisionError
    assert_same(generator(z), outputs["a"])


def test_deleting_a_task_keeps_the_others(generator, z):
    outputs = with_tasks(generator, z, "z", "a.b / é", "m")
    leftmod.delete_adapter(generator, "m")
    assert leftmod.list_adapters(generator) == ["z", "a.b / é"]
    assert_same(generator(z), outputs[None])
    leftmod.set_adapter(generator, "z")
    assert_same(generator(z), outputs["z"])


def test_patterns_choose_layers_and_tasks_may_differ_in_them(generator, z):
    base = generator(z)
    train_briefly(leftmod.wrap(generator, task="map", exclude="synthesis"), z)
    assert all(key.startswith("mapping.") for key in leftmod.adapter_state_dict(generator))
    leftmod.wrap(generator, task="convs", include=["synthesis.convs.*"], exclude="*.affine")
    layers = {key.rsplit(".", 2)[0] for key in leftmod.adapter_state_dict(generator)}
    assert layers == {f"synthesis.convs.{index}" for index in range(5)}
    assert_same(generator(z), base)


def test_embeddings_and_norms_are_not_layers():
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm((3, 4)), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    tokens, table = torch.randint(5, (2, 3)), model[0].weight.clone()
    train_briefly(leftmod.wrap(model), tokens)
    assert {key[0] for key in leftmod.adapter_state_dict(model)} == {"2"}
    merged = leftmod.merge(model)
    assert_same(merged[0].weight, table)
    torch.testing.assert_close(merged(tokens), model(tokens))


def test_summary_counts_each_task():
    model = nn.Sequential(nn.Linear(4, 6), nn.Conv1d(6, 2, 3))
    leftmod.wrap(leftmod.wrap(model, task="a"), task="b", include="0", additive=False)
    assert [line.split() for line in leftmod.summary(model).splitlines()] == [
        ["tensor", "a", "b", "(active)"],
        ["0.weight", "20", "10"],
        ["0.bias", "12", "6"],
        ["1.weight", "25", "-"],
        ["total", "57", "16"],
        ["The", "base", "has", "68", "parameters."],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "nothing"}, "No layer matches.*mapping.layers.0"),
        ({"exclude": "*"}, "No layer matches"),
        ({"rank": 0}, "rank"),
        ({"rank": 1.5}, "rank"),
        ({"activation": "swish"}, "swish.*silu"),
        ({"task": ""}, "name"),
    ],
)
def test_a_refused_wrap_leaves_the_model_untouched(generator, options, message):
    state = snapshot(generator)
    with pytest.raises(ValueError, match=message):
        leftmod.wrap(generator, **options)
    assert_same(snapshot(generator), state)
    assert all(parameter.requires_grad for parameter in generator.parameters())


def test_a_taken_or_unknown_name_is_refused_and_changes_nothing(generator, z):
    outputs = with_tasks(generator, z, "a")
    with pytest.raises(ValueError, match="already has a task 'a'"):
        leftmod.wrap(generator, task="a")
    for refuse in (leftmod.set_adapter, leftmod.delete_adapter, leftmod.adapter_state_dict):
        with pytest.raises(ValueError, match=r"no task 'b'.*'a'"):
            refuse(generator, "b")
    assert_same(generator(z), outputs["a"])


def test_a_lazy_layer_is_refused():
    with pytest.raises(ValueError, match="Run the model once"):
        leftmod.wrap(nn.LazyLinear(3))


def step_fused_adam(model):
    model(torch.randn(2, 8)).sum().backward()
    torch.optim.Adam(trainable(model), 0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        step_fused_adam,
        lambda model: trainable(model)[0].data.mul_(2),
        lambda model: model.get_parameter("mapping.layers.0.bias_left.active.0.b_add").data.add_(1),
        lambda model: dict(model.named_parameters())["mapping.layers.0.weight"].data.mul_(-1),
        lambda model: model.load_state_dict(tiny_generator(1).state_dict(), strict=False),
        lambda model: model.bfloat16(),
    ],
)
def test_weights_are_never_stale(generator, change):
    before = leftmod.generate(leftmod.wrap(generator), [0], dtype=torch.float32)
    change(generator)
    after = leftmod.generate(generator, [0], dtype=torch.float32)
    assert not torch.equal(after, before)
    assert_same(after, leftmod.generate(leftmod.merge(generator), [0], dtype=torch.float32))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_use_under_another_mode_does_not_break_a_later_backward(generator, z, mode):
    with mode():
        leftmod.wrap(generator)
        leftmod.set_adapter(generator, {"default": 0.5})
        generator(z)
    generator(z).sum().backward()
    assert all(parameter.grad is not None for parameter in trainable(generator))


def test_switching_tasks_does_not_recompile(generator, z):
    outputs = with_tasks(generator, z, "a", "b", "c")
    counter = CompileCounter()
    compiled = torch.compile(generator, backend=counter, fullgraph=True)
    for task in "abca":
        leftmod.set_adapter(compiled, task)
        torch.testing.assert_close(compiled(z), outputs[task])
    assert counter.frame_count == 1


def test_inactive_tasks_follow_the_model(generator, z):
    outputs = with_tasks(generator, z, "a", "b")
    generator.to(torch.float64)
    leftmod.set_adapter(generator, "a")
    assert {parameter.dtype for parameter in generator.parameters()} == {torch.float64}
    torch.testing.assert_close(generator(z.double()).float(), outputs["a"])
    leftmod.set_adapter(generator.to("meta"), "b")
    assert all(parameter.is_meta for parameter in generator.parameters())


@pytest.mark.parametrize("cast_first", [True, False])
def test_a_half_precision_base_has_full_precision_factors(generator, z, cast_first):
    leftmod.wrap(generator.bfloat16() if cast_first else generator).bfloat16()
    train_briefly(generator, z.bfloat16())
    assert {parameter.dtype for parameter in trainable(generator)} == {torch.float32}


@pytest.mark.parametrize("offload_first", [True, False])
def test_adapters_work_under_offload(offload_first):
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Linear(3, 2))
    x, offloaded = torch.randn(2, 3, 5), copy.deepcopy(model)
    outputs = with_tasks(model, x, "a", "b")
    if offload_first:
        accelerate.cpu_offload(offloaded, torch.device("cpu"))
    for task in "ab":
        leftmod.load_adapter(offloaded, leftmod.save_adapter(model, task, task))
    if not offload_first:
        accelerate.cpu_offload(offloaded, torch.device("cpu"))
    assert offloaded[0].weight.is_meta
    for task, output in outputs.items():
        leftmod.set_adapter(offloaded, task)
        torch.testing.assert_close(offloaded(x), output)


def test_an_offloaded_base_is_told_from_another():
    mine, other = (nn.Sequential(nn.Linear(3, 2)) for _ in range(2))
    leftmod.save_adapter(leftmod.wrap(copy.deepcopy(mine)), "a")
    for model in (mine, other):
        accelerate.cpu_offload(model, torch.device("cpu"))
    assert leftmod.list_adapters(leftmod.load_adapter(mine, "a")) == ["default"]
    with pytest.raises(ValueError, match="other weights"):
        leftmod.load_adapter(other, "a")
