"""The manual's commands and snippets, and the examples, run as printed.

Each page runs from top to bottom, in a folder that holds the files that its text speaks of. Runs
are cut to a step or two, and downloads come from servers on loopback.
"""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import click
import pytest
import torch

import funit.cli
import leftmod
from funit import official
from funit.builtin import CONTENT, LOOKS
from leftmod import interface, training
from leftmod.builtin import TASKS
from leftmod.cli import main
from leftmod.formats import lora
from leftmod.formats.pipelines import from_pipeline
from leftmod.hub import downloads
from leftmod.jobs import project, score
from leftmod.models.diffusion import Diffusion
from leftmod.recipes.few_shot import fast
from tests import helpers
from tests.nvidia import Persistent, nvidia_state, pickled
from tests.pipelines import tiny_text_to_image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {"leftmod": main, "leftmod-train": main.commands["train"], "funit": funit.cli.main}
# These take minutes or a special machine even when cut short, so only their flags are checked.
PARSED = re.compile(
    r"(leftmod (pretrain|lifelong|sweep)|funit evaluate)"
    r"|.*(--preset paper|--log-with|--score-every|data/looks|cifar/)"
)
STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
NOT_OURS = ("pip", "python3", "hf", "pytest", "cp")


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    for line in re.split(r"\n| && ", block.replace("\\\n", " ").replace(".venv/bin/", "")):
        if words := shlex.split(line, comments=True):
            yield words


@pytest.fixture
def short(monkeypatch, embedded):
    """Make every long job short."""
    fit, scores = training.fit, score.evaluate

    def briefly(recipe, data, steps, *others, **options):
        fit(recipe, data, min(steps, 2), *others, **options)

    for module in (
        "leftmod.jobs.train",
        "leftmod.jobs.lifelong",
        "funit.training",
        "funit.sharpening",
    ):
        monkeypatch.setattr(f"{module}.fit", briefly)
    monkeypatch.setattr(fast, "MAX_SAMPLES", 8)
    monkeypatch.setattr(fast, "PROJECTION_STEPS", 1)
    monkeypatch.setattr(project, "PROJECTION_STEPS", 2)
    monkeypatch.setattr(project, "LEAST_LIKENESS", -1)
    monkeypatch.setattr(score, "evaluate", lambda *a, **k: scores(*a, **k | {"count": 4}))
    monkeypatch.setattr(score, "scoring_lpips", lambda _: lambda x: x.flatten(1))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(interface, "serve", lambda app, *_, **__: app.get_api_info())


@pytest.fixture
def world(short, resnet, hub, monkeypatch):
    """The reader's own files, models and variables."""
    import diffusers

    for name in ("photos", "data/held-out/sketches"):
        shutil.copytree(TASKS["sketches"], name)
    for name, source in {"meerkats": LOOKS["afro"], "more-dogs": CONTENT}.items():
        shutil.copytree(source, name)
    for name in ("me.png", "dog.jpg"):
        shutil.copy(min(CONTENT.iterdir()), name)
    helpers.write_classes(Path("animals"), "ab")
    shutil.copytree("photos", "samples")
    Path("network.pkl").write_bytes(
        pickled(G_ema=Persistent(nvidia_state(helpers.tiny_generator())))
    )
    monkeypatch.setattr(downloads, "download", lambda *_, **__: Path("network.pkl"))
    translator = helpers.tiny_translator()
    state = {
        official.translator_key(k, translator.config): v for k, v in translator.state_dict().items()
    }
    torch.save({"gen": state}, "animal149_gen.pt")
    shutil.copytree(leftmod.builtin.BASES["portraits"], "my-base")
    ddpm = Diffusion(helpers.tiny_unet(), diffusers.DDIMScheduler())
    leftmod.push_to_hub(ddpm, "google/ddpm-cifar10-32", picture="me.png")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("leftmod.backbones._registered", dict(leftmod.backbones._registered))


def stock(text=""):
    """Store the built-in tasks that a page uses and does not train."""
    for task in TASKS:
        trains = rf"(^|/)leftmod-train --task {task}|train\(\"{task}"
        if not re.search(trains, text, re.MULTILINE):
            model = helpers.learned(leftmod.load_generator("portraits"), task)
            leftmod.AdapterStore().save(model, task)


def parse(command, arguments):
    """Raise as the command would for flags and arguments that it does not take."""
    if isinstance(command, click.Group):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    with mock.patch.object(click.Path, "convert", lambda _, value, *__: value):
        command.make_context("command", list(arguments))


def check(words):
    launched = "-m" in words and words[0] in ("torchrun", "accelerate")
    words = words[words.index("-m") + 1 :] if launched else words
    if words[0] == "python":
        script = words[2].replace(".", "/") + ".py" if words[1] == "-m" else words[1]
        with mock.patch("sys.path", [str((ROOT / script).parent), *sys.path]):
            parse(runpy.run_path(ROOT / script)["main"], words[3 if words[1] == "-m" else 2 :])
    elif words[0] not in NOT_OURS:
        command = PROGRAMS[words[0]]
        if launched or PARSED.match(" ".join(words)):
            parse(command, words[1:])
        else:
            result = helpers.run(*words[1:], command=command)
            assert result.exit_code == 0, (words, result.stderr)


def publish_stable_diffusion(monkeypatch):
    monkeypatch.setattr(lora, "STEPS", 2)
    monkeypatch.setattr(lora, "RANKS", (4,))
    monkeypatch.setattr(lora, "FITTING_ROUNDS", 1)
    leftmod.push_to_hub(from_pipeline(tiny_text_to_image()), STABLE_DIFFUSION, picture="me.png")


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.stem)
def test_a_page_runs_as_printed(page, world, monkeypatch):
    if STABLE_DIFFUSION in page.read_text():
        publish_stable_diffusion(monkeypatch)
    stock("\n".join(code for _, code in blocks(page)))
    names = {"leftmod": leftmod, "generator": helpers.tiny_generator()}
    names["discriminator"] = helpers.tiny_discriminator()
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            for words in commands(code):
                check(words)


@pytest.mark.parametrize("flags", ["--sco 5", "--scored many", "--scored 5 extra"])
def test_a_scripts_wrong_flags_are_noticed(flags):
    with pytest.raises(click.UsageError):
        check(["python", "benchmarks/speed.py", *flags.split()])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


@pytest.mark.parametrize(
    ("line", "result", "times"),
    [
        ("own_loop.py --steps 2", "sepia.png", 1),
        ("five_tasks.py", "was learned is 0\n", 5),
        ("adapt_pipeline.py photos", "adapted.png", 1),
        ("share_on_the_hub.py USER/sketches", "come back: True", 1),
        ("translate.py", "translated.png", 1),
    ],
)
def test_an_example_runs(line, result, times, world):
    stock()
    script, *arguments = line.split()
    command = runpy.run_path(ROOT / "examples" / script)["main"]
    assert helpers.run(*arguments, command=command).stdout.count(result) == times
    assert not result.endswith(".png") or Path(result).is_file()


@pytest.mark.parametrize("line", ["beside_a_lora.py --lora old.safetensors", "quantised_base.py"])
def test_a_text_to_image_example_runs(line, world, monkeypatch):
    publish_stable_diffusion(monkeypatch)
    script, *arguments = line.split()
    if arguments:
        old = helpers.learned(leftmod.load_generator(STABLE_DIFFUSION))
        leftmod.export(old, "old.safetensors", prompt="old")
    arguments += [STABLE_DIFFUSION, "photos", "--prompt", "new", "--out", "drawn.png"]
    result = helpers.run(*arguments, command=runpy.run_path(ROOT / "examples" / script)["main"])
    assert Path("drawn.png").is_file(), result.stderr
