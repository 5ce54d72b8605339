import json
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image

import leftmod
from leftmod.metrics.diversity import hardest_order
from tests.helpers import run, tiny_unet
from tests.toy import interrupted_at

pytestmark = pytest.mark.usefixtures("embedded", "vgg")


@pytest.fixture
def tasks():
    for task, colours in {"$red": ("red", "darkred"), "blue": ("blue", "navy")}.items():
        Path(task).mkdir()
        for colour in colours:
            Image.new("RGB", (16, 16), colour).save(f"{task}/{colour}.png")
    return ["$red", "blue"]


def test_the_next_task_is_the_farthest_from_the_current_one():
    sets = [place + 0.1 * torch.randn(3, 3, 1, 1) for place in (0, 2, -5, 9, 4)]
    assert hardest_order(lambda images: images.flatten(1), sets) == [0, 3, 2, 4, 1]


def test_left_forgets_exactly_nothing_and_fine_tuning_forgets(base, tasks):
    flags = [
        "--base",
        base,
        "--steps",
        40,
        "--count",
        8,
        "--method",
        "left",
        "--method",
        "finetune",
    ]
    report = json.loads(run("lifelong", *tasks, *flags, "--json").stdout)
    assert sorted(report["order"]) == tasks
    assert all(row["final"] == row["learned"] for row in report["methods"]["left"].values())
    first, last = (report["methods"]["finetune"][task] for task in report["order"])
    assert first["forgetting"] > 0 == last["forgetting"]
    assert (
        run("generate", "--task", "blue", "--store", "lifelong/left", "--out", "o").exit_code == 0
    )
    assert Image.open("lifelong/forgetting.png").width > 500
    assert "--overwrite" in run("lifelong", *tasks, *flags).stderr


@pytest.mark.parametrize("method", ["left", "finetune"])
def test_a_sequence_resumes_to_the_same_report(base, tasks, method):
    options = {"methods": [method], "steps": 4, "checkpoint_every": 2, "count": 4}
    whole = leftmod.lifelong(tasks, "whole", base, **options)
    with interrupted_at(3):
        leftmod.lifelong(tasks, "broken", base, **options)
    assert leftmod.lifelong(tasks, "broken", base, **options) == whole
    Path("broken/report.json").unlink()
    assert leftmod.lifelong(tasks, "broken", base, **options) == whole


def test_lora_runs_where_it_applies(base, tasks):
    diffusers.DDPMPipeline(tiny_unet(), diffusers.DDPMScheduler()).save_pretrained("ddpm")
    options = {"methods": ["lora"], "count": 2, "reorder": False}
    few, more = (leftmod.lifelong(tasks, f"{n}", "ddpm", steps=n, **options) for n in (1, 3))
    for task in tasks:
        row = more["methods"]["lora"][task]
        assert row["final"] == row["learned"] != few["methods"]["lora"][task]["learned"]
    normed = torch.nn.Sequential(torch.nn.Linear(4, 192), torch.nn.BatchNorm1d(192))
    normed.append(torch.nn.Unflatten(1, (3, 8, 8)))
    rows = leftmod.lifelong(tasks, "normed", normed, steps=3, **options)["methods"]["lora"]
    assert [row["forgetting"] for row in rows.values()] == [0, 0]
    with pytest.raises(ValueError, match="fits no layer"):
        leftmod.lifelong(tasks, "out", base, **options)
