"""Our networks against the outputs recorded from the upstream ones."""

import argparse
import shutil

import pytest
import torch

import leftmod
from leftmod.adapters import modulators_of
from leftmod.formats.lfs_gan import FACTORS
from leftmod.metrics.lpips import LPIPS
from leftmod.models.patches import PatchDiscriminator, taps_from_32
from tests.helpers import load_factors, trainable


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


def load_official(modulator, key, state):
    ours = {FACTORS[name]: factor for name, factor in state.items()}
    is_bias = key.endswith("bias")
    load_factors(modulator, {n: v for n, v in ours.items() if n.startswith("b_") == is_bias})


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
    torch.save({"g_ema": reference.load_state_dict(manifest, "adapter")}, "babies.pt")
    generator = leftmod.load_adapter(leftmod.load_generator(checkpoints[size]), "babies.pt")
    assert leftmod.list_adapters(generator) == ["babies"]
    w, features = generator.mapping(reference.load_io(manifest)["z"]), []
    reference.assert_matches(manifest, "w", w)
    reference.assert_matches(manifest, "image", generator.synthesis(w, features))
    for index, feature in enumerate(features):
        reference.assert_matches(manifest, f"feature_{index}", feature)


def test_patch_discriminator(reference, case, checkpoints):
    manifest = case("lfs-gan/patch-discriminator-256")
    trunk = leftmod.load_discriminator(checkpoints[256])
    patches = PatchDiscriminator(trunk, range(first := taps_from_32(trunk)[0], first + 4))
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


def check_nvidia(reference, manifest, path):
    io = reference.load_io(manifest)
    z, labels, d_labels = io["z"], *(io[k].argmax(1) if k in io else None for k in ("c", "d_c"))
    generator = leftmod.load_generator(path)
    reference.assert_matches(manifest, "w", generator.mapping(z, labels))
    reference.assert_matches(manifest, "image", generator(z, labels))
    reference.assert_matches(manifest, "image_truncated", generator(z, labels, truncation=0.7))
    logits = leftmod.load_discriminator(path)(io["d_input"], d_labels)
    reference.assert_matches(manifest, "d_logits", logits)
    return generator, z, labels


@pytest.mark.parametrize("kind", ["unconditional", "conditional", "tensorflow"])
def test_nvidia_pickle(reference, case, kind):
    manifest = case(f"stylegan2-nvidia/pkl-{kind}")
    shutil.copy(manifest.with_name("network.pkl"), "download")
    generator, z, labels = check_nvidia(reference, manifest, "download")
    for conv in generator.synthesis.convs:
        conv.noise_strength.zero_()
    reference.assert_matches(manifest, "image_no_noise", generator(z, labels))


def test_nvidia_state_dicts(reference, case):
    manifest = case("stylegan2-nvidia/paper256")
    torch.save({part: reference.load_state_dict(manifest, part) for part in ("G_ema", "D")}, "b.pt")
    check_nvidia(reference, manifest, "b.pt")


@pytest.mark.parametrize("size", [32, 256])
def test_styleswin(reference, case, size):
    manifest = case(f"styleswin/{size}")
    content = {
        "g_ema": reference.load_state_dict(manifest, "generator"),
        "d": reference.load_state_dict(manifest, "discriminator"),
        "args": argparse.Namespace(**reference.load_manifest(manifest)["config"], latent=4096),
    }
    torch.save(content, "swin.pt")
    io, generator, stages = reference.load_io(manifest), leftmod.load_generator("swin.pt"), []
    reference.assert_matches(manifest, "w", w := generator.mapping(io["z"]))
    reference.assert_matches(manifest, "image", image := generator.synthesis(w, stages))
    for index, stage in enumerate(stages):
        reference.assert_matches(manifest, f"stage_{index}", stage.flatten(2).mT)
    logits = leftmod.load_discriminator("swin.pt")(io["d_input"])
    reference.assert_matches(manifest, "d_logits", logits)
    if size == 32:
        torch.testing.assert_close(generator(io["z"]), image)
        truncated = generator.synthesis(io["w_mean"].lerp(w, 0.7))
        reference.assert_matches(manifest, "image_truncated", truncated)
