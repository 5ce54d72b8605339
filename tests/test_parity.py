"""Our networks against the outputs recorded from the upstream ones."""

import argparse

import pytest
import torch

import leftmod
from leftmod.adapters import modulators_of
from leftmod.metrics.lpips import LPIPS
from leftmod.models.patches import PatchDiscriminator, paper_tap
from leftmod.models.rosinality import generator_key
from tests.helpers import trainable

FACTORS = {
    "w_mul_out_dim": "m_out",
    "w_mul_in_dim": "m_in",
    "w_add_out_dim": "a_out",
    "w_add_in_dim": "a_in",
    "b_mul": "b_mul",
    "b_add": "b_add",
    "w_mul1_out_channel_wise": "m_out",
    "w_mul1_instance_wise": "m_inst",
    "w_add1_out_channel_bias": "a1_out",
    "w_add1_instance_bias": "a1_inst",
    "w_mul2_in_channel_wise": "m_in",
    "w_add2_in_channel_bias": "a2_in",
    "w_add2_instance_bias": "a2_inst",
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def case(shared):
    return lambda name: shared / "reference" / name / "manifest.json"


@pytest.fixture(scope="module")
def checkpoints(reference, case, tmp_path_factory):
    paths = {}
    for size in (32, 256):
        manifest = case(f"stylegan2-rosinality/{size}")
        content = {
            "g_ema": reference.load_state_dict(manifest, "generator"),
            "d": reference.load_state_dict(manifest, "discriminator"),
            "args": argparse.Namespace(size=size),
        }
        paths[size] = tmp_path_factory.mktemp("rosinality") / "base.pt"
        torch.save(content, paths[size])
    return paths


def load_official(modulator, key, state, prefix=""):
    ours = {FACTORS[k.removeprefix(prefix)]: v for k, v in state.items() if k.startswith(prefix)}
    is_bias = key.endswith("bias")
    modulator.load_factors({n: v for n, v in ours.items() if n.startswith("b_") == is_bias})


@pytest.mark.parametrize("size", [32, 256])
def test_rosinality_generator(reference, case, checkpoints, size):
    manifest = case(f"stylegan2-rosinality/{size}")
    io, generator = reference.load_io(manifest), leftmod.load_generator(checkpoints[size])
    w = generator.mapping(io["z"])
    reference.assert_matches(manifest, "w", w)
    reference.assert_matches(manifest, "image", generator(io["z"]))
    reference.assert_matches(manifest, "image", torch.cat([generator(z) for z in io["z"].split(1)]))
    truncated = generator.synthesis(io["w_mean"].lerp(w, 0.7))
    reference.assert_matches(manifest, "image_truncated", truncated)
    if size == 32:
        mixed = torch.stack([w] * 3 + [generator.mapping(io["z_mix"])] * 5, dim=1)
        reference.assert_matches(manifest, "image_mixed", generator.synthesis(mixed))


@pytest.mark.parametrize(("size", "suffix"), [(32, ""), (32, "_8"), (256, "")])
def test_rosinality_discriminator(reference, case, checkpoints, size, suffix):
    manifest = case(f"stylegan2-rosinality/{size}")
    images = reference.load_io(manifest)[f"d_input{suffix}"]
    logits = leftmod.load_discriminator(checkpoints[size])(images)
    reference.assert_matches(manifest, f"d_logits{suffix}", logits)


def test_parameter_counts(reference, case, checkpoints):
    counts = reference.load_manifest(case("lfs-gan/generator-256-rank1"))["parameter_counts"]
    generator = leftmod.load_generator(checkpoints[256])
    assert sum(p.numel() for p in generator.parameters()) == counts["base"]
    assert sum(p.numel() for p in trainable(leftmod.wrap(generator, rank=1))) == 108_446
    for additive, kind in ((True, "with_add"), (False, "without_add")):
        for rank, count in counts[kind].items():
            leftmod.wrap(generator, int(rank), task=f"{kind} {rank}", additive=additive)
            assert sum(p.numel() for p in trainable(generator)) == count


def test_modulators(reference, case):
    manifest = case("lfs-gan/modulators")
    io, configs = reference.load_io(manifest), reference.load_manifest(manifest)["config"]
    assert len(configs) == 16
    for part, config in configs.items():
        layer = torch.nn.Module()
        for name in ("weight", "bias"):
            if f"{part}.{name}" in io:
                setattr(layer, name, torch.nn.Parameter(io[f"{part}.{name}"]))
        activation = "relu" if config.get("left_use_act") else "identity"
        leftmod.wrap(layer, config["rank"], additive=config["left_use_add"], activation=activation)
        for key, modulator in modulators_of(layer, "default").items():
            load_official(modulator, key, reference.load_state_dict(manifest, part))
            reference.assert_matches(manifest, f"{part}.{key}_out", getattr(layer, key))


@pytest.mark.parametrize(("size", "rank"), [(32, 3), (256, 1)])
def test_adapted_generator(reference, case, checkpoints, size, rank):
    manifest = case(f"lfs-gan/generator-{size}-rank{rank}")
    state = reference.load_state_dict(manifest, "adapter")
    generator = leftmod.wrap(leftmod.load_generator(checkpoints[size]), rank)
    for key, modulator in modulators_of(generator, "default").items():
        prefix = generator_key(key).rpartition(".")[0] + ".weight_modulation."
        load_official(modulator, key, state, prefix)
    w, features = generator.mapping(reference.load_io(manifest)["z"]), []
    reference.assert_matches(manifest, "w", w)
    reference.assert_matches(manifest, "image", generator.synthesis(w, features))
    for index, feature in enumerate(features):
        reference.assert_matches(manifest, f"feature_{index}", feature)


def test_patch_discriminator(reference, case, checkpoints):
    manifest = case("lfs-gan/patch-discriminator-256")
    trunk = leftmod.load_discriminator(checkpoints[256])
    patches = PatchDiscriminator(trunk, range(paper_tap(trunk), paper_tap(trunk) + 4))
    state = reference.load_state_dict(manifest, "extra")
    for index, head in enumerate(patches.heads):
        head.weight.copy_(state[f"new_conv.{index}.0.weight"])
        head.bias.copy_(state[f"new_conv.{index}.1.bias"])
    images = reference.load_io(manifest)["d_input"]
    reference.assert_matches(manifest, "d_logits", trunk(images))
    for index, logits in enumerate(patches.maps(images)):
        reference.assert_matches(manifest, f"patch_logits_{index}", logits)


def test_lpips(reference, shared, vgg):
    manifest = next((shared / "reference" / "metrics").glob("*/manifest.json"))
    embedded = LPIPS()(reference.load_io(manifest)["images"])
    reference.assert_matches(manifest, "distances", torch.cdist(*[embedded.double()] * 2).square())
