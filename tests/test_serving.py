"""One model serves many tasks at once, and each request gets its own."""

import asyncio
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import leftmod
from leftmod import switch
from tests.helpers import assert_same, learned, tiny_generator, trainable


@pytest.fixture
def computed(monkeypatch):
    calls, compute = [], switch.compute
    monkeypatch.setattr(switch, "compute", lambda *a: calls.append(1) or compute(*a))
    return calls


def with_tasks(model, tasks):
    for task in tasks:
        learned(model, task).requires_grad_(False)
    return model


@torch.no_grad()
def one_by_one(model, tasks, call):
    results = []
    for task in tasks:
        leftmod.set_adapter(model, task)
        results.append(call(leftmod.merge(model)))
    return results


def test_a_thousand_requests_from_eight_threads_each_get_their_own_task():
    generator = tiny_generator(widths=(8,), mapping_depth=1)
    names = [f"task {index}" for index in range(20)]
    tasks = [*names, None, {names[0]: 0.5, names[1]: 0.7}]
    expected = one_by_one(with_tasks(generator, names), tasks, lambda m: leftmod.generate(m, [3]))
    assert len({float(each.sum()) for each in expected}) == len(tasks)
    leftmod.set_adapter(generator.train(), names[5])

    def request(index):
        task, image = tasks[index % len(tasks)], expected[index % len(tasks)]
        return leftmod.generate(generator, [3], task=task).equal(image)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(request, range(1000)))
    assert all(module.training for module in generator.modules())
    assert_same(leftmod.generate(generator, [3]), expected[5])


def test_asyncio_tasks_that_take_turns_keep_their_own():
    model, x = with_tasks(nn.Linear(4, 4), "ab"), torch.randn(2, 4)
    expected = one_by_one(model, ["a", None, "b"], lambda m: m(x))

    async def request(task):
        with leftmod.use_adapter(model, task):
            await asyncio.sleep(0)
            return await asyncio.to_thread(model, x)

    async def main():
        return await asyncio.gather(*map(request, ["a", None, "b"]))

    assert_same(asyncio.run(main()), expected)


def test_a_request_is_untouched_by_what_other_threads_do_to_the_model(generator, z):
    learned(generator, "a", include="mapping")
    expected = generator(z)

    def meddle():
        learned(generator, "b")
        with pytest.raises(ValueError, match="in use"):
            leftmod.delete_adapter(generator, "a")

    with leftmod.use_adapter(generator, "a"), ThreadPoolExecutor() as pool:
        pool.submit(meddle).result()
        assert_same(generator(z), expected)
    assert not generator(z).equal(expected)
    leftmod.delete_adapter(generator, "a")


def test_blocks_nest_and_decide_what_is_merged_drawn_and_saved():
    model, x = with_tasks(nn.Linear(4, 4), "ab"), torch.randn(2, 4)
    a, base, b = one_by_one(model, ["a", None, "b"], lambda m: m(x))
    with leftmod.use_adapter(model, "a"):
        with leftmod.disable_adapter(model):
            assert_same(model(x), base)
            other = ThreadPoolExecutor().submit(model, x)
            assert_same(other.result(), b)
        assert_same([model(x), leftmod.merge(model)(x)], [a, a])
        assert_same(leftmod.adapter_state_dict(model), leftmod.adapter_state_dict(model, "a"))
    assert_same(model(x), b)


@torch.no_grad()
def test_a_compiled_model_follows_each_threads_task_in_one_graph():
    model, x, counter = with_tasks(nn.Linear(4, 4), "abc"), torch.randn(2, 4), CompileCounter()
    expected = dict(zip("abc", one_by_one(model, "abc", lambda m: m(x)), strict=True))
    compiled = torch.compile(nn.Sequential(model), backend=counter, fullgraph=True)
    compiled(x)
    all_inside = threading.Barrier(3)

    @torch.no_grad()
    def request(task):
        with leftmod.use_adapter(compiled, task):
            all_inside.wait(20)
            return compiled(x)

    with ThreadPoolExecutor(3) as pool:
        assert_same([*pool.map(request, "abc" * 10)], [*expected.values()] * 10)
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_are_kept_inside_a_block_and_nowhere_else(mode, computed):
    model, x = learned(nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 8, 8)
    with mode():
        assert_same(model(x), model(x))
        assert len(computed) == 2
        with leftmod.use_adapter(model, "default"):
            assert_same(model(x), model(x))
            kept = weakref.ref(model.weight)
        assert len(computed) == 3
    gc.collect()
    assert kept() is None


def fused_step(model):
    with torch.enable_grad():
        model.weight.sum().backward()
    assert model.weight.isfinite().all()
    torch.optim.Adam(trainable(model), 0.1, fused=True).step()
    model.zero_grad()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda model: trainable(model)[0].mul_(2),
        lambda model: model.load_state_dict(nn.Conv2d(4, 4, 3).state_dict(), strict=False),
        lambda model: model.bfloat16().float(),
    ],
)
@torch.no_grad()
def test_training_loading_and_casting_are_seen_inside_a_block(change):
    model = learned(nn.Conv2d(4, 4, 3))
    with leftmod.use_adapter(model, "default"):
        before = model.weight
        change(model)
        assert model.weight.equal(copy.deepcopy(model).weight)
        assert not model.weight.equal(before)


@torch.no_grad()
def test_outside_a_block_even_a_write_that_torch_cannot_see_counts():
    layer = nn.Linear(4, 4)
    array = layer.weight.detach().numpy()
    learned(layer, additive=False)(torch.ones(4))
    array *= 0
    assert not layer.weight.any()


def test_an_idle_task_follows_a_model_that_is_moved_inside_its_block():
    model = with_tasks(nn.Linear(4, 4), "ab")
    with leftmod.use_adapter(model, "a"):
        expected = model.weight.double()
        torch.testing.assert_close(model.double().weight, expected, rtol=1e-6, atol=1e-6)
        assert model.weight_left.choice().modulators[0].m_in.dtype == torch.float64


def test_a_compiled_generator_draws(generator):
    expected = leftmod.generate(learned(generator), [0], dtype=torch.float32)
    compiled = torch.compile(generator.train(), backend="eager")
    torch.testing.assert_close(leftmod.generate(compiled, [0], dtype=torch.float32), expected)
    assert generator.training


def test_code_that_the_compiler_gives_up_on_still_follows_its_task():
    class Awkward(nn.Linear):
        def forward(self, x):
            for _ in range(2):
                torch._dynamo.graph_break()
                x = x @ self.weight
            return x

    model, x = with_tasks(Awkward(4, 4), "ab"), torch.randn(2, 4)
    expected = one_by_one(model, ["a", None, "b"], lambda m: m(x))
    compiled = torch.compile(model, backend="eager")
    for task, output in zip(["a", None, "b"], expected, strict=True):
        with leftmod.use_adapter(model, task):
            assert_same(compiled(x), output)
