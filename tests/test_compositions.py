"""Any stack of wrappers, hooks and adapters computes what a plain model of the weights does."""

import copy
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

import accelerate
import diffusers
import peft
import pytest
import safetensors.torch
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.func import functional_call
from torch.testing import assert_close

import leftmod
from leftmod.utils.seeding import seeded
from leftmod.utils.wrappers import bare, named_layers
from tests.helpers import learned, tiny_generator, trainable


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [4], "layers_per_block": 1, "norm_num_groups": 2}
    with seeded(0):
        return diffusers.UNet2DModel(4, **blocks, **sizes, mid_block_type=None)


def transformer():
    with seeded(0):
        layers = [nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True) for _ in range(2)]
        return nn.Sequential(*layers)


# Each model, its input, a part that can be wrapped, and another layer. PEFT takes no affine.
MODELS = {
    "unet": (
        unet,
        (2, 3, 4, 4),
        "down_blocks.0.resnets.0",
        "time_embedding.linear_1",
    ),
    "transformer": (transformer, (2, 3, 8), "0", "1.linear2"),
    "stylegan2": (
        lambda: tiny_generator(widths=(4, 4)),
        (2, 8),
        "synthesis.convs.1",
        "synthesis.to_rgbs.0.affine",
    ),
}
STEPS = ["wrap", "load", "blend", "lora", "compile", "compile a part", "checkpoint", "offload"]
STEPS += ["cast", "save an adapter", "save a state dict", "save with Accelerate", "copy"]
BLENDS = st.dictionaries(st.sampled_from("abc"), st.sampled_from([-0.5, 0.5, 1.0]), min_size=1)


def run(model, x):
    return model(x, 10).sample if x.ndim == 4 else model(x)


def by_hand(base, f):
    """LeFT's equations, entry by entry."""
    if "b_mul" in f:
        return base * f["b_mul"] + f["b_add"]
    if "a_out" in f:
        return base * (f["m_out"] @ f["m_in"].T) + f["a_out"] @ f["a_in"].T
    inner = (f["m_out"] @ f["m_inst"] + f["a1_out"] @ f["a1_inst"].T).relu()
    gamma = sum(f["m_in"][None, :, s, None] * each[:, None] for s, each in enumerate(inner))
    return (base.flatten(2) * gamma + f["a2_in"] @ f["a2_inst"].T).view(base.shape)


class Stack:
    def __init__(self, kind, folder):
        self.build, shape, self.part, self.layer = MODELS[kind]
        self.model, self.plain, self.folder = self.build(), self.build(), folder
        self.x, self.tasks, self.blend, self.done = torch.randn(shape), {}, {}, set()
        self.lora = {}

    def wrap(self, data, folder=None):
        task, rank = "abcdef"[len(self.tasks)], data.draw(st.integers(1, 2))
        include = data.draw(st.sampled_from([[self.part], [self.part, self.layer], [self.layer]]))
        source = learned(self.build() if folder else self.model, task, rank=rank, include=include)
        if folder:
            leftmod.load_adapter(self.model, leftmod.save_adapter(source, folder), trainable=True)
        self.tasks[task], self.blend = leftmod.adapter_state_dict(source), {task: 1.0}

    def take(self, step, data):
        model, path = self.model, Path(tempfile.mkdtemp(dir=self.folder))
        # These need the weights in memory, as they do in a model with no adapters.
        if "offload" in self.done and step in ("offload", "cast", "lora", "copy", *STEPS[9:12]):
            return
        if step == "wrap" and len(self.tasks) < 6:
            self.wrap(data)
        elif step == "load" and len(self.tasks) < 6:
            self.wrap(data, path)
        elif step == "blend":
            blend = {t: weight for t, weight in data.draw(BLENDS).items() if t in self.tasks}
            leftmod.set_adapter(model, blend)
            self.blend = blend
        elif step == "lora" and "affine" not in self.layer and not self.lora:
            factors = trainable(model)
            config = peft.LoraConfig(r=2, target_modules=[self.layer], init_lora_weights=False)
            layer = peft.inject_adapter_in_model(config, bare(model)).get_submodule(self.layer)
            self.lora = {f"{self.layer}.weight": layer.get_delta_weight("default").detach()}
            for factor in factors:  # PEFT has frozen them.
                factor.requires_grad_()
        elif step == "compile" and bare(model) is model:
            self.model = torch.compile(model, backend="eager")
        elif step in ("compile a part", "checkpoint") and step not in self.done:
            part = bare(model).get_submodule(self.part)
            new = (
                checkpoint_wrapper(part)
                if step == "checkpoint"
                else torch.compile(part, backend="eager")
            )
            bare(model).set_submodule(self.part, new)
        elif (
            step == "offload"
        ):  # Accelerate must be told of the modules that read a child's weight.
            state = dict(nn.Module.named_parameters(inner := bare(model), remove_duplicate=False))
            whole = {"preload_module_classes": ["MultiheadAttention"]}
            accelerate.cpu_offload(inner, "cpu", state_dict=state, **whole)
        elif step == "cast":
            self.x, _, _ = self.x.double(), model.double(), self.plain.double()
        elif step == "save an adapter":
            for task in self.blend:
                leftmod.save_adapter(model, path / task, task)
                fresh = leftmod.load_adapter(self.build(), path / task)
                assert_close(leftmod.adapter_state_dict(fresh), self.tasks[task], check_dtype=False)
        elif step == "save a state dict":
            safetensors.torch.save_model(model, path / "state")
            self.load_again(lambda: safetensors.torch.load_model(model, path / "state"))
        elif step == "save with Accelerate":
            accelerate.utils.save(model.state_dict(), path / "state")
            self.load_again(lambda: model.load_state_dict(torch.load(path / "state")))
        elif step == "copy":
            self.model = copy.deepcopy(model)
        self.done.add(step)

    def load_again(self, load):
        for other in self.tasks.keys() - self.blend.keys() if self.blend else ():
            leftmod.set_adapter(self.model, other)
            with pytest.raises(ValueError, match="holds the factors of"):
                load()
        leftmod.set_adapter(self.model, self.blend)
        load()

    def expected(self):
        """Return the plain model's output, and the gradients of its input and of each factor."""
        x, base = self.x.clone().requires_grad_(), dict(self.plain.named_parameters())
        weights, leaves = {key: value + self.lora.get(key, 0) for key, value in base.items()}, {}
        for task, strength in self.blend.items():
            grouped = {}
            for name, value in self.tasks[task].items():
                key, _, factor = name.rpartition(".")
                leaves[task, key, factor] = value.to(x, copy=True).requires_grad_()
                grouped.setdefault(key, {})[factor] = leaves[task, key, factor]
            for key, factors in grouped.items():
                weights[key] = weights[key] + strength * (by_hand(base[key], factors) - base[key])
        output = run(lambda *inputs: functional_call(self.plain, weights, inputs), x)
        output.sin().sum().backward()
        return output, x.grad, {name: leaf.grad for name, leaf in leaves.items()}

    def check(self, scoped):
        expected, gradient, gradients = self.expected()
        x, close = self.x.clone().requires_grad_(), {"rtol": 2e-3, "atol": 2e-3}
        with leftmod.use_adapter(self.model, self.blend) if scoped else nullcontext():
            output = run(self.model, x)
        with leftmod.disable_adapter(self.model):
            output.sin().sum().backward()
        assert_close([output, x.grad], [expected, gradient], **close)
        layers = dict(named_layers(self.model))
        for (task, key, name), value in gradients.items() if "offload" not in self.done else ():
            modulator = layers[f"{key}_left"].modulator(task)
            if (factor := getattr(modulator, name)).requires_grad:
                assert_close(factor.grad / modulator._unit_of(name), value, **close)


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=int(os.environ.get("EXAMPLES", 3)), phases=[Phase.generate])
@given(data=st.data())
def test_outputs_and_gradients_are_those_of_weights_computed_by_hand(kind, data):
    torch.manual_seed(0)
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        stack, steps = Stack(kind, folder), data.draw(st.permutations(["wrap", *STEPS]))
        for step in steps[: data.draw(st.integers(4, len(steps)))]:
            try:
                stack.take(step, data)
            except ValueError as refusal:
                assert "offload" in stack.done and "before offloading" in str(refusal)
        stack.check(scoped=data.draw(st.booleans()))
