"""What keeps a GPU busy, as far as a CPU can check it."""

from functools import partial

import pytest
import torch
from accelerate import PartialState
from torch._subclasses import FakeTensorMode
from torch.amp import GradScaler
from torch.utils._python_dispatch import TorchDispatchMode

import leftmod
from funit import bottleneck
from funit.recipes import Adversarial
from funit.settings import FunitSettings
from funit.training import build
from leftmod.formats.pipelines import from_pipeline
from leftmod.inference.view import GeneratorView
from leftmod.jobs.train import recipe_for
from leftmod.models import spectral
from leftmod.models.stylegan2 import DiscriminatorConfig
from leftmod.models.styleswin import WaveletDiscriminator
from leftmod.settings import DEFAULT_STEPS, TrainSettings
from leftmod.training import Step
from leftmod.training.average import MovingAverage
from leftmod.training.stepper import is_replayable
from leftmod.utils.devices import fastest_dtype
from tests.helpers import tiny_discriminator, tiny_generator, tiny_pipeline, tiny_swin


class NoWaiting(TorchDispatchMode):
    """Fails where the host would read a value, learn a shape, or send a list to the device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        assert name != "_local_scalar_dense" and not (name == "lift_fresh" and args[0].ndim), op
        if name == "index":
            assert all(each is None or each.dtype != torch.bool for each in args[1])
        else:
            assert torch.Tag.dynamic_output_shape not in op.tags, op
        return op(*args, **(kwargs or {}))


def step_without_waiting(recipe, batch, replayable=True):
    average, scaler = MovingAverage(recipe.averaged()), GradScaler(enabled=False)
    step = Step(0, [(batch, 1.0)], PartialState(cpu=True), torch.float32, scaler)
    with NoWaiting():  # The first step runs every regulariser.
        recipe.step(step)
        average.update(recipe.half_life(1))
    assert step.losses and all(loss.isfinite() for loss in step.losses.values())
    assert is_replayable(recipe) == replayable


@pytest.mark.parametrize("name", ["fast", "paper"])
@pytest.mark.parametrize("base", [tiny_generator, tiny_swin, tiny_pipeline])
def test_a_step_never_waits_for_the_device(base, name, vgg):
    model = base()
    if base is tiny_pipeline:
        model = from_pipeline(model)
    shots = torch.randint(256, (4, 3, *GeneratorView(model).size), dtype=torch.uint8)
    recipe, _ = recipe_for(leftmod.wrap(model), None, shots, TrainSettings(recipe=name, steps=4))
    step_without_waiting(recipe, list(recipe.data[:4]))


def test_a_funit_step_never_waits_for_the_device():
    settings, images = (
        FunitSettings(preset="small", size=16),
        torch.randint(256, (2, 2, 3, 16, 16)).byte(),
    )
    recipe = Adversarial(*build(settings, 3), settings, tuple(images))
    step_without_waiting(recipe, (*images, *torch.randint(3, (2, 2))))


@pytest.mark.parametrize("warm_up", [0, 1])
def test_a_bottleneck_step_never_waits_for_the_device(warm_up, monkeypatch):
    monkeypatch.setattr(bottleneck, "WARM_UP_STEPS", warm_up)
    settings, images = FunitSettings(size=16, width=2), torch.randint(256, (2, 2, 3, 16, 16)).byte()
    recipe = bottleneck.Bottleneck(build(settings, 3)[0], settings, tuple(images))
    assert recipe.needs_game  # It is read once.
    step_without_waiting(recipe, [*images], replayable=False)


def test_a_step_that_runs_a_strangers_code_is_not_replayed():
    class Stranger(torch.nn.Identity):
        pass

    generator, shots = leftmod.wrap(tiny_generator()), torch.randint(256, (4, 3, 16, 16)).byte()
    recipe, _ = recipe_for(generator, None, shots, TrainSettings(steps=1))
    with generator.mapping.register_forward_hook(lambda *_: None):
        assert not is_replayable(recipe)
    assert is_replayable(recipe)
    generator.mapping.layers.append(Stranger())
    assert not is_replayable(recipe)


def translation(preset):
    translator = build(FunitSettings(preset=preset, size=16, width=2), 3)[0]
    return translator, torch.randn(2, 3, 16, 16), torch.randn(1, 3, 16, 16)


def funit_discriminator():
    return (
        build(FunitSettings(preset="small", size=16, width=2), 3)[1],
        torch.randn(2, 3, 16, 16),
        torch.arange(2),
    )


@pytest.mark.parametrize(
    "case",
    [
        lambda: (leftmod.wrap(tiny_generator(widths=(4, 4))).train(), torch.randn(2, 8)),
        lambda: (tiny_swin(2), torch.randn(2, 8)),
        lambda: (tiny_discriminator(), torch.randn(4, 3, 16, 16)),
        lambda: (
            WaveletDiscriminator(DiscriminatorConfig(widths=(4, 4))),
            torch.randn(4, 3, 16, 16),
        ),
        partial(translation, "small"),
        partial(translation, "fast"),
        funit_discriminator,
    ],
)
def test_a_network_compiles_to_one_graph(case):
    network, *inputs = case()
    compiled, outputs = torch.compile(network, fullgraph=True, backend="eager"), []
    for each in (compiled, network):
        torch.manual_seed(0)
        outputs.append(each(*inputs))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def on_a_fake_gpu(job, module):
    """Fake tensors have no values, and refuse to mix devices as real ones do."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        copies = [each.model for each in vars(module).values() if isinstance(each, GeneratorView)]
        for layer in torch.nn.ModuleList([module, *copies]).modules():
            for own in (layer._parameters, layer._buffers):
                for name, tensor in own.items():
                    if tensor is not None:
                        fake = mode.from_tensor(tensor.detach()).to("cuda")
                        own[name] = fake.requires_grad_(tensor.requires_grad)
        return job()


class Losses(Step):
    """Takes a step's forward passes. A backward one would need the device's own thread."""

    def play(self, game, *players):
        self.losses |= {name: x for each in game(self.passes[0][0]) for name, x in each.items()}


@pytest.mark.parametrize(
    ("base", "name"),
    [(tiny_generator, name) for name in DEFAULT_STEPS]
    + [(tiny_swin, "fast"), (tiny_pipeline, "fast")],
)
def test_a_step_keeps_every_tensor_on_the_gpu(base, name, vgg):
    model = from_pipeline(base()) if base is tiny_pipeline else base()
    shots = torch.randint(256, (4, 3, *GeneratorView(model).size), dtype=torch.uint8)
    recipe, _ = recipe_for(leftmod.wrap(model), None, shots, TrainSettings(recipe=name, steps=1))

    def job():
        step = Losses(
            1, [([recipe.data.tensors[0][:4].to("cuda")], 1.0)], None, torch.float32, None
        )
        recipe.step(step)
        return step.losses

    losses = on_a_fake_gpu(job, recipe)
    assert losses and all(loss.is_cuda for loss in losses.values())


@pytest.mark.parametrize("kind", ["game", "warm-up", "adversarial"])
def test_a_funit_step_keeps_every_tensor_on_the_gpu(kind, monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", lambda _, x, **__: [x])  # The penalty's backward.
    settings = FunitSettings(preset="small" if kind == "adversarial" else "fast", size=16, width=2)
    images, labels = torch.randint(256, (2, 2, 3, 16, 16)).byte(), torch.randint(3, (2, 2))
    translator, discriminator = build(settings, 3)
    if discriminator is None:
        recipe, batch = bottleneck.Bottleneck(translator, settings, tuple(images)), [*images]
        assert recipe.needs_game  # It is read once.
    else:
        recipe = Adversarial(translator, discriminator, settings, tuple(images))
        batch = [*images, *labels]

    def job():
        index = bottleneck.WARM_UP_STEPS if kind == "game" else 1
        step = Losses(index, [([x.to("cuda") for x in batch], 1.0)], None, torch.float32, None)
        recipe.step(step)
        return step.losses

    losses = on_a_fake_gpu(job, recipe)
    assert losses and all(loss.is_cuda for loss in losses.values())


def test_the_spectral_sampler_keeps_every_tensor_on_the_gpu():
    def job():
        noise = torch.randn(2, 3, 8, 8).to("cuda")
        return spectral.sample(lambda x, _: x / 2, noise, [0.1, 1.0, 10.0], 3)

    assert on_a_fake_gpu(job, torch.nn.Identity()).is_cuda


def test_a_compiled_run_takes_the_same_steps_and_leaves_the_generator_plain(shots, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(real, backend=backend))
    plain, compiled = (
        leftmod.train(f"{each}", shots, tiny_generator(widths=(4, 4)), steps=2, compile=each)
        for each in (False, True)
    )
    torch.testing.assert_close(
        *map(leftmod.adapter_state_dict, (plain, compiled)), atol=1e-3, rtol=0
    )
    count = len(graphs)
    leftmod.generate(compiled, range(3))
    assert len(graphs) == count > 0
    with pytest.raises(ValueError, match="is for --recipe fast"):
        TrainSettings(recipe="paper", compile=True)


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("Intel Xeon", ["avx512_bf16"], torch.float32),
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], torch.bfloat16),
        ("AMD EPYC", ["avx512_bf16"], torch.bfloat16),
        ("AMD EPYC", [], torch.float32),
    ],
)
def test_a_processor_gets_the_precision_that_it_is_faster_in(name, flags, expected, monkeypatch):
    found = {"cpu_name": name} | dict.fromkeys(flags, True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    assert fastest_dtype(torch.device("cpu")) == expected
