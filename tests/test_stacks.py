"""Inside other people's training stacks, an adapter gives the right result or a clear error."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import leftmod
from leftmod.store.adapter import Adapter
from leftmod.store.factors import Factors
from tests.helpers import assert_same, learned, on_two_processes, snapshot, tiny_unet, trainable


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Sequential(nn.Linear(4, 4)))


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["to_q", "conv1"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


@torch.no_grad()
def denoised(unet):
    return unet(torch.linspace(-1, 1, 768).view(1, 3, 16, 16), 10).sample


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "data": lambda layer: layer.weight.data.copy_(torch.ones(4, 4)),
    "new data": lambda layer: setattr(layer.bias, "data", torch.ones(4)),
    "an item": lambda layer: layer.weight.__setitem__(0, 1),
    "a view": lambda layer: layer.weight.detach().T.chunk(2)[0][1].zero_(),
    "out": lambda layer: torch.ones(4, out=layer.bias),
    "inplace": lambda layer: nn.functional.relu(layer.weight, inplace=True),
    "foreach": lambda layer: torch._foreach_add_([layer.weight], 1),
    "init": lambda layer: nn.init.kaiming_uniform_(layer.weight),
    "reset": lambda layer: layer.reset_parameters(),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(0),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(2 * layer.weight)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@torch.no_grad()
def test_a_write_is_refused_under_a_task_and_reaches_the_base_without_one(write):
    layer = learned(nn.Linear(4, 4))
    before = snapshot(layer)
    with pytest.raises((RuntimeError, ValueError), match=r"disable_adapter|read-only"):
        write(layer)
    assert_same(snapshot(layer), before)
    with leftmod.disable_adapter(layer):
        write(layer)
    assert not all(value.equal(before[key]) for key, value in layer.state_dict().items())


def test_a_weight_is_an_ordinary_tensor_to_read():
    layer = learned(nn.Linear(4, 4))
    weight, expected = layer.weight, leftmod.merge(layer).weight
    assert type(2 * weight) is type(weight.clone()) is torch.Tensor
    assert_same(torch.cat([weight, weight.clone().zero_()])[:4], expected)
    assert_same(pickle.loads(pickle.dumps(weight.detach())), expected)
    assert_same(torch.autograd.grad(weight.sum(), weight)[0], torch.ones(4, 4))
    with pytest.raises(RuntimeError, match="disable_adapter"):
        layer.weight.requires_grad = True
    for normalise in (nn.utils.weight_norm, nn.utils.parametrizations.spectral_norm):
        with pytest.raises(RuntimeError, match=r"before leftmod\.wrap"):
            normalise(layer)
    assert_same(layer.weight, expected)


def test_accelerate_and_assigning_loads_move_the_stored_weight():
    from accelerate.utils import set_module_tensor_to_device

    layer = learned(nn.Linear(4, 4))
    stored, expected = dict(layer.named_parameters())["weight"], layer.weight.clone()
    layer.load_state_dict(snapshot(layer), assign=True)
    set_module_tensor_to_device(layer, "weight", "cpu", stored.detach().double())
    assert_same(layer.weight, expected)


@pytest.mark.parametrize(
    "wrapper", [checkpoint_wrapper, nn.DataParallel, lambda m: torch.compile(m, backend="eager")]
)
def test_a_wrapper_around_any_part_changes_no_name(wrapper):
    def wrapped():
        model = mlp()
        model[2] = wrapper(model[2])
        return wrapper(model)

    x, source = torch.randn(2, 4), learned(wrapped(), include="2.0")
    assert {key.rpartition(".")[0] for key in leftmod.adapter_state_dict(source)} == {
        "2.0.weight",
        "2.0.bias",
    }
    leftmod.save_adapter(source, "a")
    for model in (mlp(), wrapped()):
        assert_close(leftmod.load_adapter(model, "a")(x), source(x))
    other = wrapped()
    [*other.parameters()][-1].data += 1
    with pytest.raises(ValueError, match="other weights"):
        leftmod.load_adapter(other, "a")


def test_an_adapter_that_was_stored_with_a_wrappers_names_opens(tmp_path):
    source, x = learned(mlp()), torch.randn(2, 4)
    adapter = Adapter.of(source, None)
    factors = Factors.of({k.replace("2.0", "2._orig_mod.0"): x for k, x in adapter.factors.items()})
    config = copy.replace(adapter.config, checksum=factors.checksum("relu"))
    Adapter(config, factors).write(tmp_path)
    assert_same(leftmod.load_adapter(mlp(), tmp_path)(x), source(x))


def test_a_lora_and_a_task_add_up_in_either_order_and_fuse_after_a_merge():
    alone = learned(tiny_unet())
    expected, keys = denoised(alone), leftmod.adapter_state_dict(alone).keys()
    both = denoised(with_lora(alone))
    assert not torch.allclose(both, expected, atol=1e-3)
    leftmod.save_adapter(alone, "a")
    assert_same(denoised(leftmod.load_adapter(tiny_unet(), "a")), expected)
    assert_close(denoised(leftmod.load_adapter(with_lora(tiny_unet()), "a")), both)
    assert leftmod.adapter_state_dict(leftmod.wrap(with_lora(tiny_unet()))).keys() == keys

    def fused(model):
        for layer in model.modules():
            getattr(layer, "merge", int)()
        return denoised(model)

    assert_close(fused(leftmod.merge(alone)), both, atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match=r"leftmod\.merge"):
        fused(alone)
    assert_same(denoised(alone), both)


def test_fused_attention_is_refused_in_either_order_and_works_on_a_merged_model():
    import diffusers

    def unet():
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [8], "norm_num_groups": 4, "cross_attention_dim": 8}
        return diffusers.UNet2DConditionModel(8, **blocks, **sizes, layers_per_block=1)

    inputs, model, fused = (torch.randn(1, 4, 8, 8), 1, torch.randn(1, 2, 8)), unet(), unet()
    expected, merged = learned(model)(*inputs).sample, leftmod.merge(model)
    merged.fuse_qkv_projections()
    assert_close(merged(*inputs).sample, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="Fused attention"):
        model.fuse_qkv_projections()
    assert_same(model(*inputs).sample, expected)
    fused.fuse_qkv_projections()
    with pytest.raises(ValueError, match="Fused attention"):
        leftmod.wrap(fused)
    fused.unfuse_qkv_projections()
    leftmod.wrap(fused)


@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_base_in_float8_trains_and_shares_its_adapters(storage):
    def cast(unet):
        unet.enable_layerwise_casting(storage_dtype=storage, compute_dtype=torch.float32)
        return unet

    model = learned(cast(tiny_unet()))
    model(torch.randn(1, 3, 16, 16), 1).sample.sum().backward()
    assert all(p.grad is not None and p.dtype == torch.float32 for p in trainable(model))
    full = leftmod.load_adapter(tiny_unet(), leftmod.save_adapter(model, "a"))
    again = leftmod.load_adapter(cast(tiny_unet()), leftmod.save_adapter(full, "b"))
    assert_same([denoised(again), denoised(cast(full))], [denoised(model)] * 2)
    other = tiny_unet()
    other.conv_out.weight.data.normal_()
    with pytest.raises(ValueError, match="other weights"):
        leftmod.load_adapter(cast(other), "b")


@pytest.mark.parametrize(
    "route",
    [
        lambda state: safetensors.torch.load(safetensors.torch.save(state)),
        lambda state: {key: value.bfloat16() for key, value in state.items()},
        lambda state: {key: 0.3 * value + 0.7 * value for key, value in state.items()},
    ],
)
def test_a_state_dict_names_its_task_by_any_route(route):
    first, second = "x" * 80 + "a", "x" * 80 + "b"
    model = learned(learned(mlp(), second), first)
    state, before = route(snapshot(model)), leftmod.adapter_state_dict(model, second)
    model.load_state_dict(state)
    leftmod.set_adapter(model, second)
    with pytest.raises(ValueError, match=r"factors of \['xxx"):
        model.load_state_dict(state)
    assert_same(leftmod.adapter_state_dict(model), before)


def test_save_pretrained_bakes_the_task_in_until_the_model_is_unwrapped():
    import diffusers

    unet = tiny_unet()
    base, expected = denoised(unet), denoised(learned(unet))
    diffusers.DDPMPipeline(copy.deepcopy(unet), diffusers.DDPMScheduler()).save_pretrained("a")
    assert_close(denoised(diffusers.DDPMPipeline.from_pretrained("a").unet), expected)
    assert type(leftmod.unwrap(unet)) is diffusers.UNet2DModel
    assert_same(denoised(unet), base)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("scoped", [False, True])
def test_a_recomputed_backward_pass_belongs_to_the_task_of_its_forward_pass(reentrant, scoped):
    model, x = learned(learned(mlp(), "a"), "b"), torch.randn(3, 4, requires_grad=True)

    def gradients(run):
        losses, inputs = [], [x]
        for task in ("a", None, {"a": 0.5, "b": 1}, "b"):
            if scoped:
                with leftmod.use_adapter(model, task):
                    losses.append(run(x).square().sum())
            else:
                leftmod.set_adapter(model, task)
                losses.append(run(x).square().sum())
        leftmod.set_adapter(model, {"a": 1, "b": 2})
        inputs += trainable(model)
        sum(losses).backward()
        found = [each.grad for each in inputs]
        for each in inputs:
            each.grad = None
        return found

    assert_close(
        gradients(lambda x: checkpoint(model, x, use_reentrant=reentrant)), gradients(model)
    )


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_regions_keep_their_tasks_in_another_thread_and_after_a_deletion(outer, inner):
    def gradient(first, second):
        def body(x):
            with leftmod.use_adapter(model, "b"):
                x = second(model, x)
            return model(second(model, x))

        model, x = learned(learned(mlp(), "b"), "a"), torch.ones(3, 4, requires_grad=True)
        loss = ThreadPoolExecutor().submit(first, body, x).result().sum()
        leftmod.set_adapter(model, None)
        leftmod.delete_adapter(model, "a")
        loss.backward()
        return x.grad

    regions = (partial(checkpoint, use_reentrant=each) for each in (outer, inner))
    assert_close(gradient(*regions), gradient(*[lambda f, x: f(x)] * 2))


def test_a_distributed_checkpoint_which_loads_in_place_does_not_touch_another_task():
    from torch.distributed import checkpoint as saving
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    model = learned(learned(mlp(), "b"), "a")
    saving.save(get_model_state_dict(model), checkpoint_id="saved")
    saving.load(get_model_state_dict(model), checkpoint_id="saved")
    leftmod.set_adapter(model, "b")
    before = snapshot(model)
    with pytest.raises(saving.CheckpointException, match="task=b"):
        saving.load(get_model_state_dict(model), checkpoint_id="saved")
    assert_same(snapshot(model), before)


def test_an_offloaded_task_is_saved_whole_or_refused():
    from accelerate import cpu_offload

    model, on_disk = learned(mlp()), learned(tiny_unet())
    expected = leftmod.adapter_state_dict(model)
    leftmod.save_adapter(cpu_offload(model, "cpu", offload_buffers=True), "a")
    assert_same(leftmod.adapter_state_dict(leftmod.load_adapter(mlp(), "a")), expected)
    options = {"offload_type": "leaf_level", "offload_to_disk_path": "disk"}
    on_disk.enable_group_offload(torch.device("cpu"), **options)
    with pytest.raises(ValueError, match="offloaded to disk"):
        leftmod.save_adapter(on_disk, "b")


def test_a_layer_is_pruned_under_its_task_and_a_fused_lora_is_refused():
    from torch.nn.utils import prune

    layer, unet = learned(nn.Linear(4, 4)), with_lora(tiny_unet())
    expected = layer.weight.clone()
    assert_same(prune.identity(layer, "weight").weight, expected)
    unet.mid_block.attentions[0].to_q.merge()
    with pytest.raises(ValueError, match="A LoRA is fused"):
        leftmod.wrap(unet)


def test_patterns_may_be_spelled_as_in_peft_and_each_must_match():
    model = leftmod.wrap(tiny_unet(), include=["to_q", "to_out.0"], exclude=["mid_block", "norm1"])
    names = {key.rsplit(".", 2)[0] for key in leftmod.adapter_state_dict(model)}
    assert len(names) == 6 and all(name.endswith((".to_q", ".to_out.0")) for name in names)
    for options in ({"include": ["to_q", "to_z"]}, {"exclude": "to_z"}):
        with pytest.raises(ValueError, match="No layer matches 'to_z'"):
            leftmod.wrap(tiny_unet(), **options)


def test_ddp_and_fsdp_train_as_one_process_does_and_refuse_a_task_that_they_miss(tmp_path):
    on_two_processes("train_in_parallel", tmp_path)


def test_an_adapted_modules_class_builds_plain_ones():
    unet = learned(tiny_unet())
    assert type(type(unet.conv_in)(1, 1, 3)) is nn.Conv2d
    assert (
        type(unet).from_config(unet.config).state_dict().keys() == tiny_unet().state_dict().keys()
    )


def test_a_large_convolution_keeps_no_adapted_weight_and_has_the_same_gradients(monkeypatch):
    layer, x = learned(nn.Conv2d(256, 256, 3)), torch.randn(1, 256, 4, 4, requires_grad=True)

    def largest_kept_and_gradients():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            loss = layer(x).square().sum()
        return max(sizes), torch.autograd.grad(loss, [x, *trainable(layer)])

    kept, gradients = largest_kept_and_gradients()
    monkeypatch.setattr("leftmod.injection._LARGE", 2**30)
    otherwise, expected = largest_kept_and_gradients()
    assert kept <= x.numel() < otherwise
    assert_close(gradients, expected)
