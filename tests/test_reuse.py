"""An adapted weight is computed once while nothing changes, and is never stale."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import leftmod
from leftmod import switch


def adapted(layer=None):
    model = leftmod.wrap(nn.Sequential(layer or nn.Conv2d(4, 4, 3)))
    for factor in factors(model):
        factor.data.add_(torch.randn_like(factor) / 4)
    return model


def factors(model):
    return [p for p in model.parameters() if p.requires_grad]


def base(model):
    return model[0]._parameters["weight"]


@pytest.fixture
def computed(monkeypatch):
    calls, compute = [], switch.Switch._compute
    monkeypatch.setattr(switch.Switch, "_compute", lambda *a: calls.append(1) or compute(*a))
    return calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(4, 4), (2, 4)),
        (nn.Conv1d(4, 4, 3, groups=2), (2, 4, 8)),
        (nn.Conv3d(4, 4, 3, dilation=2), (2, 4, 8, 8, 8)),
        (nn.ConvTranspose2d(4, 4, 3, 2).double(), (2, 4, 8, 8)),
    ],
)
def test_threads_share_one_result(layer, shape, mode, computed):
    x = torch.randn(shape, dtype=layer.weight.dtype)
    model = adapted(copy.deepcopy(layer))
    first, count = mode()(model)(x), len(computed)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(first.equal, pool.map(mode()(model), [x] * 20)))
    assert len(computed) == count > 0
    assert first.equal(model(x))


def fused_step(model):
    for factor in factors(model):
        factor.grad = torch.ones_like(factor)
    torch.optim.Adam(factors(model), 0.1, fused=True).step()


CHANGES = {
    "a fused optimiser": fused_step,
    "a factor's data": lambda m: factors(m)[0].data.mul_(2),
    "one number of the base": lambda m: base(m).data[1, 2, 0, 1].fill_(9),
    "new data": lambda m: setattr(base(m), "data", base(m).data + 1),
    "a view as data": lambda m: setattr(base(m), "data", base(m).data.mT),
    "numpy": lambda m: base(m).data.numpy().fill(1),
    "a load": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "a strength": lambda m: leftmod.set_adapter(m, {"default": 0.5}),
    "a dtype": lambda m: m.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_every_kind_of_write_is_seen(change):
    model = adapted()
    before = model[0].weight
    change(model)
    assert model[0].weight.equal(copy.deepcopy(model)[0].weight)
    assert not model[0].weight.equal(before)


@torch.no_grad()
def test_writes_through_an_earlier_array_or_another_model_are_seen():
    first, second, third = adapted(), adapted(), adapted()
    base(second).data, array = base(first).data, base(third).data.numpy()
    before = [each[0].weight for each in (first, second, third)]
    base(first).data.add_(1)
    array += 1
    for model, old in zip((first, second, third), before, strict=True):
        assert not model[0].weight.equal(old)


@torch.no_grad()
def test_writing_to_a_result_changes_no_later_one():
    model = adapted()
    expected = model[0].weight.clone()
    model[0].weight.data.zero_()
    assert model[0].weight.equal(expected)


def test_a_result_from_inference_under_autocast_serves_a_later_backward():
    model, x = adapted().requires_grad_(False), torch.randn(1, 4, 8, 8, requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        model(x)
    gradients = [torch.autograd.grad(m(x).sum(), x)[0] for m in (model, copy.deepcopy(model))]
    assert torch.equal(*gradients)


@torch.no_grad()
def test_weights_mapped_from_a_file_are_reused_and_a_result_goes_with_its_base(computed):
    layer = nn.Conv2d(4, 4, 3)
    safetensors.torch.save_file(layer.state_dict(), "layer")
    layer.load_state_dict(safetensors.torch.load_file("layer"), assign=True)
    with torch.inference_mode():
        model = leftmod.wrap(nn.Sequential(layer))
    assert not base(model).is_inference()
    assert model[0].weight.equal(model[0].weight) and len(computed) == 1
    result = weakref.ref(next(iter(switch._results[layer.weight_left].values()))[0])
    base(model).data = torch.empty(0)
    gc.collect()
    assert result() is None
