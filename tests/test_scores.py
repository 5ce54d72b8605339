import json
import shutil
import sys
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.nn import functional as F

import leftmod
from leftmod.builtin import TASKS
from leftmod.formats.folder import save_base
from leftmod.images import to_float, to_levels
from leftmod.inference.sampling import latents
from leftmod.metrics import features
from leftmod.metrics.distances import frechet_distance, kid, precision, recall
from leftmod.metrics.diversity import Clusters
from leftmod.metrics.lpips import LPIPS
from tests.helpers import learned, run, tiny_discriminator, tiny_generator, write_pictures


def test_the_frechet_distance_is_the_published_formula():
    a, b = (torch.randn(300, 6).double() @ torch.randn(6, 6).double() + i for i in range(2))
    root = torch.linalg.eigvals(a.T.cov() @ b.T.cov()).sqrt().real.sum()
    expected = (a.mean(0) - b.mean(0)).square().sum() + (a.T.cov() + b.T.cov()).trace() - 2 * root
    assert frechet_distance(a, b) == pytest.approx(float(expected), rel=1e-9)


def test_the_scores_agree_with_torch_fidelity():
    from torch_fidelity import metric_fid, metric_kid, metric_prc

    made, real = (torch.randn(200, 12).double() * (1 + shift) + shift for shift in (0.3, 0.0))
    statistics = map(metric_fid.fid_features_to_statistics, (made, real))
    theirs = metric_fid.fid_statistics_to_metric(*statistics, verbose=False)
    whole = {"kid_subsets": 1, "kid_subset_size": 200, "verbose": False}
    theirs |= metric_kid.kid_features_to_metric(made, real, **whole)
    theirs |= metric_prc.prc_features_to_metric(made, real, verbose=False)
    for name, ours in {
        "frechet_inception_distance": frechet_distance,
        "kernel_inception_distance_mean": kid,
        "precision": precision,
        "recall": recall,
    }.items():
        assert 0 < ours(made, real) == pytest.approx(theirs[name], rel=1e-6)


@given(st.integers(2, 9), st.integers(2, 9), st.integers(1, 40), st.booleans())
def test_few_or_identical_samples_give_sound_numbers(n, m, width, identical):
    torch.manual_seed(n * m * width)
    a, b = torch.randn(1 if identical else n, width).expand(n, -1), torch.randn(m, width)
    assert 0 <= frechet_distance(a, a) < 1e-6
    assert 0 < frechet_distance(a, b) == pytest.approx(frechet_distance(b, a), rel=1e-6)
    assert precision(a, a) == recall(a, a) == 1
    assert kid(a, a) == 0
    assert abs(kid(a, b)) < torch.inf


def test_kid_is_unbiased_and_sees_a_shift():
    same = torch.tensor([kid(*torch.randn(2, 20, 8)) for _ in range(300)])
    assert same.mean().abs() < 3 * same.std() / 300**0.5
    assert kid(torch.randn(1500, 8), torch.randn(1200, 8) + 1) > 10 * same.std()


def test_a_dropped_mode_costs_recall_and_not_precision():
    real = torch.cat([torch.randn(700, 2), torch.randn(700, 2) + 50])
    made = torch.randn(700, 2)
    assert precision(made, real) > 0.9
    assert 0.45 < recall(made, real) <= 0.5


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
    run("generate", "--task", "t", "--count", 12, "--noise", "random", "--out", "out")
    again = json.loads(run("score", "out", "--reference", real, "--shots", shots, "--json").stdout)
    for key in ("frechet_distance", "kid", "precision", "recall", "i_lpips", "b_lpips", "samples"):
        assert again[key] == pytest.approx(ours[key], rel=1e-4)


def test_dinov2_tells_tasks_apart_and_is_not_called_fid(download):
    same = download(lambda: leftmod.score(TASKS["manga"], TASKS["manga"], size=64))
    other = leftmod.score(TASKS["neon"], TASKS["manga"], size=64)
    assert same["frechet_distance"] < 1e-3 < 100 < other["frechet_distance"]
    assert (same["precision"], same["recall"], same["distance_name"]) == (1, 1, "FD-DINOv2-S")
    assert same["kid"] == 0


def test_dinov2_at_112_px_has_its_own_name_and_numbers(download):
    images = leftmod.load_images(TASKS["manga"], 64)[:1]
    small = download(lambda: features.Features("dinov2-112"))
    assert small.distance_name == "FD-DINOv2-S/112"
    assert not torch.allclose(small.cached([images]), features.Features("dinov2").cached([images]))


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


def test_kid_stays_unbiased_when_the_sets_share_pictures():
    pools = torch.randn(300, 15, 8)
    overlapping = torch.tensor([kid(pool[:10], pool[5:]) for pool in pools])
    assert overlapping.mean().abs() < 3 * overlapping.std() / 300**0.5
    points = torch.randn(1100, 8)
    assert kid(points, points.flip(0) * (1 + 1e-7 * torch.randn(1100, 8))) == 0


def test_small_counts_are_pointed_out_and_larger_ones_are_not(embedded, caplog):
    few, many = write_pictures(Path("few"), 12), write_pictures(Path("many"), 13)
    assert not leftmod.score(many, many)["small_counts"]
    assert "biased" not in run("score", many, "--reference", many).output + caplog.text
    assert leftmod.score(many, few)["small_counts"]
    assert "13 samples and 12 real pictures are too few" in caplog.text
    assert "biased" in run("score", few, "--reference", many).stdout


def test_each_scored_sample_has_noise_of_its_own(generator, shots, embedded):
    """At truncation 0 all seeds have one style, so only noise can part their images."""
    for noise, options, distinct in (("random", {}, 4), ("stored", {"noise": "stored"}, 1)):
        scores = leftmod.evaluate(generator, shots, count=4, truncation=0, **options)
        assert len(torch.stack(embedded[-4:]).unique(dim=0)) == distinct
        assert scores["sampling"]["noise"] == noise


def test_random_noise_follows_from_each_seed_alone(generator, monkeypatch):
    def draw(seeds, **options):
        return leftmod.generate(generator, seeds, dtype=torch.float32, **options)

    state, images = torch.get_rng_state(), draw(range(5), noise="random")
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.allclose(images, draw(range(5)), atol=0.01)
    torch.testing.assert_close(draw([3, 1], noise="random", batch_size=1), images[[3, 1]])
    monkeypatch.setattr("leftmod.models.stylegan2.generator.LARGE_MAP", 1)
    torch.testing.assert_close(draw(range(5), noise="random"), images)
    with pytest.raises(ValueError, match="Choose stored or random"):
        draw([0], noise="const")


def test_random_noise_is_standard_and_apart_from_the_latent(generator):
    maps = generator.seeded_noise(range(400))
    assert [each.shape[1:] for each in maps] == [(1, side, side) for side in (4, 8, 8, 16, 16)]
    firsts = torch.stack([each[:, 0, 0, 0] for each in maps])
    together = torch.cat([firsts, latents(range(400), 1).T])
    torch.testing.assert_close(together.cov(), torch.eye(6), rtol=0, atol=0.25)


def test_a_base_with_no_noise_and_an_old_pickle_take_the_option():
    quiet = tiny_generator(noise=False)
    assert torch.equal(leftmod.generate(quiet, [0], noise="random"), leftmod.generate(quiet, [0]))
    old = torch.load(Path(__file__).parent / "formats/1/wrapped.pt", weights_only=False)
    assert not torch.equal(leftmod.generate(old, [0], noise="random"), leftmod.generate(old, [0]))


def test_a_foreign_generators_own_noise_is_seeded_in_eval_mode(shots, embedded):
    class Noisy(nn.Sequential):
        def forward(self, z):
            return super().forward(z).view(-1, 3, 4, 4) + 0.3 * torch.randn(len(z), 3, 4, 4)

    model = Noisy(nn.Linear(8, 48), nn.BatchNorm1d(48))
    state, first = torch.get_rng_state(), leftmod.evaluate(model, shots, count=6)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert leftmod.evaluate(model, shots, count=6) == first
    assert model.training
    assert model[1].num_batches_tracked == 0


@pytest.fixture
def inception(monkeypatch):
    """A small network with the outline of torch-fidelity's Inception."""
    unit = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 4, 3, 2), bn=nn.BatchNorm2d(4)))
    layers = OrderedDict(first=unit, relu=nn.ReLU(), AvgPool=nn.AdaptiveAvgPool2d(1))
    model = nn.Sequential(layers | {"fc": nn.Linear(4, 2)}).eval()
    package = SimpleNamespace(FeatureExtractorInceptionV3=lambda *_: model)
    monkeypatch.setitem(sys.modules, "torch_fidelity", package)
    features._inception_model.cache_clear()
    yield model[:-1]
    features._inception_model.cache_clear()


def test_pytorch_fid_takes_whole_files_through_torchs_bilinear(inception, generator):
    rng, expected = np.random.default_rng(0), []
    for folder in map(Path, ("made", "real")):
        folder.mkdir()
        rows = []
        for index, shape in enumerate([(20, 20, 3), (20, 20, 4), (12, 40, 3), (400, 320, 3)]):
            pixels = rng.integers(rng.integers(64, 256), size=shape, dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{index}.png")
            x = torch.from_numpy(pixels[..., :3]).permute(2, 0, 1)[None] / 255
            with torch.no_grad():
                rows.append(inception(2 * F.interpolate(x, 299, mode="bilinear") - 1).flatten())
        expected.append(torch.stack(rows))
    scores = leftmod.score("made", "real", features="pytorch-fid")
    assert scores["frechet_distance"] == pytest.approx(frechet_distance(*expected), rel=1e-3)
    assert (scores["distance_name"], scores["resizing"]) == ("FID (pytorch-fid)", "none")
    assert "Lanczos" in leftmod.score("made", "real", features="pytorch-fid", size=8)["resizing"]

    drawn = leftmod.generate(generator, range(3), noise="random")
    made = features.Features("pytorch-fid")(to_levels(drawn))
    scores = leftmod.evaluate(generator, "real", count=3, features="pytorch-fid")
    assert scores["frechet_distance"] == pytest.approx(frechet_distance(made, expected[1]), 1e-3)

    Path("real/3.png").write_bytes(Path("real/3.png").read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"Cannot read the image real.3\.png"):
        leftmod.score("made", "real", features="pytorch-fid")


def precisions():
    backends = torch.backends
    operations = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)
    return tuple(each.fp32_precision for each in operations)


@pytest.fixture(params=["default", "older switch", "newer switch"])
def tf32(request):
    """Each way in which a program may have TF32 on."""
    matmul = torch.backends.cuda.matmul
    if request.param == "older switch":
        torch.set_float32_matmul_precision("high")
    elif request.param == "newer switch":
        matmul.fp32_precision = "tf32"
    yield
    torch.set_float32_matmul_precision("highest")
    matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_scoring_is_in_float32_and_gives_the_settings_back(tf32, generator, shots, monkeypatch):
    seen, before = set(), precisions()

    def network(images):
        seen.add((precisions(), torch.is_autocast_enabled("cpu")))
        return images.flatten(1)[:, :4].float()

    monkeypatch.setitem(features._NETWORKS, "dinov2", (lambda _: network, "FD-test", "pixels"))
    generator.register_forward_hook(lambda *call: seen.add((precisions(), False)))
    images = torch.randn(2, 3, 4, 4)
    with torch.autocast("cpu"):
        leftmod.evaluate(generator, shots, count=2)
        features.Features("dinov2")(images)
        Clusters(network, images).add(images)
    with pytest.raises(ValueError, match="Unknown features"):
        leftmod.score(shots, shots, features="x")
    assert seen == {(("ieee",) * 3, False)}
    assert precisions() == before
    assert torch.backends.cudnn.allow_tf32


def test_each_kind_of_device_has_its_own_cached_features(embedded):
    images, network = torch.zeros(2, 3, 4, 4, dtype=torch.uint8), features.Features("dinov2")
    network._network = lambda x: torch.full((len(x), 1), float(x.is_meta))
    for device, expected in (("cpu", 0), ("meta", 1), ("cpu", 0)):
        network.device = torch.device(device)
        assert network.cached([images])[0] == expected


def test_evaluate_scores_each_task_the_base_and_blends(base, shots, embedded, monkeypatch):
    monkeypatch.setattr("leftmod.jobs.score.scoring_lpips", lambda _: lambda x: x.flatten(1))
    save_base(Path("other"), tiny_generator(1), tiny_discriminator(), {})
    store, model = leftmod.AdapterStore(), leftmod.load_generator(base)
    for task in "ab":
        store.save(learned(model, task), task)
    store.save(other := learned(leftmod.load_generator("other"), "c"), "c")
    store.note_shots("a", shots)

    def printed(*flags):
        return run("evaluate", *flags, "--reference", shots, "--count", 4).stdout

    def expected(generator, blend):
        leftmod.set_adapter(generator, blend)
        return pytest.approx(leftmod.evaluate(generator, shots, count=4)["frechet_distance"])

    each = json.loads(printed("--task=a", "--task=c", "--task=b:0.5", "--task=a:0", "--json"))
    assert [(row["task"], row["frechet_distance"]) for row in each["scores"]] == [
        ("a", expected(model, "a")),
        ("c", expected(other, "c")),
        ("b:0.5", expected(model, {"b": 0.5})),
        ("a:0", expected(model, None)),
    ]
    assert [bool(row["picture"]) for row in each["scores"]] == [True, False, False, False]
    assert json.loads(printed("--task=a", "--json")) == each["scores"][0]
    assert printed("--task=a", "--task=b").count("FD-test") == 2
    blend = json.loads(printed("--task=a:0.5", "--task=b", "--blend", "--json"))
    assert blend["frechet_distance"] == expected(model, {"a": 0.5, "b": 1})
    alone = json.loads(printed("--base", base, "--shots", shots, "--picture=p.png", "--json"))
    assert (alone["task"], alone["frechet_distance"]) == (None, expected(model, None))
    assert Path("p.png").exists()
    rounded = json.loads(printed("--task=b", "--precision=bf16", "--json"))
    assert rounded["sampling"]["dtype"] == "torch.bfloat16"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "to score the base alone, --reference"),
        ("--blend", "--blend needs tasks"),
        ("--task a --task b --blend", "A blend has no pictures"),
        ("--task a --task b", "The pictures of 'b' are not here"),
        ("--task a --task x", "There is no task 'x'"),
        ("--task a --task b --picture p.png", "Pass one --task"),
    ],
)
def test_evaluate_names_a_mistake_before_it_scores_any_task(flags, message, base, shots, embedded):
    store, model = leftmod.AdapterStore(), leftmod.load_generator(base)
    for task in "ab":
        store.save(learned(model, task), task)
    store.note_shots("a", shots)
    assert message in run("evaluate", *flags.split()).stderr
    assert not embedded
