import shutil
from itertools import combinations
from pathlib import Path
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import leftmod
from leftmod.builtin import BASES, TASKS
from leftmod.recipes.few_shot.fast import Fast
from leftmod.recipes.few_shot.mode_seeking import mode_seeking_loss
from leftmod.settings import MODE_TERMS
from tests.helpers import assert_same, tiny_discriminator, tiny_generator, write_pictures
from tests.toy import interrupted_at


@pytest.fixture(params=["fast", "paper"])
def recipe(request):
    if request.param == "paper":
        request.getfixturevalue("vgg")
    return request.param


def images(generator):
    return leftmod.generate(generator, range(4))


def test_the_built_in_base_learns_sketches_that_follow_it_seed_for_seed():
    before = leftmod.generate(leftmod.load_generator("portraits"), range(16))
    after = leftmod.generate(leftmod.train("sketches", steps=60), range(16))
    assert after.std(1).mean() < before.std(1).mean() / 3  # The colour has gone.
    ink_before, ink_after = ((x.amax(1) < -0.3).flatten(1).float() for x in (before, after))
    assert (torch.cdist(ink_after, ink_before).argmin(1) == torch.arange(16)).sum() >= 13


def test_what_is_built_in_is_small_and_whole():
    assert sum(path.stat().st_size for path in BASES["portraits"].iterdir()) <= 10_000_000
    assert leftmod.load_discriminator("portraits").resolution == 64
    assert [len(leftmod.load_images(folder, 8)) for folder in TASKS.values()] == [10] * 5


def test_a_second_task_changes_neither_the_first_nor_the_base(base, shots, recipe):
    generator = leftmod.load_generator(base)
    seen = {None: images(generator)}
    for seed, task in enumerate(["first", "second"]):
        assert leftmod.train(task, shots, generator, recipe=recipe, steps=3, seed=seed) is generator
        seen[task] = images(generator)
    assert not any(torch.equal(a, b) for a, b in combinations(seen.values(), 2))
    for task, expected in seen.items():
        leftmod.set_adapter(generator, task)
        assert_same(images(generator), expected)
    stored = leftmod.AdapterStore("adapters").load(leftmod.load_generator(base), "first")
    assert_same(images(stored), seen["first"])


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {"batch_size": 1}),
        (3, {"batch_size": 5, "precision": "bf16"}),
        (10, {"batch_size": 6, "accumulate": 2, "rank": 2}),
        (10_000, {"batch_size": 10, "flip": True}),
        (3, {"precision": "fp16", "steps": 16}),
    ],
)
def test_any_number_of_images_and_batch_size_trains_every_factor(base, recipe, count, options):
    data = write_pictures(Path("data"), count)
    start = {}

    def noting(model, **design):
        start.update(leftmod.adapter_state_dict(leftmod.wrap(model, **design)))

    with mock.patch("leftmod.jobs.train.wrap", noting):
        generator = leftmod.train("t", data, base, recipe=recipe, **{"steps": 3} | options)
    factors = leftmod.adapter_state_dict(generator)
    assert all(factor.isfinite().all() for factor in factors.values())
    still = [key for key, factor in factors.items() if factor.abs().equal(start[key].abs())]
    # The mapping of `fast` learns only from pictures that the base can draw already.
    assert [key for key in still if recipe != "fast" or "mapping" not in key] == []
    logged = EventAccumulator("adapters/_runs/t/tensorboard").Reload().Tags()["scalars"]
    expected = {
        "paper": {"r1", "path", "modes"},
        "fast": {"reconstruction", "structure", "variety", "copying"},
    }
    assert expected[recipe] <= set(logged)


def test_the_same_call_resumes_to_the_same_adapter(base, shots, recipe):
    options = {"recipe": recipe, "steps": 6, "checkpoint_every": 2}
    whole = leftmod.train("t", shots, base, store="whole", **options)
    generator = leftmod.load_generator(base)
    with interrupted_at(3):
        leftmod.train("t", shots, generator, **options)
    assert leftmod.list_adapters(generator) == leftmod.AdapterStore("adapters").tasks() == []
    with pytest.raises(ValueError, match="images was"):
        leftmod.train("t", write_pictures(Path("others"), 2), generator, **options)
    leftmod.train("t", shots, generator, **options)
    assert_same(leftmod.adapter_state_dict(generator), leftmod.adapter_state_dict(whole))


def test_the_old_adapter_survives_until_its_replacement_is_finished(base, shots):
    generator = leftmod.train("t", shots, base, steps=2)
    old, store = images(generator), leftmod.AdapterStore("adapters")
    with interrupted_at(1):
        leftmod.train("t", shots, generator, steps=3, overwrite=True)
    assert_same(images(generator), old)
    assert_same(images(store.load(tiny_generator(), "t")), old)
    leftmod.train("t", shots, generator, steps=3, overwrite=True)
    assert not torch.equal(images(store.load(tiny_generator(), "t")), old)


def test_a_run_that_diverges_leaves_its_last_good_adapter(base, shots, monkeypatch):
    losses = Fast.losses

    factors = iter([1, 1, 1, torch.nan])

    def diverging(*call):
        factor = next(factors)
        return {name: loss * factor for name, loss in losses(*call).items()}

    monkeypatch.setattr(Fast, "losses", diverging)
    with pytest.raises(FloatingPointError, match="last-good"):
        leftmod.train("t", shots, base, steps=6, checkpoint_every=2)
    assert leftmod.AdapterStore("adapters").tasks() == []
    kept = images(leftmod.load_adapter(tiny_generator(), "adapters/_runs/t/last-good"))
    assert kept.isfinite().all()
    assert not torch.equal(kept, images(tiny_generator()))


def test_keep_shapes_reaches_the_fast_recipe_alone(base, shots):
    kept, replaced = (
        images(leftmod.train(f"t{keep}", shots, base, steps=2, keep_shapes=keep))
        for keep in (True, False)
    )
    assert not torch.equal(kept, replaced)
    with pytest.raises(ValueError, match="--keep-shapes is for --recipe fast"):
        leftmod.train("t", shots, base, recipe="paper", keep_shapes=False)


def test_a_base_without_a_discriminator_trains_and_says_so(base, shots, caplog):
    Path(shutil.copytree(base, "alone"), "discriminator.safetensors").unlink()
    assert not torch.equal(
        images(leftmod.train("t", shots, "alone", steps=2)), images(tiny_generator())
    )
    assert "no discriminator" in caplog.text
    with pytest.raises(ValueError, match="takes 8 px"):
        leftmod.train("u", shots, "alone", discriminator=tiny_discriminator(widths=(4, 4)))


def test_mode_seeking_pairs_the_members_of_each_cluster():
    clusters = torch.tensor([5, 0, 9, 0, 9, 9])
    z, w, image, *features = (torch.randn(6, 3, 2) for _ in range(5))

    def ratios(i, j):
        dz, dw, di, *df = ((x[i] - x[j]).abs().mean() for x in (z, w, image, *features))
        return dw / dz + sum(df) / 2 / dw + di / dw

    total = sum(ratios(*pair) for pair in [(1, 3), (2, 4), (2, 5), (4, 5)])
    loss = mode_seeking_loss(clusters, z, w, features, image)
    torch.testing.assert_close(loss, 1 / (total / 2 + 1e-5))
    assert mode_seeking_loss(torch.arange(6), z, w, features, image) == 0
    alone = [mode_seeking_loss(clusters, z, w, features, image, [term]) for term in MODE_TERMS]
    torch.testing.assert_close(sum(1 / each for each in alone) - 2e-5, 1 / loss)


def test_the_weight_and_the_terms_of_mode_seeking_reach_the_paper_recipe(base, shots, vgg):
    choices = [{}, {"mode_weight": 1, "mode_terms": "images, styles,features"}]
    choices += [{"mode_weight": 0}, {"mode_weight": 4}, {"mode_terms": "images"}]
    default, *others = (
        images(leftmod.train(f"t{index}", shots, base, recipe="paper", steps=2, **choice))
        for index, choice in enumerate(choices)
    )
    assert [torch.equal(default, each) for each in others] == [True, False, False, False]
    with pytest.raises(ValueError, match="--recipe paper"):
        leftmod.train("t", shots, base, mode_weight=2)
    with pytest.raises(ValueError, match="Unknown mode term 'w'"):
        leftmod.train("t", shots, base, recipe="paper", mode_terms="w,images")


def test_a_loss_that_stays_nan_stops_an_fp16_run(base, shots, monkeypatch):
    losses = Fast.losses

    def spoiled(*call):
        return {name: loss * torch.nan for name, loss in losses(*call).items()}

    monkeypatch.setattr(Fast, "losses", spoiled)
    with pytest.raises(FloatingPointError, match="diverged"):
        leftmod.train("t", shots, base, steps=20, precision="fp16")
    assert leftmod.AdapterStore().tasks() == []


def concluding_with(monkeypatch, before, after):
    drawn = iter([before, after])
    monkeypatch.setattr("leftmod.jobs.train.generate", lambda *_: next(drawn))


def test_a_collapsed_result_is_refused_and_the_stored_adapter_stays(base, shots, monkeypatch):
    generator = leftmod.train("t", shots, base, steps=2)
    good, real = images(generator), leftmod.load_images(shots, 16) / 127.5 - 1
    concluding_with(monkeypatch, real, 0.1 * real)
    with pytest.raises(leftmod.CollapseError, match="was not stored") as caught:
        leftmod.train("t", shots, generator, steps=3, overwrite=True)
    assert_same(images(generator), good)
    assert_same(images(leftmod.AdapterStore().load(tiny_generator(), "t")), good)
    refused = leftmod.load_adapter(tiny_generator(), caught.value.folder)
    assert not torch.equal(images(refused), good)


def test_a_run_that_copies_says_so_and_keeps_what_it_replaced(base, shots, monkeypatch, caplog):
    good = images(leftmod.train("t", shots, base, steps=2))
    concluding_with(monkeypatch, *[leftmod.load_images(shots, 16) / 127.5 - 1] * 2)
    leftmod.train("t", shots, base, steps=1, overwrite=True)
    assert "copies" in caplog.text
    (kept,) = Path("adapters/_runs/t").glob("replaced-*")
    assert_same(images(leftmod.load_adapter(tiny_generator(), kept)), good)
