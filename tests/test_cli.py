import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import leftmod
from leftmod.cli import main
from tests.helpers import run, write_pictures


@pytest.fixture
def trained(base, shots):
    result = run("train", "--task", "my ink", "--data", shots, "--base", base, "--steps", 3)
    assert result.exit_code == 0
    return result.stdout


def test_a_run_says_where_things_are_and_what_to_type_next(trained):
    adapter, picture, following = (line.split(":", 1)[1].strip() for line in trained.splitlines())
    assert Path(adapter, "adapter_model.safetensors").exists()
    assert Image.open(picture.partition(" (")[0]).width == 160
    assert run(*shlex.split(following)[1:]).exit_code == 0
    assert len(list(Path("samples/my ink").iterdir())) == 16


@pytest.mark.parametrize("blend", [{}, {"my ink": 1.0}, {"my ink": 8.0}])
def test_generate_writes_what_python_returns(trained, base, blend):
    tasks = [f"--task={task}:{weight}" for task, weight in blend.items()] or ["--base", base]
    result = run("generate", *tasks, "--count", 3, "--seed", 99, "--out", "out", "--json")
    assert Path(json.loads(result.stdout)["images"][0]).name == "seed000099.png"
    generator = leftmod.AdapterStore("adapters").load(leftmod.load_generator(base), "my ink")
    leftmod.set_adapter(generator, blend)
    expected = (leftmod.generate(generator, [99, 100, 101]) + 1) * 127.5
    torch.testing.assert_close(leftmod.load_images("out", 16).float(), expected, atol=0.51, rtol=0)


def test_compare_draws_a_row_for_the_base_and_each_task(trained):
    assert run("compare", "--count", 5).exit_code == 0
    assert Image.open("comparison.png").size == (5 * 16, 2 * (16 + 24))


def test_nothing_is_replaced_without_overwrite(trained, base, shots):
    for command in (
        ["train", "--task", "my ink", "--data", shots, "--base", base, "--steps", 1],
        ["generate", "--task", "my ink", "--out", "out"],
        ["compare"],
        ["pretrain", "--data", shots, "--out", "new", "--size", 8, "--steps", 1],
    ):
        run(*command)
        before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
        refused = run(*command)
        assert refused.exit_code == 1
        assert "--overwrite" in refused.stderr
        assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before
        assert run(*command, "--overwrite").exit_code == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --task nope", "'nope' is not a built-in task"),
        ("train --task nope", "manga, martians, neon, sketches, sunglasses"),
        ("train --task t --data missing", "missing does not exist"),
        ("train --task t --data empty", "empty holds no images"),
        ("train --task t --data damaged", "bad.png"),
        ("train --task sketches --base missing.pt", "missing.pt"),
        ("train --task sketches --rank 0", "rank must be 1 to 256"),
        ("train --task sketches --steps 0", "steps must be 1 or more"),
        ("train --task sketches --activation no", "Unknown activation"),
        ("train --task sketches --store damaged/bad.png", "is a file"),
        ("generate --task nope --out out", "no task 'nope'"),
        ("generate --task a:b --out out", "TASK:WEIGHT"),
        ("generate --seed -1 --out out", "seeds"),
        ("compare", "holds no tasks"),
        ("pretrain --data empty --out out --size 48", "power of two"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(command, message):
    Path("empty").mkdir()
    (write_pictures(Path("damaged"), 2) / "bad.png").write_text("not a picture")
    result = run(*command.split())
    assert result.exit_code == 1
    assert message in result.stderr
    assert len(result.output.splitlines()) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["damaged", "empty"]


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)])
def test_help_has_an_example_and_does_not_load_torch(command):
    python = [sys.executable, "-X", "importtime", "-m", "leftmod"]
    result = subprocess.run([*python, *command, "--help"], capture_output=True, text=True)
    assert "Example" in result.stdout
    assert "click" in result.stderr
    assert "torch" not in result.stderr
