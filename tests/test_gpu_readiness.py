"""What keeps a GPU busy, as far as a CPU can check it."""

import pytest
import torch
from accelerate import PartialState
from torch.amp import GradScaler
from torch.utils._python_dispatch import TorchDispatchMode

import leftmod
from funit.recipes import Adversarial
from funit.settings import FunitSettings
from funit.training import build
from leftmod.inference.view import GeneratorView
from leftmod.jobs.train import recipe_for
from leftmod.settings import TrainSettings
from leftmod.training import Step
from leftmod.training.average import MovingAverage
from leftmod.training.stepper import is_replayable
from tests.helpers import tiny_generator, tiny_pipeline, tiny_swin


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


def step_without_waiting(recipe, batch):
    average, scaler = MovingAverage(recipe.averaged()), GradScaler(enabled=False)
    step = Step(0, [(batch, 1.0)], PartialState(cpu=True), torch.float32, scaler)
    with NoWaiting():  # The first step runs every regulariser.
        recipe.step(step)
        average.update(recipe.half_life(1))
    assert step.losses and all(loss.isfinite() for loss in step.losses.values())
    assert is_replayable(recipe)


@pytest.mark.parametrize("name", ["fast", "paper"])
@pytest.mark.parametrize("base", [tiny_generator, tiny_swin, tiny_pipeline])
def test_a_step_never_waits_for_the_device(base, name, vgg):
    model = base()
    if base is tiny_pipeline:
        model = leftmod.formats.pipelines.from_pipeline(model)
    shots = torch.randint(256, (4, 3, *GeneratorView(model).size), dtype=torch.uint8)
    recipe, _ = recipe_for(leftmod.wrap(model), None, shots, TrainSettings(recipe=name, steps=4))
    step_without_waiting(recipe, list(recipe.data[:4]))


def test_a_funit_step_never_waits_for_the_device():
    settings, images = FunitSettings(size=16), torch.randint(256, (2, 2, 3, 16, 16)).byte()
    recipe = Adversarial(*build(settings, 3), settings, tuple(images))
    step_without_waiting(recipe, (*images, *torch.randint(3, (2, 2))))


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


def test_an_adapted_generator_compiles_to_one_graph():
    model = leftmod.wrap(tiny_generator())
    z = torch.randn(2, model.z_dim)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(z), model(z))
