"""Baselines, the settings and callbacks that researchers use, and sweeps."""

import csv
import json
import shutil
from pathlib import Path
from statistics import mean, stdev

import pytest
import torch
from accelerate.tracking import GeneralTracker

import leftmod
from leftmod.jobs.running_scores import read_scores
from leftmod.jobs.tables import as_csv, as_latex, as_markdown
from leftmod.jobs.train import recipe_for
from leftmod.recipes.few_shot.baselines import CORRESPONDING
from leftmod.settings import BASELINES, FINE_TUNING, TrainSettings
from tests.helpers import assert_same, run, snapshot, tiny_generator, write_pictures
from tests.toy import interrupted_at


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("recipe", BASELINES)
def test_generate_and_evaluate_open_a_baseline(base, shots, recipe, embedded, vgg):
    given = leftmod.load_generator(base)
    before = snapshot(given)
    trained = leftmod.train("t", shots, given, recipe=recipe, steps=2, learning_rate=0.05)
    assert run("generate", "--task", "t", "--count", 2, "--out", "drawn").exit_code == 0
    drawn = leftmod.load_images("drawn", 16) / 127.5 - 1
    torch.testing.assert_close(drawn, leftmod.generate(trained, range(2)), atol=0.02, rtol=0)
    assert (drawn - leftmod.generate(tiny_generator(), range(2))).abs().max() > 0.05
    scores = json.loads(run("evaluate", "--task", "t", "--count", 4, "--json").stdout)
    expected = leftmod.evaluate(trained, shots, shots=shots, count=4)
    assert (scores["b_lpips"], scores["kid"]) == (expected["b_lpips"], expected["kid"])
    assert_same(snapshot(leftmod.unwrap(given)), before)
    with pytest.raises(FileExistsError, match="--overwrite"):
        leftmod.train("t", shots, base, recipe=recipe, steps=2)
    if recipe in FINE_TUNING:
        blend = run("generate", "--task", "t", "--task", "t", "--out", "blend")
        assert "is a whole model" in blend.output


def test_style_offsets_change_only_the_styles(base, shots):
    factors = leftmod.adapter_state_dict(leftmod.train("t", shots, base, recipe="styles", steps=2))
    moved = {name for name, x in factors.items() if not ((x == 0).all() or (x == 1).all())}
    learned = {name for name in moved if not name.endswith(".a_in")}  # That one starts at random.
    assert len(learned) == 8
    assert all(name.endswith(".affine.bias.b_add") for name in learned)


def test_freezed_leaves_the_discriminators_first_layers_alone(base, shots):
    def trained(recipe):
        layers = []

        def note(progress):
            layers.append(snapshot(progress._recipe.discriminator.trunk))

        leftmod.train(recipe, shots, base, recipe=recipe, steps=2, callback=note)
        return changed(*layers)

    whole, part = trained("finetune"), trained("freezed")
    assert "out.weight" in part
    assert {"from_rgb.weight", "blocks.0.conv.weight"} <= whole - part


def test_correspondence_is_the_divergence_of_the_samples_similarities(base, shots):
    generator = leftmod.load_generator(base).requires_grad_()
    recipe, _ = recipe_for(
        generator, None, leftmod.load_images(shots, 16), TrainSettings(recipe="cdc")
    )
    recipe.eval().source.model.eval()
    assert recipe.diversity_losses()["correspondence"].abs() < 1e-3
    generator.synthesis.constant.data.normal_()
    torch.manual_seed(1)
    z = torch.randn(CORRESPONDING, 8)

    def shares(model):
        model.synthesis(model.mapping(z), maps := [])
        rows = [
            [torch.cosine_similarity(x[i].flatten(), x[j].flatten(), 0) for j in range(4) if j != i]
            for x in maps
            for i in range(4)
        ]
        return torch.tensor(rows).softmax(1)

    with torch.no_grad():
        source, adapted = shares(tiny_generator()), shares(generator)
        torch.manual_seed(1)
        expected = 1000 * (source * (source / adapted).log()).mean()
        torch.testing.assert_close(
            recipe.diversity_losses()["correspondence"], expected, atol=1e-3, rtol=0.01
        )


@pytest.mark.parametrize("recipe", ["fast", "finetune"])
def test_the_learning_rate_bounds_the_first_step(base, shots, recipe):
    generator = leftmod.load_generator(base)
    generator = leftmod.wrap(generator) if recipe == "fast" else generator.requires_grad_()
    own, rates = set(generator.parameters()), []
    for rate in (None, 0.5):
        settings = TrainSettings(recipe=recipe, steps=2, learning_rate=rate)
        torch.manual_seed(0)
        made, _ = recipe_for(generator, None, leftmod.load_images(shots, 16), settings)
        groups = [group for each in made.optimizers for group in each.param_groups]
        rates.append(torch.tensor([g["lr"] for g in groups if own.intersection(g["params"])]))
    torch.testing.assert_close(rates[1], 0.5 * rates[0] / rates[0].max())


def test_include_and_exclude_choose_the_layers(base, shots):
    patterns = ("--include", "synthesis.convs.3", "--include", "*.4", "--exclude", "*.affine")
    common = ("--data", shots, "--base", base, "--steps", 2, *patterns)
    expected = {"synthesis.convs.3", "synthesis.convs.4"}
    assert run("train", "--task", "left", *common).exit_code == 0
    factors = leftmod.adapter_state_dict(leftmod.AdapterStore().load(tiny_generator(), "left"))
    assert {name.rsplit(".", 2)[0] for name in factors} == expected
    assert run("train", "--task", "all", "--recipe", "finetune", *common).exit_code == 0
    tuned = leftmod.load_generator(leftmod.AdapterStore().model_folder("all"))
    moved = changed(snapshot(tiny_generator()), snapshot(tuned))
    assert {name.rsplit(".", 1)[0] for name in moved} == expected


class Notebook(GeneralTracker):
    name, requires_logging_directory, tracker = "notebook", False, None

    def __init__(self):
        self.values = {}

    def log(self, values, step=None):
        self.values.setdefault(step, {}).update(values)


def test_callbacks_trackers_and_scores_follow_a_run_and_leave_it_unchanged(base, shots, embedded):
    notebook, seen = Notebook(), []

    def callback(progress):
        seen.append((progress.step, progress.steps, "structure" in progress.losses))
        with progress.generator() as generator:
            progress.log({"mine": float(generator(torch.randn(1, 8)).mean().detach())})

    options = {"steps": 5, "checkpoint_every": 2}
    watching = {"log_with": notebook, "reference": shots, "score_every": 2, "count": 4}
    with interrupted_at(3):
        leftmod.train("t", shots, base, **options, **watching)
    watched = leftmod.train("t", shots, base, callback=callback, **options, **watching)
    assert seen == [(step, 5, True) for step in (3, 4, 5)]
    assert {"mine", "frechet_distance", "structure", "closeness"} <= set(notebook.values[5])
    rows = read_scores(Path("adapters/_runs/t"))
    assert [row["step"] for row in rows] == [2, 4, 5]
    assert rows[-1]["frechet_distance"] == notebook.values[5]["frechet_distance"]
    plain = leftmod.train("plain", shots, base, **options)
    assert_same(*map(leftmod.adapter_state_dict, (watched, plain)))


def test_a_tracker_that_is_missing_or_unknown_is_refused(base, shots):
    for name, words in {"comet_ml": "not installed", "diary": "Choose between"}.items():
        with pytest.raises(ValueError, match=words):
            leftmod.train("t", shots, base, steps=1, log_with=name)


def test_a_sweep_tabulates_its_runs_and_repeats_none(base, shots, embedded, vgg, monkeypatch):
    for task, count in {"a_1": 5, "b": 6}.items():
        shutil.copytree(shots, f"{task}/shots")
        write_pictures(Path(task, "held-out"), count)
    write_pictures(Path("b/oracle"), 7)
    command = ["sweep", "a_1", "b", "--base", base, "--steps", 2, "--count", 4, "--seeds", 2]
    command += ["--recipe", "fast", "--recipe", "finetune", "--rank", 2, "--json"]
    results = json.loads(run(*command).stdout)["results"]
    distances = {}
    for each in results:
        distances.setdefault((each["task"], each["recipe"]), []).append(each["frechet_distance"])
    with Path("sweep/results.csv").open() as file:
        rows = {(row["Task"], row["Recipe"]): row for row in csv.DictReader(file)}
    own, (start,), (goal,) = (distances["b", name] for name in ("fast", "base", "oracle"))
    assert float(rows["b", "fast"]["Distance sd"]) == pytest.approx(stdev(own)) != 0
    gap = (start - mean(own)) / (start - goal)
    assert float(rows["b", "fast"]["Gap closed"]) == pytest.approx(gap)
    overall = mean(own + distances["a_1", "fast"])
    assert float(rows["Mean", "fast"]["Distance"]) == pytest.approx(overall)
    assert r"a\_1 & finetune" in Path("sweep/results.tex").read_text()
    assert sorted(path.name for path in Path("sweep/figures").iterdir()) == ["a_1.png", "b.png"]

    monkeypatch.setattr("leftmod.jobs.sweep.train", None)
    assert json.loads(run(*command).stdout)["results"] == results
    assert "made with another steps" in run(*command, "--steps", 3).output


def test_a_name_stays_text_in_every_table():
    rows = [{"Task": "=a|b <i>\n\\x{50%}", "Score": [1.0, 3.0]}]
    assert as_markdown(rows).splitlines()[2] == r"| =a\|b \<i\> \\x{50%} | 2.000 ± 1.414 |"
    assert r"\textbackslash{}x\{50\%\} & 2.000 $\pm$ 1.414 \\" in as_latex(rows)
    assert list(csv.reader(as_csv(rows).splitlines(True)))[1][0] == "'" + rows[0]["Task"]
