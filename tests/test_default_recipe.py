"""The parts of the default recipe, and what it learns on a real GAN."""

from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

import leftmod
from leftmod.builtin import TASKS
from leftmod.images import to_float, to_picture
from leftmod.inference.view import GeneratorView
from leftmod.metrics.collapse import copies, has_collapsed
from leftmod.recipes.few_shot.appearance import FeatureMaps
from leftmod.recipes.few_shot.best_step import BestStep
from leftmod.recipes.few_shot.fast import Fast
from leftmod.recipes.few_shot.layout import Layout
from leftmod.recipes.few_shot.sensitivity import MAX_RATE, measured_rates
from leftmod.recipes.few_shot.sliced import SlicedDistance
from leftmod.recipes.few_shot.structure import smoothness_loss
from leftmod.recipes.few_shot.survey import survey
from leftmod.settings import TrainSettings
from tests.helpers import assert_same, tiny_discriminator, tiny_generator

CATS = Path(__file__).parents[1] / "benchmarks" / "bases" / "cats"


def redness(images):
    return (images[:, 0] - images[:, 2])[:, 12:56, 12:52].mean((1, 2))


@pytest.fixture(scope="module")
def cats():
    return leftmod.generate(leftmod.load_generator(CATS), range(1000, 1120), noise="random")


def test_the_cats_base_is_small_and_whole():
    assert sum(path.stat().st_size for path in CATS.iterdir()) <= 25_000_000
    assert leftmod.load_generator(CATS).config.noise
    assert leftmod.load_discriminator(CATS).resolution == 64


def test_a_subset_of_the_base_is_learned_in_the_mapping(cats):
    Path("red").mkdir()
    for index in redness(cats).topk(10).indices:
        to_picture(cats[index]).save(f"red/{index}.png")
    generator = leftmod.train("red", "red", CATS, steps=50, batch_size=2)
    assert redness(leftmod.generate(generator, range(32))).median() > redness(cats).quantile(0.8)
    assert leftmod.adapter_state_dict(generator)["mapping.layers.1.bias.b_add"].any()


def test_the_survey_tells_a_subset_from_a_style_and_from_a_negative(cats):
    view = GeneratorView(leftmod.load_generator(CATS))
    maps = FeatureMaps(leftmod.load_discriminator(CATS))
    for name, tones in {"tinted": ("navy", "yellow"), "negative": ("yellow", "navy")}.items():
        Path(name).mkdir()
        for index, cat in enumerate(cats[:10]):
            ImageOps.colorize(to_picture(cat).convert("L"), *tones).save(f"{name}/{index}.png")
    styles = [to_float(leftmod.load_images(name, 64)) for name in ("tinted", "negative")]
    found = [survey(view, maps, shots, 64, 8) for shots in (cats[:10], *styles)]
    assert [(each.nearness, each.polarity) for each in found] == [(1, 1), (0, 1), (0, -1)]


def test_light_lines_on_dark_start_from_the_negative():
    generator = leftmod.wrap(leftmod.load_generator("portraits"))
    before = leftmod.generate(generator, range(4))
    critic, shots = leftmod.load_discriminator("portraits"), leftmod.load_images(TASKS["neon"], 64)
    Fast(generator, critic, shots, TrainSettings(steps=16))
    after = leftmod.generate(generator, range(4))
    assert torch.stack([before, after]).flatten(1).corrcoef()[0, 1] < -0.8


def test_a_layer_that_moves_the_lines_learns_slower_than_one_that_paints():
    synthesis = (generator := leftmod.wrap(leftmod.load_generator(CATS))).synthesis
    layers = [
        [p for p in layer.parameters() if p.requires_grad]
        for layer in (synthesis.convs[2], synthesis.convs[8], synthesis.to_rgbs[0])
    ]
    coarse, fine, colours = measured_rates(GeneratorView(generator), layers, 2, 4)
    assert coarse < fine / 2
    assert colours == pytest.approx(MAX_RATE)


def test_the_sliced_distance_is_the_cost_of_matching_sorted_values():
    real, points = torch.randn(4000, 1), 2 * torch.rand(3000, 1).requires_grad_()
    distance = SlicedDistance(real)
    levels = (torch.arange(3000) + 0.5) / 3000
    gaps = points[:, 0].sort().values - real[:, 0].quantile(levels)
    expected = gaps.abs().mean() * distance.directions.abs().mean()
    torch.testing.assert_close(distance(points), expected, rtol=0.01, atol=0)
    assert distance(real) < 0.02 * expected
    own, exact = (torch.autograd.grad(x, points)[0] for x in (distance(points), expected))
    assert torch.cosine_similarity(own, exact, 0) > 0.97


def test_a_stain_counts_only_where_the_guide_is_flat():
    guide = torch.zeros(1, 3, 32, 32)
    guide[..., 16:] = torch.randn(1, 3, 32, 16)
    left, right = torch.zeros(2, 1, 3, 32, 32)
    left[..., 8, 4] = right[..., 8, 24] = 0.01
    assert smoothness_loss(right, guide) == 0 < smoothness_loss(left, guide)


def test_a_sample_must_have_the_colours_that_mark_the_shots_and_no_others():
    def pictures(count, centre=None):
        cells = torch.rand(count, 3, 4, 4) * 2 - 1
        if centre:
            cells[:, :, 1:3, 1:3] = torch.tensor(centre)[:, None, None]
        return cells.repeat_interleave(4, 2).repeat_interleave(4, 3)

    orange, layout = [1, 0.2, -1], Layout(pictures(10, [1, 0.2, -1]), pictures(48))
    members, others = pictures(16, orange), pictures(16)
    assert layout.membership_loss(members) < 0.01 * layout.membership_loss(others)
    assert layout.lacking(members) == 0
    assert layout.lacking(members[:1].repeat(4, 1, 1, 1)) > 0.6


def test_samples_are_pushed_apart_only_once_a_check_finds_them_alike(shots, monkeypatch):
    monkeypatch.setattr("leftmod.recipes.few_shot.fast.LEAST_INTERVAL", 2)
    monkeypatch.setattr("leftmod.recipes.few_shot.layout.ENOUGH_VARIETY", 10)
    seen, options = [], {"discriminator": tiny_discriminator(), "steps": 4}
    leftmod.train("t", shots, tiny_generator(), callback=seen.append, **options)
    assert [bool(each.losses["diversity"] > 0) for each in seen] == [False, False, True, True]


def test_flat_pictures_train_to_finite_factors(base):
    Path("flat").mkdir()
    for index in range(2):
        Image.new("RGB", (16, 16), "white").save(f"flat/{index}.png")
    factors = leftmod.adapter_state_dict(leftmod.train("t", "flat", base, steps=3))
    assert all(factor.isfinite().all() for factor in factors.values())


def test_the_best_step_is_the_closest_one_that_is_varied_and_no_copy():
    best = BestStep([weight := torch.zeros(2, 3)])
    checks = [
        (0.5, 1, 0),
        (0.3, 0.9, 0),
        (0.2, 0.3, 0),
        (0.2, 1, 0.9),
        (0.4, 1, 0),
        (torch.nan, 1, 0),
    ]
    for step, measures in enumerate(checks, 1):
        weight.fill_(step)
        best.consider(step, *torch.tensor(measures))
    best.restore()
    assert weight.unique().tolist() == [2]


def test_a_run_stores_its_best_step_and_not_its_last(base, shots, monkeypatch):
    consider, seen = BestStep.consider, {}

    def preferring_the_third(best, step, closeness, **others):
        consider(best, step, closeness * (0.01 if step == 3 else 1), **others)

    def note(progress):
        with progress.generator() as generator:
            seen[progress.step] = leftmod.adapter_state_dict(generator)

    monkeypatch.setattr("leftmod.recipes.few_shot.fast.LEAST_INTERVAL", 1)
    monkeypatch.setattr(BestStep, "consider", preferring_the_third)
    leftmod.train("t", shots, base, steps=5, callback=note)
    stored = leftmod.AdapterStore().load(leftmod.load_generator(base), "t")
    assert_same(leftmod.adapter_state_dict(stored), seen[3])
    assert any(not torch.equal(seen[3][key], seen[5][key]) for key in seen[3])


def test_collapse_and_copying_are_noticed():
    base, shots, fresh = torch.randn(3, 10, 3, 8, 8)
    assert not (has_collapsed(fresh, base, shots) or copies(fresh, shots))
    assert has_collapsed(fresh[:1] + 0.2 * fresh, base, shots)
    assert has_collapsed(fresh[:1] + 0.1 * fresh, base, shots[:1])
    assert not has_collapsed(0.1 * fresh, base, 0 * shots[:1])
    assert copies(shots + 0.05 * fresh, shots)


@pytest.mark.parametrize("level", [0, 128, 139, 255])
def test_shots_of_two_flat_colours_give_a_finite_distance(level):
    colours = torch.tensor([[255, 0, 0], [level, 0, 0]]) / 127.5 - 1
    points = colours.repeat(1, 9).repeat_interleave(36, 0)
    assert SlicedDistance(points)(torch.randn(8, 27)).isfinite()
