import re
import sys
from pathlib import Path

import diffusers
import onnxruntime
import pytest
import torch

import leftmod
from leftmod.inference.sampling import latents
from tests.helpers import (
    learned,
    run,
    tiny_generator,
    tiny_pipeline,
    tiny_swin,
    tiny_unet,
)
from tests.test_any_generator import dcgan
from tests.test_diffusion import from_diffusers, ours


def images(generator, count=3, **options):
    return leftmod.generate(generator, range(count), dtype=torch.float32, **options)


@pytest.mark.parametrize(
    ("build", "z_dim"),
    [
        (lambda: tiny_generator(classes=2, widths=(6, 4)), 8),
        (lambda: tiny_swin(levels=2), 8),
        (dcgan, 6),
    ],
)
def test_onnx_runtime_draws_the_same_images_at_any_batch_size(build, z_dim):
    generator = learned(build())
    session = onnxruntime.InferenceSession(leftmod.export(generator, "model.onnx"))
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]
    assert not re.search(rb"\.py\b|site-packages", Path("model.onnx").read_bytes())
    for count in (1, 5):
        inputs = {"z": latents(range(count), z_dim), "labels": torch.arange(count) % 2}
        feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
        (result,) = session.run(["images"], feed)
        torch.testing.assert_close(
            torch.tensor(result), images(generator, count), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("changes", [{}, {"z_dim": 4, "noise": False}, {"z_dim": 9, "clamp": 256}])
def test_a_narrow_generator_is_padded_for_rosinality_and_opens_again(changes):
    generator = learned(tiny_generator(**changes))
    again = leftmod.load_generator(leftmod.export(generator, "model.pt"))
    assert again.config.widths == (512, 512, 512)
    expected = images(generator, truncation=0.7)
    torch.testing.assert_close(images(again, truncation=0.7), expected, atol=1e-4, rtol=0)


def test_a_rosinality_export_has_the_upstream_keys_shapes_and_filters(shared, reference):
    state = reference.load_state_dict(
        shared / "reference/stylegan2-rosinality/256/manifest.json", "generator"
    )
    torch.save(state, "base.pt")
    exported = torch.load(leftmod.export(leftmod.load_generator("base.pt"), "out.pt"))
    torch.testing.assert_close(exported["g_ema"], state)
    assert exported["args"] == {"size": 256, "latent": 512, "n_mlp": 8, "channel_multiplier": 2}


@pytest.mark.parametrize(
    ("latent", "scheduler"),
    [(True, "DDIM"), (False, "DDPM"), (False, "EulerDiscrete"), (False, "DPMSolverMultistep")],
)
def test_diffusers_draws_the_same_images(latent, scheduler):
    pixels = diffusers.DDPMPipeline(tiny_unet(), getattr(diffusers, f"{scheduler}Scheduler")())
    (tiny_pipeline() if latent else pixels).save_pretrained("base")
    generator = learned(leftmod.load_generator("base"))
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    leftmod.export(generator, "out", overwrite=True)
    theirs = from_diffusers(diffusers.DiffusionPipeline.from_pretrained("out"), [3, 4], 4)
    torch.testing.assert_close(theirs, ours(generator), atol=1e-4, rtol=0)
    assert Path("out/notes.txt").read_text() == "mine"


def test_the_command_bakes_in_a_blend(base):
    generator = learned(leftmod.load_generator(base))
    leftmod.AdapterStore("adapters").save(generator, "default")
    assert run("export", "--task", "default:0.5", "--out", "out.pt").exit_code == 0
    leftmod.set_adapter(generator, {"default": 0.5})
    exported = images(leftmod.load_generator("out.pt"))
    torch.testing.assert_close(exported, images(generator), atol=1e-4, rtol=0)
    assert "--overwrite" in run("export", "--task", "default", "--out", "out.pt").stderr


def test_what_a_format_cannot_hold_is_refused_and_nothing_is_left(generator, base, monkeypatch):
    for model, format, message in [
        (tiny_generator(classes=2), None, "no classes"),
        (tiny_generator(clamp=0.2), None, "no clamp"),
        (tiny_swin(), "rosinality", "Choose onnx"),
        (generator, "diffusers", "Choose rosinality or onnx"),
    ]:
        with pytest.raises(ValueError, match=message):
            leftmod.export(model, "out", format)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert (
        'pip install "leftmod[onnx]"' in run("export", "--base", base, "--out", "out.onnx").stderr
    )
    assert not list(Path().iterdir())
