"""The default preset, which learns with no true pairs."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import funit
import leftmod
from funit import bottleneck
from funit.builtin import CONTENT, LOOKS
from funit.catalog import catalogued
from funit.episodes import Classmates
from funit.networks.compact import DETAIL_WIDTH, FrozenClassEncoder, TranslatorConfig
from funit.probe import Probe, set_aside
from funit.settings import FunitSettings
from funit.training import build
from leftmod.images import to_float
from tests.helpers import assert_same, run_funit, write_classes

RUN = {"size": 16, "width": 2, "batch_size": 2, "precision": "fp32"}
ROOT = Path(__file__).parents[1]


def test_a_run_is_extended_as_if_it_had_not_stopped_and_another_starts_from_it(
    classes, monkeypatch
):
    monkeypatch.setattr("funit.bottleneck.WARM_UP_STEPS", 1)
    whole = funit.train(classes, "whole", steps=3, **RUN)
    funit.train(classes, "out", steps=2, **RUN)
    funit.train(classes, "out", steps=3, **RUN)
    assert_same(funit.load("out").state_dict(), whole.cpu().state_dict())
    assert whole.class_encoder.projection.any()
    assert not any("network" in key for key in whole.state_dict())

    other = write_classes(Path("other"), "xy")
    further = funit.train(other, "further", start="out", steps=1, learning_rate=0).cpu()
    assert_same(further.state_dict(), whole.state_dict())
    with pytest.raises(ValueError, match="Leave --size out"):
        funit.train(other, "larger", start="out", size=64)
    with pytest.raises(ValueError, match="Pass --preset small"):
        funit.train(other, "mixed", start="avatars", preset="fast")


def test_a_flag_of_the_papers_game_chooses_it_or_is_refused():
    assert FunitSettings().preset == "fast"
    assert FunitSettings(paired=True).preset == FunitSettings(feature_weight=2).preset == "small"
    with pytest.raises(ValueError, match="takes no --feature-weight"):
        FunitSettings(preset="fast", feature_weight=2)


@pytest.mark.parametrize("size", [16, 72])
def test_any_size_is_translated_and_little_of_its_detail_is_kept(size):
    translator = build(FunitSettings(size=size, width=2), 3)[0]
    content = torch.rand(2, 3, 21, 50) * 2 - 1
    drawn = translator(content, content[:1])
    assert drawn.shape == content.shape and drawn.abs().max() <= 1
    assert translator.translate(content[:1], torch.randn(3, 96)).shape == (3, 3, 21, 50)
    assert 0.1 < translator.encode(content)[:, -DETAIL_WIDTH:].any(1).float().mean() < 0.13


def test_the_class_code_follows_what_classmates_share_and_not_what_varies_more():
    encoder = FrozenClassEncoder(TranslatorConfig(code_dim=4))
    look, pose = F.pad(torch.ones(9), (0, 951)), F.pad(torch.ones(9), (951, 0))
    looks = torch.randn(3000, 1) * look
    encoder.fit(*(looks + 10 * torch.randn(3000, 1) * pose for _ in range(2)))
    assert (look @ encoder.projection).norm() > 10 * (10 * pose @ encoder.projection).norm()


@pytest.fixture
def twenty():
    return write_classes(Path("data"), [f"{n:02}" for n in range(20)], count=6)


def test_classmates_differ_and_none_is_of_a_class_that_is_kept_aside(twenty, monkeypatch):
    with catalogued(twenty) as whole:
        kept, probe = set_aside(whole, settings := FunitSettings(size=16))
        monkeypatch.setattr(Classmates, "framed", lambda _, picture, __: picture.path)
        pairs = [Classmates(kept, settings)[number] for number in range(300)]
    assert all(a != b and a.parent == b.parent for a, b in pairs)
    assert {a.parent.name for a, _ in pairs} == {f"{n:02}" for n in range(18)}
    assert probe.pictures.shape[:2] == (2, 6)


def test_each_checkpoints_picture_gives_the_accuracy(twenty, monkeypatch):
    captions = []
    monkeypatch.setattr("leftmod.training.loop._draw", lambda rows, _: captions.append([*rows][-1]))
    flags = "--size 16 --width 2 --steps 3 --checkpoint-every 2 --preset small --aside 2 --out m"
    assert run_funit("train", "--data", twenty, *flags.split()).exit_code == 0
    assert len(captions) == 2 and all("right in 2 unseen classes" in each for each in captions)


def test_the_probe_tells_a_true_translator_from_a_copier():
    looks = [leftmod.load_images(folder, 64) for folder in LOOKS.values()]
    probe = Probe(leftmod.load_images(CONTENT, 64), looks)
    with torch.no_grad():
        assert probe(funit.load()) > 0.7
        assert probe(lambda content, _: content) == pytest.approx(1 / len(looks))


def test_the_committed_translator_takes_an_unseen_look_and_keeps_the_pose():
    content, shots = (to_float(leftmod.load_images(each, 64)) for each in (CONTENT, LOOKS["afro"]))
    with torch.no_grad():
        truth = funit.load()(content, shots)
        drawn = funit.load(ROOT / "benchmarks/bases/funit-unpaired")(content, shots)
    assert (drawn - truth).abs().mean() < (content - truth).abs().mean() / 4


@pytest.mark.parametrize("limit", [0.16, 100])
def test_the_game_is_played_only_where_regression_leaves_much(classes, limit, monkeypatch):
    games, game = [], bottleneck.Bottleneck.game
    monkeypatch.setattr(bottleneck.Bottleneck, "game", lambda *a: games.append(1) or game(*a))
    monkeypatch.setattr(bottleneck, "WARM_UP_STEPS", 1)
    monkeypatch.setattr(bottleneck, "NEEDS_GAME", limit)
    funit.train(classes, "out", steps=3, **RUN)
    assert len(games) == (2 if limit < 1 else 0)


def test_a_compact_translator_is_sharpened(classes):
    model = funit.train(classes, "out", steps=1, **RUN)
    before = next(funit.translate(model, CONTENT, "afro"))
    funit.sharpen("t", "afro", model, content=CONTENT, steps=2)
    assert not torch.equal(next(funit.translate(model, CONTENT, "afro")), before)


def test_a_pass_with_no_other_class_to_translate_into_is_refused(classes):
    with pytest.raises(ValueError, match="--batch-size 4 or more"):
        funit.train(classes, "out", steps=1, accumulate=2, **RUN)
    assert not Path("out").exists()
