"""Blends by resolution, morphs, restyling, and many tasks at once."""

import copy
import json
import math
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torch._dynamo.testing import CompileCounter

import leftmod
from funit.builtin import CONTENT
from leftmod.images import to_picture
from leftmod.inference.view import GeneratorView
from leftmod.packing import Packed
from leftmod.switch import Switch
from tests.helpers import (
    assert_same,
    learned,
    load_factors,
    run,
    tiny_generator,
    tiny_pipeline,
    tiny_swin,
    train_briefly,
    trainable,
)


def images(generator, **options):
    return leftmod.generate(generator, range(2), **options)


def tiny_ldm():
    tiny_pipeline().save_pretrained("ldm")
    return leftmod.load_generator("ldm")


@pytest.fixture
def stored(base):
    """A generator whose tasks "a" and "b" are in the default store, with "b" active."""
    generator = leftmod.load_generator(base)
    for task in "ab":
        leftmod.AdapterStore().save(learned(generator, task), task)
    return generator


@pytest.mark.parametrize(
    ("build", "fine"),
    [
        (tiny_generator, ["synthesis.convs.[34]", "synthesis.to_rgbs.2"]),
        (tiny_swin, ["synthesis.blocks.[45]", "synthesis.grows.1", "synthesis.to_rgbs.[12]"]),
        (tiny_ldm, ["conv_in", "conv_out", "down_blocks.0", "up_blocks.1"]),
    ],
)
def test_each_resolution_takes_its_own_task(build, fine):
    model = learned(learned(build(), "shape"), "colour")
    halves = leftmod.wrap(build(), task="shape", exclude=fine)
    for task in ("shape", "colour"):
        if task == "colour":
            leftmod.wrap(halves, task=task, include=fine)
        whole = leftmod.adapter_state_dict(model, task)
        for key, modulator in leftmod.adapters.modulators_of(halves, task).items():
            load_factors(modulator, {name: whole[f"{key}.{name}"] for name in modulator.factors()})
    blend = {"shape": 1, "colour": 0.5}
    leftmod.set_adapter(halves, blend)
    leftmod.set_adapter(model, blend, resolutions={"shape": (4, 8), "colour": (16, 1024)})
    assert_same(images(model), images(halves))


def test_a_range_that_means_nothing_is_refused(stored):
    before = images(stored)
    for model, resolutions, message in [
        (stored, {"a": (32, 64)}, r"no layer of 32 to 64 px.*\[4, 8, 16\]"),
        (stored, {"b": (4, 8)}, "not in the blend"),
        (leftmod.wrap(torch.nn.Linear(2, 2), task="a"), {"a": (4, 8)}, "resolution_of"),
    ]:
        with pytest.raises(ValueError, match=message):
            leftmod.set_adapter(model, "a", resolutions=resolutions)
    assert_same(images(stored), before)


def test_the_command_line_takes_weights_and_ranges(stored):
    result = run("generate", "--task", "a@4-8", "--task", "b:0.5@16-16", "--count", 2, "--out", "o")
    assert result.exit_code == 0
    leftmod.set_adapter(stored, {"a": 1, "b": 0.5}, resolutions={"a": (4, 8), "b": (16, 16)})
    expected = (images(stored) + 1) * 127.5
    torch.testing.assert_close(leftmod.load_images("o", 16).float(), expected, atol=0.51, rtol=0)


def test_a_morph_passes_through_its_stops_and_leaves_the_model_as_it_was(stored):
    before, frames = images(stored), list(leftmod.morph(stored, ["a", None], range(2), frames=2))
    assert_same(images(stored), before)
    for frame, blend in zip(frames, ["a", {"a": 0.5}, None, {"a": 0.5}], strict=True):
        leftmod.set_adapter(stored, blend)
        torch.testing.assert_close(frame, images(stored))


@pytest.mark.parametrize(("out", "tasks"), [("m.gif", []), ("m.webp", ["--task", "a"])])
def test_the_morph_command_writes_a_loop(stored, out, tasks):
    assert run("morph", *tasks, "--count", 3, "--frames", 3, "--out", out).exit_code == 0
    animation = Image.open(out)
    assert (animation.n_frames, animation.size) == (6, (48, 16))
    assert "--overwrite" in run("morph", "--out", out).stderr


def test_a_walk_passes_through_the_next_seeds_under_one_task(stored):
    frames = list(leftmod.morph(stored, ["a"], range(2), frames=2, walk=3))
    torch.testing.assert_close(torch.cat(frames[::2]), leftmod.generate(stored, range(6), task="a"))
    assert len({float(frame.sum()) for frame in frames}) == 6


@pytest.mark.parametrize("out", ["m.gif", "m.webp", "m.png", "m.mp4"])
def test_an_animation_has_the_rate_size_and_ending_that_are_asked_for(stored, out):
    flags = f"--task a --walk 3 --count 1 --frames 2 --fps 10 --size 32 --no-loop --out {out}"
    assert run("morph", *flags.split()).exit_code == 0
    if out == "m.mp4":
        with av.open(out) as video:
            pictures = [frame.to_image() for frame in video.decode(video=0)]
            assert video.streams.video[0].average_rate == 10
    else:
        pictures = ImageSequence.all_frames(Image.open(out))
        assert (pictures[0].info["duration"], pictures[0].info.get("loop", 1)) == (100, 1)
    assert [picture.size for picture in pictures] == [(32, 32)] * 5
    last = (
        torch.tensor(np.array(pictures[-1].convert("RGB").reduce(2))).permute(2, 0, 1) / 127.5 - 1
    )
    assert (leftmod.generate(stored, range(3), task="a") - last).abs().sum((1, 2, 3)).argmin() == 2


@pytest.mark.parametrize("perceptual", [False, True])
def test_a_projected_picture_is_redrawn_as_each_task_would_draw_it(stored, perceptual, vgg):
    def drawn(task):
        leftmod.set_adapter(stored, task)
        return leftmod.generate(stored, [123])[0]

    truths = {task: drawn(task) for task in (None, "a", "b")}
    projection = leftmod.project(stored, truths[None], steps=60, perceptual=perceptual)
    assert_same(leftmod.generate(stored, [123])[0], truths["b"])
    assert not any(factor.grad is not None for factor in stored.parameters())
    for task in truths:
        leftmod.set_adapter(stored, task)
        gaps = {t: (projection.draw(stored) - truth).abs().mean() for t, truth in truths.items()}
        assert gaps.pop(task) < 0.5 * min(gaps.values())


def test_the_restyle_command_writes_each_result_or_one_sheet(stored):
    to_picture(images(stored)[0]).resize((40, 30)).save("me.jpg")
    written = json.loads(run("restyle", "me.jpg", "--steps", 2, "--force", "--json").stdout)[
        "images"
    ]
    assert [Path(path).name for path in written] == ["me-_base.png", "me-a.png", "me-b.png"]
    assert len({Path(path).read_bytes() for path in written}) == 3
    assert "--overwrite" in run("restyle", "me.jpg").stderr
    assert (
        run(
            "restyle", "me.jpg", "--task", "a", "--steps", 2, "--force", "--out", "one.png"
        ).exit_code
        == 0
    )
    assert Image.open("one.png").width == 3 * 16
    assert leftmod.project(tiny_ldm(), "me.jpg", steps=2).draw(tiny_ldm()).ndim == 3


def test_a_mirrored_and_tilted_avatar_is_found_and_a_landscape_is_refused(shared):
    base = leftmod.load_generator("portraits")
    found = leftmod.project(base, CONTENT / "left-clockwise-concerned.png", steps=50)
    assert found.placement[0].tolist() == pytest.approx([-1, math.radians(12), 0, 0, 0], abs=0.05)
    with_features = (found.draw(base) - found.picture).abs().mean()
    found.offsets = {}
    assert with_features < 0.9 * (found.draw(base) - found.picture).abs().mean() < 0.05
    with pytest.raises(ValueError, match="portraits cannot draw this picture"):
        leftmod.project(base, shared / "data/ten-shot/van-gogh-villages/00117.jpg", steps=20)


@pytest.mark.parametrize("build", [tiny_generator, tiny_swin])
def test_an_offset_changes_its_feature_map_and_no_earlier_one(build):
    view, before, after = GeneratorView(build().eval()), [], []
    plain = view.draw(w := view.styles(view.latents(1)), before)
    moved = view.draw(w, after, {1: (offset := torch.randn_like(before[1]))})
    torch.testing.assert_close(after[:2], [before[0], before[1] + offset])
    assert not torch.allclose(plain, moved)


def test_idle_tasks_are_packed_and_come_back_exactly(stored):
    served = leftmod.AdapterStore().load_all(tiny_generator())
    switches = [module for module in served.modules() if isinstance(module, Switch)]
    assert all(isinstance(switch.tasks["a"], Packed) for switch in switches)
    assert sorted(leftmod.summary(served).split("\n")) == sorted(
        leftmod.summary(stored).split("\n")
    )
    with torch.inference_mode():
        leftmod.set_adapter(served, None)
    for model in (served, copy.deepcopy(served), copy.deepcopy(served).double().float()):
        for blend in ("a", "b", {"a": 0.3, "b": 0.6}, "a"):
            leftmod.set_adapter(model, blend)
            leftmod.set_adapter(stored, blend)
            assert_same(images(model), images(stored))


def test_an_optimiser_keeps_its_task_through_a_frozen_switch(generator, z):
    factors = trainable(leftmod.wrap(generator))
    generator.requires_grad_(False)
    with leftmod.disable_adapter(generator):
        before = generator(z)
    for factor in factors:
        factor.requires_grad_(True)
    assert set(trainable(generator)) == set(factors)
    train_briefly(generator, z)
    assert not torch.equal(generator(z), before)


def test_list_info_and_remove(stored, base):
    Path("adapters/a/notes.txt").write_text("mine")
    Path("adapters/b/adapter_config.json").write_text("{")
    header, first, second = run("list").stdout.splitlines()
    assert (header.split()[0], first.split()[:3]) == ("TASK", ["a", "tiny", "1"])
    assert "unreadable" in second
    assert "damaged" in run("info", "b").stderr
    assert json.loads(run("info", "a", "--json").stdout)["base_source"] == str(base)
    assert "no task 'typo'" in run("remove", "a", "typo").stderr
    assert leftmod.AdapterStore().tasks() == ["a", "b"]
    assert run("remove", "a", "b").exit_code == 0
    assert json.loads(run("list", "--json").stdout) == {"tasks": []}
    assert Path("adapters/a/notes.txt").read_text() == "mine"


def test_loaded_tasks_switch_without_recompiling_and_follow_the_model():
    for task in "ab":
        leftmod.AdapterStore().save(learned(torch.nn.Linear(3, 3).apply(filled), task), task)
    served = leftmod.AdapterStore().load_all(torch.nn.Linear(3, 3).apply(filled)).double()
    counter, x = CompileCounter(), torch.randn(2, 3).double()
    compiled = torch.compile(lambda x: served(x), backend=counter, fullgraph=True)
    for task in "abab":
        leftmod.set_adapter(served, task)
        assert {p.dtype for p in served.parameters()} == {torch.float64}
        torch.testing.assert_close(compiled(x), served(x))
    assert counter.frame_count == 1


def filled(layer):
    layer.weight.data.fill_(1), layer.bias.data.fill_(1)
