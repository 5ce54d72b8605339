import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leftmod
from leftmod.builtin import TASKS
from leftmod.images import to_float
from leftmod.metrics.distances import coverage, frechet_distance, kid
from leftmod.metrics.diversity import Clusters
from leftmod.metrics.lpips import LPIPS
from tests.helpers import run, write_pictures


def test_the_frechet_distance_is_the_published_formula():
    a, b = (torch.randn(300, 6).double() @ torch.randn(6, 6).double() + i for i in range(2))
    root = torch.linalg.eigvals(a.T.cov() @ b.T.cov()).sqrt().real.sum()
    expected = (a.mean(0) - b.mean(0)).square().sum() + (a.T.cov() + b.T.cov()).trace() - 2 * root
    assert frechet_distance(a, b) == pytest.approx(float(expected), rel=1e-9)


@given(st.integers(2, 9), st.integers(2, 9), st.integers(1, 40), st.booleans())
def test_few_or_identical_samples_give_sound_numbers(n, m, width, identical):
    torch.manual_seed(n * m * width)
    a, b = torch.randn(1 if identical else n, width).expand(n, -1), torch.randn(m, width)
    assert 0 <= frechet_distance(a, a) < 1e-6
    assert 0 < frechet_distance(a, b) == pytest.approx(frechet_distance(b, a), rel=1e-6)
    assert coverage(a, a) == 1
    assert abs(kid(a, b)) < torch.inf


def test_kid_is_unbiased_and_sees_a_shift():
    same = torch.tensor([kid(*torch.randn(2, 20, 8)) for _ in range(300)])
    assert same.mean().abs() < 3 * same.std() / 300**0.5
    assert kid(torch.randn(1500, 8), torch.randn(1200, 8) + 1) > 10 * same.std()


def test_a_dropped_mode_costs_recall_and_not_precision():
    real = torch.cat([torch.randn(700, 2), torch.randn(700, 2) + 50])
    made = torch.randn(700, 2)
    assert coverage(made, real) > 0.9
    assert 0.45 < coverage(real, made) <= 0.5


def test_cluster_scores_equal_those_from_every_pair():
    shots = 3 * torch.randn(4, 3, 2, 2)
    owners = torch.tensor([0] * 60 + [1] * 9 + [2])
    samples = shots[owners] + 0.5 * torch.randn(70, 3, 2, 2)
    clusters = Clusters(lambda x: x.flatten(1), shots)
    for batch in samples.split(7):
        clusters.add(batch)
    means = torch.stack(
        [torch.pdist(x.flatten(1)).square().mean() for x in (samples[:50], samples[60:69])]
    )
    shares, scores = torch.tensor([60, 9]) / 70, clusters.scores()
    assert clusters.nearest == owners.tolist()
    assert scores["i_lpips"] == pytest.approx(float(means.mean()), rel=1e-5)
    assert scores["b_lpips"] == pytest.approx(float(-shares * shares.log10() @ means), rel=1e-5)


def test_copies_count_even_mirrored_and_other_figures_do_not(vgg):
    avatars = to_float(leftmod.load_images(TASKS["sunglasses"], 64))
    clusters = Clusters(LPIPS(), avatars[:6])
    clusters.add(torch.cat([0.98 * avatars[:2], avatars[2:4].flip(3), avatars[6:]]))
    assert clusters.scores()["copy_rate"] == 0.5


def test_exactly_the_samples_asked_for_are_scored_and_real_features_are_cached(
    generator, shots, embedded
):
    first = leftmod.evaluate(generator, shots, count=50, batch_size=7)
    assert (first["samples"], first["references"], len(embedded)) == (50, 10, 60)
    moved = shutil.copytree(shots, Path("moved"))
    assert leftmod.evaluate(generator, moved, count=50, batch_size=7) == first
    assert len(embedded) == 110
    shutil.copy(moved / "00000.png", moved / "00001.png")
    assert leftmod.evaluate(generator, moved, count=50)["kid"] != first["kid"]


def test_evaluate_finds_the_shots_and_agrees_with_score(base, shots, embedded, vgg):
    leftmod.train("t", shots, base, steps=2)
    assert "rewards copying" in run("evaluate", "--task", "t", "--count", 12).stdout
    assert (
        "rewards copying"
        in run(
            "evaluate", "--task", "t", "--count", 2, "--reference", f"{shots}/../{shots.name}"
        ).stdout
    )
    real = write_pictures(Path("real"), 20)
    ours = json.loads(
        run("evaluate", "--task", "t", "--count", 12, "--reference", real, "--json").stdout
    )
    assert ours["held_out"]
    assert Path(ours["picture"]).exists()
    run("generate", "--task", "t", "--count", 12, "--out", "out")
    again = json.loads(run("score", "out", "--reference", real, "--shots", shots, "--json").stdout)
    for key in ("frechet_distance", "kid", "precision", "recall", "i_lpips", "b_lpips", "samples"):
        assert again[key] == pytest.approx(ours[key], rel=1e-4)


def test_dinov2_tells_tasks_apart_and_is_not_called_fid(download):
    same = download(lambda: leftmod.score(TASKS["manga"], TASKS["manga"], size=64))
    other = leftmod.score(TASKS["neon"], TASKS["manga"], size=64)
    assert same["frechet_distance"] < 1e-3 < 100 < other["frechet_distance"]
    assert (same["precision"], same["recall"], same["distance_name"]) == (1, 1, "FD-DINOv2-S")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reference one", "two or more pictures in one"),
        ("--reference nowhere", "nowhere does not exist"),
        ("--reference two --features x", "Choose dinov2, dinov2-112, inception"),
        ("--reference two --picture p.png", "Pass --shots"),
    ],
)
def test_a_mistake_is_named_before_any_work(flags, message, embedded):
    write_pictures(Path("one"), 1), write_pictures(Path("two"), 2)
    assert message in run("score", "two", *flags.split()).stderr
    assert not embedded
