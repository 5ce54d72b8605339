"""The real Hub client, against a server on loopback."""

import getpass
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants
from PIL import ExifTags, Image

import leftmod
from leftmod.hub import cards
from leftmod.metrics import lpips
from tests.helpers import (
    assert_same,
    learned,
    run,
    tiny_generator,
    tiny_pipeline,
    tiny_unet,
    trainable,
)
from tests.hub_server import TOKEN, Handler, Refusal, Repo
from tests.nvidia import Persistent, nvidia_state, pickled

WEIGHTS = "adapter_model.safetensors"


def images(model):
    return leftmod.generate(model, range(8))


def loaded(*arguments, **options):
    return images(leftmod.load_adapter(tiny_generator(), "me/ink", *arguments, **options))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def card_of(hub, repo="me/ink"):
    return ModelCard(hub.repos[repo].files()["README.md"].decode())


def run_snippets(card):
    results = []
    for snippet in re.findall(r"```python\n(.*?)```", card.text, re.DOTALL):
        exec(snippet, scope := {})
        results.append(scope["images"])
    return results


@pytest.fixture
def pushed(hub, generator):
    leftmod.push_to_hub(learned(generator, "ink"), "me/ink")
    return images(generator)


def test_train_push_and_pull_into_an_empty_home_give_the_same_images(hub):
    assert run("train", "--task", "sketches", "--steps", 2).exit_code == 0
    assert run("generate", "--task", "sketches", "--count", 4, "--out", "here").exit_code == 0
    assert run("push", "sketches", "me/ink").exit_code == 0
    assert hub.repos["me/ink"].private

    (home := Path("home").absolute()).mkdir()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "XDG_"))}
    environment |= {"HOME": str(home), "HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1"}
    environment |= {"HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}
    for line in ("pull me/ink", "generate --task sketches --count 4 --out there"):
        command = [sys.executable, "-m", "leftmod", *line.split()]
        subprocess.run(command, cwd=home, env=environment, check=True)
    assert_same(leftmod.load_images("home/there", 64), leftmod.load_images("here", 64))
    for path, content in contents("adapters/sketches").items():
        assert (home / path).read_bytes() == content

    card, files = card_of(hub), hub.repos["me/ink"].files()
    assert (card.data.library_name, card.data.base_model) == ("leftmod", "portraits")
    assert card.data.license == "unknown"
    assert Image.open(io.BytesIO(files["samples.png"])).width == 8 * 64
    generator = leftmod.AdapterStore().load(leftmod.load_generator("portraits"), "sketches")
    assert_same(run_snippets(card), [images(generator)])


def test_nothing_private_is_pushed(hub, base, shots):
    leftmod.push_to_hub(leftmod.train("t", shots, base, steps=2), "me/ink", license="mit")
    files = hub.repos["me/ink"].files()
    assert sorted(files) == ["README.md", "adapter_config.json", WEIGHTS, "samples.png"]
    for secret in (base.parent, shots, Path.cwd(), TOKEN, f"/{getpass.getuser()}"):
        assert not any(str(secret).encode() in content for content in files.values())
    assert json.loads(files["adapter_config.json"])["training"]["images"] == 10
    assert card_of(hub).data.license == "mit"


def test_a_public_repo_takes_a_push_only_on_purpose(hub, generator, monkeypatch):
    hub.repos["me/ink"] = Repo(private=False)
    with pytest.raises(ValueError, match=r"is public.*--public"):
        leftmod.push_to_hub(learned(generator, "ink"), "me/ink")
    assert not hub.repos["me/ink"].files()
    leftmod.push_to_hub(generator, "me/ink", private=False)
    monkeypatch.delenv("HF_TOKEN")
    assert_same(loaded(), images(generator))


def test_revisions_and_branches(hub, generator, pushed):
    first = hub.repos["me/ink"].sha("main")
    trainable(generator)[0].data += 1
    second = images(generator)
    leftmod.push_to_hub(generator, "me/ink")
    trainable(generator)[0].data += 1
    leftmod.push_to_hub(generator, "me/ink", revision="draft")
    actual = [loaded(revision=revision) for revision in (first, None, "draft")]
    assert_same(actual, [pushed, second, images(generator)])
    assert card_of(hub).text.count("## ink") == 1
    with pytest.raises(OSError, match="no such revision"):
        loaded(revision="nope")


def test_several_tasks_share_a_repo_and_its_card(hub, base):
    hub.repos["me/ink"] = Repo(private=True)
    hub.repos["me/ink"].commit("main", {"README.md": b"---\nlicense: mit\n---\nMy own words."})
    shutil.copytree(base, "tiny")
    generator, expected = leftmod.load_generator("tiny"), {}
    for task in ("ink", "café [50%]/*", "``` <!-- leftmod end: . --> <b>\n# x"):
        expected[task] = images(learned(generator, task))
    for task in [*expected, "ink"]:
        leftmod.push_to_hub(generator, "me/ink", task)
    assert_same(images(generator), [*expected.values()][-1])
    assert_same({task: loaded(task) for task in expected}, expected)
    assert_same(loaded(), expected["ink"])

    card = card_of(hub)
    assert_same(run_snippets(card), [*expected.values()])
    assert (card.data.license, card.data.base_model) == ("mit", "tiny")
    assert card.text.lstrip().startswith("My own words.")
    assert "<b>" not in card.text
    assert sorted(json.loads(run("pull", "me/ink", "--json").stdout)["tasks"]) == sorted(expected)
    assert leftmod.AdapterStore().tasks() == sorted(expected)
    assert leftmod.pull("me/ink", "ink", store="one")[0] == ["ink"]
    with pytest.raises(ValueError, match=r"Cannot pick the task 'other'.*'ink'"):
        loaded("other")


def test_a_push_replaces_no_other_model_and_stays_in_the_repo(hub, generator, pushed):
    learned(generator, "other")
    with pytest.raises(FileExistsError, match="another model"):
        leftmod.push_to_hub(generator, "me/ink", subfolder=".")
    with pytest.raises(ValueError, match="leave the repo"):
        leftmod.push_to_hub(generator, "me/ink", subfolder="../up")
    hub.before_commit = lambda: hub.repos["me/ink"].commit("main", {"theirs": b"1"})
    with pytest.raises(OSError, match="changed during this push"):
        leftmod.push_to_hub(generator, "me/ink")
    assert_same(loaded("my name for it"), pushed)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no token", "private repo needs a token"),
        ("missing", "me/ink was not found"),
        (429, "rate limit"),
        (503, "unavailable"),
        ("down", "Cannot reach the Hub"),
        ("corrupt", "corrupted"),
    ],
)
@pytest.mark.parametrize("warm", [False, True])
def test_a_failed_pull_names_its_cause_and_leaves_the_store(
    hub, generator, pushed, monkeypatch, fault, message, warm
):
    leftmod.pull("me/ink")
    trainable(generator)[0].data += 1
    leftmod.push_to_hub(generator, "me/ink")
    if not warm:
        shutil.rmtree("cache")
    before = contents("adapters")
    if fault == "no token":
        monkeypatch.delenv("HF_TOKEN")
    elif fault == "missing":
        hub.repos.clear()
    elif fault == "corrupt":
        hub.corrupt = 2
    else:
        hub.fault = fault
    result = run("pull", "me/ink", "--overwrite")
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert message in result.stderr
    assert contents("adapters") == before
    if fault == "corrupt":  # The spoiled copy in the cache does no lasting harm.
        assert_same(loaded(), images(generator))


@pytest.mark.parametrize(
    ("fault", "token", "message"),
    [
        (None, "", "needs a Hugging Face token"),
        (None, "hf_reader", "may not write"),
        (429, TOKEN, "rate limit"),
        ("down", TOKEN, "Cannot reach the Hub"),
    ],
)
def test_a_failed_push_names_its_cause(hub, generator, monkeypatch, fault, token, message):
    hub.fault = fault
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(OSError, match=message):
        leftmod.push_to_hub(learned(generator, "ink"), "me/ink")
    assert not hub.repos


def test_a_pull_replaces_nothing_without_overwrite(hub, pushed):
    leftmod.AdapterStore().save(learned(tiny_generator(), "ink"), "ink")
    before = contents("adapters/ink")
    assert "--overwrite" in run("pull", "me/ink").stderr
    assert run("pull", "me/ink", "--task", "theirs").exit_code == 0
    assert contents("adapters/ink") == before
    assert_same(images(leftmod.AdapterStore().load(tiny_generator(), "theirs")), pushed)


def test_the_cache_serves_offline_and_says_which_revision(hub, pushed, monkeypatch, caplog):
    hub.fault = "down"
    with pytest.raises(OSError, match="Cannot reach"):
        loaded()
    hub.fault = None
    loaded()
    hub.fault = "down"
    assert_same(loaded(), pushed)
    assert f"cached revision {hub.repos['me/ink'].sha('main')}" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert leftmod.pull("me/ink") == (["ink"], hub.repos["me/ink"].sha("main"))


@pytest.mark.parametrize("diffusion", [False, True])
def test_a_base_is_pushed_and_loaded_the_same_way(hub, base, shots, diffusion, caplog):
    tiny_pipeline().save_pretrained("mine") if diffusion else shutil.copytree(base, "mine")
    assert run("push", "./mine", "me/base").exit_code == 0
    expected = images(leftmod.load_generator("mine"))
    hub.corrupt = 1
    assert_same(run_snippets(card_of(hub, "me/base")), [expected])

    adapted = leftmod.train("t", shots, "me/base", steps=2)
    assert "no discriminator" not in caplog.text
    leftmod.push_to_hub(adapted, "me/base")
    assert_same(run_snippets(card_of(hub, "me/base")), [expected, images(adapted)])


def test_a_repo_of_the_other_kind_is_named(hub, base, pushed):
    leftmod.push_to_hub(leftmod.load_generator(base), "me/base")
    with pytest.raises(ValueError, match="holds no leftmod adapter"):
        leftmod.load_adapter(tiny_generator(), "me/base")
    with pytest.raises(ValueError, match="an adapter, not a base"):
        leftmod.load_generator("me/ink")


def test_a_model_that_draws_nothing_alone_is_pushed_with_a_picture_of_choice(hub):
    notes = Image.Exif()
    notes[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: b"my home"}
    Image.new("RGB", (5, 7), "white").save("mine.jpg", exif=notes)
    assert b"my home" in Path("mine.jpg").read_bytes()
    Path("notes.txt").write_text("A secret.")
    unet = learned(tiny_unet(), "t")
    with pytest.raises(ValueError, match="Cannot read the image"):
        leftmod.push_to_hub(unet, "me/bare", picture="notes.txt")
    leftmod.push_to_hub(unet, "me/bare")
    assert "samples.png" not in hub.repos["me/bare"].files()
    leftmod.push_to_hub(unet, "me/bare", picture="mine.jpg")
    sent = Image.open(io.BytesIO(hub.repos["me/bare"].files()["samples.png"]))
    assert (sent.format, sent.info, sent.getcolors()) == ("PNG", {}, [(35, (255, 255, 255))])
    again = leftmod.load_adapter(tiny_unet(), "me/bare")
    assert_same(leftmod.adapter_state_dict(again), leftmod.adapter_state_dict(unet))


def test_a_card_carries_nvidias_licence():
    section = cards.base_section("me/copy", "stylegan2", "ffhq256", cards.Usage())
    card = ModelCard(cards.updated_card("", section, False, None))
    assert (card.data.license, card.data.license_name) == ("other", "nvidia-source-code-license")


def test_an_adapter_keeps_the_commit_of_its_base(hub, base, shots, monkeypatch):
    leftmod.push_to_hub(leftmod.load_generator(base), "me/base")
    monkeypatch.delenv("HF_TOKEN")
    adapted = leftmod.train("t", shots, leftmod.load_generator("me/base", token=TOKEN), steps=2)
    leftmod.push_to_hub(adapted, "me/ink", token=TOKEN)
    assert card_of(hub).data.base_model == "me/base"

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(FileExistsError, match="--overwrite"):
        leftmod.push_to_hub(tiny_generator(seed=1), "me/base")
    leftmod.push_to_hub(tiny_generator(seed=1), "me/base", overwrite=True)
    assert "discriminator.safetensors" not in hub.repos["me/base"].files()
    shutil.rmtree("cache")
    assert_same(run_snippets(card_of(hub)), [images(adapted)])
    assert run("pull", "me/ink", "--store", "new").exit_code == 0
    assert run("generate", "--task", "t", "--store", "new", "--out", "out").exit_code == 0


def test_a_task_of_the_same_name_on_another_base_is_another_model(hub, pushed):
    other = learned(tiny_generator(seed=1), "ink")
    with pytest.raises(FileExistsError, match="--overwrite"):
        leftmod.push_to_hub(other, "me/ink")
    assert_same(loaded(), pushed)
    leftmod.push_to_hub(other, "me/ink", overwrite=True)
    assert_same(images(leftmod.load_adapter(tiny_generator(seed=1), "me/ink")), images(other))


def test_neither_a_push_nor_a_bad_neighbour_keeps_a_task_from_loading(hub, generator, pushed):
    loaded()
    for task in "ab":
        leftmod.push_to_hub(learned(generator, task), "me/ink")
    hub.fault = 503
    assert_same(loaded(), pushed)
    hub.fault = None
    hub.repos["me/ink"].commit("main", {"a/adapter_config.json": b"{"})
    assert_same(loaded("b"), images(generator))
    with pytest.raises(ValueError, match="corrupted"):
        leftmod.pull("me/ink")


def test_a_card_keeps_what_is_written_around_its_marked_parts():
    section = cards.Section(".", "ink", "old", [], None)
    card = cards.updated_card("", section, False, None).replace("## ink", "## ink\nAbove.")
    section.about = "new"
    for text in (f"{card}Below.", card.replace("<!-- leftmod end: . -->", "Below.")):
        for _ in range(2):
            text = cards.updated_card(text, section, False, None)
        assert [text.count(word) for word in ("Above.", "Below.", "new")] == [1, 1, 1]


def test_only_the_files_of_a_base_are_fetched(hub, generator, z):
    def repo(name, files):
        hub.repos[name] = Repo(private=False)
        hub.repos[name].commit(
            "main", files | {"a.safetensors": b"large", "b.safetensors": b"large"}
        )
        return name

    tiny_pipeline().save_pretrained("ldm", safe_serialization=False)
    old = {path.relative_to("ldm").as_posix(): content for path, content in contents("ldm").items()}
    assert leftmod.load_generator(repo("me/old", old)).resolution == 16
    hub.repos["me/single"] = Repo(private=True)
    hub.repos["me/single"].commit(
        "main", {"n.pkl": pickled(G_ema=Persistent(nvidia_state(generator)))}
    )
    leftmod.push_to_hub(learned(leftmod.load_generator("me/single")), "me/single")
    assert_same(leftmod.load_generator("me/single")(z), generator(z))
    with pytest.raises(ValueError, match="me/text holds no leftmod base"):
        leftmod.load_generator(repo("me/text", {"config.json": b'{"model_type": "llama"}'}))
    assert "a.safetensors" not in hub.fetched


def test_a_corrupted_vgg_is_refused(hub):
    hub.repos[lpips.VGG_REPO] = repo = Repo(private=False)
    repo.commit("main", {"model.safetensors": b"weights" * 99})
    hub.corrupt = 2
    with pytest.raises(ValueError, match="corrupted"):
        lpips._weights.__wrapped__()


def test_a_rate_limit_on_the_files_is_named(hub, pushed, monkeypatch):
    def limited(*_):
        raise Refusal(429, "Fault")

    monkeypatch.setattr(Handler, "on_resolve", limited)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client tries again.
    with pytest.raises(OSError, match="rate limit"):
        leftmod.pull("me/ink")


def test_a_warm_cache_is_named_on_a_429_and_refused_on_a_401(hub, pushed, monkeypatch, caplog):
    monkeypatch.setattr("time.sleep", lambda _: None)
    expected, hub.fault = loaded(), 429
    assert_same(loaded(), expected)
    assert f"cached revision {hub.repos['me/ink'].sha('main')}" in caplog.text
    hub.fault = None
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(OSError, match="needs a token"):
        loaded()


def test_a_reader_cannot_push_to_an_existing_repo(hub, generator):
    hub.repos["me/ink"] = Repo(private=False)
    with pytest.raises(OSError, match="may not write"):
        leftmod.push_to_hub(learned(generator), "me/ink", private=False, token="hf_reader")
    assert not hub.repos["me/ink"].files()


def test_a_hub_that_never_answers_gives_way_to_the_cache(hub, generator, monkeypatch, caplog):
    leftmod.push_to_hub(learned(generator, "t"), "me/t")
    leftmod.load_adapter(tiny_generator(), "me/t")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.fault = "silent"
    assert leftmod.list_adapters(leftmod.load_adapter(tiny_generator(), "me/t")) == ["t"]
    assert "no answer in 0.2 s" in caplog.text


def test_a_failed_xet_transfer_and_a_full_storage_are_told_as_they_are(hub, generator, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CAS service error: 503")

    def refuse():
        raise Refusal(403, "Private repository storage limit reached")

    leftmod.push_to_hub(learned(generator, "t"), "me/t")
    hub.before_commit = refuse
    with pytest.raises(OSError, match="storage limit reached"):
        leftmod.push_to_hub(learned(generator, "u"), "me/t")
    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    with pytest.raises(OSError, match=r"transfer for me/t failed \(CAS service error: 503"):
        leftmod.pull("me/t")
