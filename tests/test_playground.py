"""The playground in a real browser. With SCREENSHOT=FILE, it saves the page of ./adapters."""

import io
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
import torch
from gradio_client import Client
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import funit
import leftmod
from funit.builtin import CONTENT, LOOKS
from leftmod import interface
from leftmod.builtin import TASKS
from leftmod.images import to_levels
from leftmod.interface import blend, parts
from leftmod.jobs import project
from leftmod.recipes.few_shot import fast
from leftmod.settings import DEFAULT_STEPS
from leftmod.utils.origin import record_origin
from tests.helpers import learned, run, tiny_generator

ROOT, SCREENSHOT = Path(__file__).parents[1], os.environ.get("SCREENSHOT")
MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture
def store():
    if SCREENSHOT:
        return leftmod.AdapterStore(shutil.copytree(ROOT / "adapters", "adapters"))
    store = leftmod.AdapterStore()
    for task in ("martians", "sketches", f"z{MARKUP}"):
        store.save(learned(leftmod.load_generator("portraits"), task), task)
    store.save(learned(tiny_generator(), "other base"), "other base")
    return store


@pytest.fixture
def url(monkeypatch):
    """Run the command, in an environment that asks Gradio to go public."""
    apps, serve = [], interface.serve
    for name, value in {"SERVER_NAME": "0.0.0.0", "ANALYTICS_ENABLED": "True"}.items():
        monkeypatch.setenv(f"GRADIO_{name}", value)
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(Path("uploads").absolute()))

    def without_waiting(app, port):
        apps.append(app)
        serve(app, port, prevent_thread_lock=True)

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(interface, "serve", without_waiting)
    if not SCREENSHOT:
        monkeypatch.setattr(project, "PROJECTION_STEPS", 3)
        monkeypatch.setattr(project, "LEAST_LIKENESS", -1)
    result = run("playground")
    assert ("does not exist yet" in result.stderr) != Path("adapters").exists()
    (app,) = apps
    sockets = psutil.Process().net_connections()
    assert {each.laddr.ip for each in sockets if each.laddr.port == app.server_port} == {
        "127.0.0.1"
    }
    assert not app.analytics_enabled
    yield app.local_url
    app.close()


@pytest.fixture
def page(url):
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    strays = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.route(
            lambda address: not address.startswith(url),
            lambda route: (strays.append(route.request.url), route.abort()),
        )
        page.on("dialog", lambda dialog: (strays.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        yield page
    assert not strays


def wait_for_image(page, gallery, index, image):
    """Wait until the gallery shows these very pixels."""
    shown, expected = page.locator(f"#{gallery} img").nth(index), to_levels(image).int()
    for _ in range(200):
        picture = Image.open(io.BytesIO(page.request.get(shown.get_attribute("src")).body()))
        if (torch.from_numpy(np.array(picture)).permute(2, 0, 1) - expected).abs().max() <= 1:
            return
        page.wait_for_timeout(200)
    pytest.fail(f"The gallery {gallery} shows another image.")


def expect_samples(page, weights, seed=0):
    """It draws the page's whole batch, since bfloat16 rounds differently at another size."""
    generator = leftmod.AdapterStore().load_all(leftmod.load_generator("portraits"), weights)
    images = leftmod.generate(generator, range(seed, seed + blend.SHOWN), task=weights)
    wait_for_image(page, "samples", 1, images[1])


def expect_on_the_first_screen(page, gallery, count):
    expect(images := page.locator(f"#{gallery} img")).to_have_count(count)
    for image in images.all():
        expect(image).to_be_in_viewport(ratio=0.99)


def upload(page, *files):
    if (clear := page.locator("#photo").get_by_label("Clear")).count():
        clear.click()
    page.locator("#photo input[type=file]").set_input_files(*files)


def test_a_visitor_blends_restyles_and_translates(store, page, monkeypatch):
    first, second, third = store.tasks("portraits")[:3]
    expect_samples(page, {first: 1})
    page.get_by_label("Seed").fill("16")
    page.get_by_label("number input for Weight 2").fill("0.5")
    expect_samples(page, {first: 1, second: 0.5}, 16)
    page.get_by_label("Task 2").click()
    page.get_by_role("option", name=third).click()
    page.get_by_label("range slider for Weight 2").fill("1")
    expect_samples(page, {first: 1, third: 1}, 16)

    upload(page, {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"no picture"})
    expect(page.get_by_text("Cannot read the image notes.txt")).to_be_visible()
    page.get_by_label("Close").first.click()
    monkeypatch.setattr(project, "LEAST_LIKENESS", 2)
    upload(page, min(TASKS["neon"].iterdir()))
    expect(page.get_by_text("cannot draw this picture")).to_be_visible()
    monkeypatch.setattr(project, "LEAST_LIKENESS", -1)

    # The first search ends only once its picture has been replaced.
    replaced, photo = threading.Event(), max(CONTENT.iterdir())
    monkeypatch.setattr(blend, "project", lambda *a: replaced.wait(60) and project.project(*a))
    upload(page, min(CONTENT.iterdir()))
    expect(page.get_by_role("progressbar")).to_be_visible()
    with page.expect_request(lambda r: "queue/join" in r.url and photo.name in r.post_data):
        upload(page, photo)
    replaced.set()
    expect(page.locator("#restyled img")).to_have_count(3)
    assert photo.stem[:24] in page.locator("#restyled img").first.get_attribute("src")
    wait_for_image(page, "restyled", 0, leftmod.load_images(CONTENT, 64)[-1] / 127.5 - 1)
    if SCREENSHOT:
        page.screenshot(path=ROOT / SCREENSHOT, full_page=True)

    page.get_by_role("tab", name="Translate").click()
    page.locator("#content input[type=file]").set_input_files(photo)
    page.locator("#look input[type=file]").set_input_files([*LOOKS["turban"].iterdir()][:2])
    expect(page.get_by_label("Look", exact=True)).to_have_value("")
    page.get_by_label("Look", exact=True).click()
    page.get_by_role("option", name="mohawk").click()
    expect_on_the_first_screen(page, "translations", 3)
    wait_for_image(page, "translations", 2, next(funit.translate(funit.load(), [photo], "mohawk")))


@pytest.mark.parametrize("width", [1280, 390])
def test_from_an_empty_store_a_task_is_trained_used_and_followed(page, width, monkeypatch):
    for name, value in {"MAX_SAMPLES": 8, "PROJECTION_STEPS": 1}.items():
        monkeypatch.setattr(fast, name, value)
    monkeypatch.setitem(DEFAULT_STEPS, "fast", 4)
    page.set_viewport_size({"width": width, "height": 800})
    expect(page.get_by_text("There is no task")).to_be_visible()
    expect_on_the_first_screen(page, "samples", 8)

    page.get_by_role("tab", name="Train").click()
    page.get_by_label("Name of the task").fill("ink")
    page.locator("#shots input[type=file]").set_input_files(sorted(TASKS["neon"].iterdir()))
    expect(page.locator("#shots tr")).to_have_count(10)
    page.get_by_role("button", name="Train", exact=True).last.click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_text("is ready")).to_be_visible()
    expect(page.locator("#live img")).to_have_count(8)

    page.get_by_role("tab", name="Blend").click()
    expect_samples(page, {"ink": 1})
    page.get_by_label("number input for Weight 1").fill("0.5")
    expect_samples(page, {"ink": 0.5})
    upload(page, shutil.copy(min(CONTENT.iterdir()), "me.png"))
    page.locator("#restyled img").nth(2).click()
    with page.expect_download() as saved:
        page.locator("#restyled").get_by_label("Download").first.click()
    assert saved.value.suggested_filename == "me-ink_0.5.png"
    assert Image.open(saved.value.path()).size == (64, 64)
    assert not page.get_by_label("Share").count()

    store = leftmod.AdapterStore()
    for task in ("ink", "new"):
        store.save(learned(leftmod.load_generator("portraits"), task), task, overwrite=True)
    page.reload()
    expect_samples(page, {"ink": 1})
    store.delete("ink")
    page.reload()
    expect_samples(page, {"new": 1})


def test_the_api_has_named_arguments_and_a_busy_port_is_named(store, url, monkeypatch):
    client = Client(url, verbose=False, download_files=False)
    drawn = client.predict(seed=3, task_1="sketches", weight_1=0.5, api_name="/sample")
    assert drawn[0]["image"]["orig_name"] == "seed3-sketches_0.5.png"
    monkeypatch.setattr(interface, "serve", interface.server.serve)
    assert "another --port" in run("playground", "--port", urlsplit(url).port).stderr


def test_closing_the_terminal_deletes_the_uploads():
    (scratch := Path("scratch").absolute()).mkdir()
    command, options = [sys.executable, "-um", "leftmod", "playground"], {"stdout": subprocess.PIPE}
    environment = {k: v for k, v in os.environ.items() if "GRADIO" not in k}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, env=environment | {"TMPDIR": str(scratch)}, **options) as server:
        try:
            assert any(b"Running on" in line for line in server.stdout)
            assert any(scratch.glob("leftmod-*"))
        finally:
            server.send_signal(signal.SIGHUP)
    assert not any(scratch.glob("leftmod-*"))


def test_the_environment_cannot_open_a_public_link(monkeypatch):
    monkeypatch.setenv("GRADIO_SHARE", "True")
    interface.serve(app := mock.Mock())
    assert app.launch.call_args.kwargs["share"] is False


def test_the_server_relays_no_address(url, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "gradio.routes.client_utils.is_http_url_like", lambda text: asked.append(text)
    )
    with pytest.raises(HTTPError, match="403"):
        urlopen(f"{url}gradio_api/file={url}config")
    assert asked == ["nothing"]


def test_a_bases_name_and_an_error_stay_text():
    record_origin(generator := tiny_generator(), MARKUP)
    texts = [
        str(getattr(each, "value", "")) for each in leftmod.playground(generator).blocks.values()
    ]
    with pytest.raises(Exception) as shown, parts.explained():
        raise ValueError(MARKUP)
    for text in (shown.value.message, *(each for each in texts if "onerror" in each)):
        assert "&lt;img" in text
    assert any("onerror" in each for each in texts)


def test_the_space_builds_its_page_from_the_store(store):
    app = runpy.run_path(ROOT / "examples/space/app.py")["app"]
    menus = [each for each in app.blocks.values() if getattr(each, "label", "") == "Task 1"]
    assert [value for _, value in menus[0].choices] == store.tasks("portraits")
