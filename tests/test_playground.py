"""The playground in a real browser. With SCREENSHOT=FILE, it saves the page of ./adapters."""

import io
import os
import runpy
import shutil
from pathlib import Path
from unittest import mock
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import funit
import leftmod
from funit.builtin import CONTENT
from leftmod import interface
from leftmod.images import to_levels
from leftmod.jobs import project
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
def url(store, monkeypatch):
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
        monkeypatch.setitem(project.project.__wrapped__.__kwdefaults__, "steps", 3)
    assert run("playground").exit_code == 0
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
        page = browser.new_page(viewport={"width": 1200, "height": 900})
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
        pixels = torch.from_numpy(np.array(picture)[::4, ::4]).permute(2, 0, 1)
        if (pixels - expected).abs().max() <= 1:
            return
        page.wait_for_timeout(200)
    pytest.fail(f"The gallery {gallery} shows another image.")


def test_a_visitor_blends_restyles_and_translates(page, store):
    generator = store.load_all(leftmod.load_generator("portraits"), store.tasks("portraits"))
    first, second, third = store.tasks("portraits")[:3]

    def expect_samples(blend, seed):
        leftmod.set_adapter(generator, blend)
        wait_for_image(page, "samples", 1, leftmod.generate(generator, [seed + 1])[0])

    expect_samples(first, 0)
    page.get_by_label("Seed").fill("16")
    page.get_by_label("number input for Weight 2").fill("0.5")
    expect_samples({first: 1, second: 0.5}, 16)
    page.get_by_label("Task 2").click()
    page.get_by_role("option", name=third).click()
    page.get_by_label("range slider for Weight 2").fill("1")
    expect_samples({first: 1, third: 1}, 16)

    upload, photo = page.locator("input[type=file]").first, max(CONTENT.iterdir())
    upload.set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no picture"})
    expect(page.get_by_text("Cannot read the image")).to_be_visible()
    page.reload() if not SCREENSHOT else page.get_by_label("Close").first.click()
    if SCREENSHOT:
        page.get_by_label("Clear").first.click()
    upload.set_input_files(photo)
    expect(page.locator("#restyled img")).to_have_count(3)
    wait_for_image(page, "restyled", 0, leftmod.load_images(CONTENT, 64)[-1] / 127.5 - 1)
    if SCREENSHOT:
        page.wait_for_timeout(1000)
        page.screenshot(path=ROOT / SCREENSHOT, full_page=True)

    page.get_by_role("tab", name="Translate").click()
    page.get_by_label("Look", exact=True).click()
    page.get_by_role("option", name="mohawk").click()
    wait_for_image(page, "translations", 0, next(funit.translate(funit.load(), CONTENT, "mohawk")))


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
    with pytest.raises(Exception) as shown, interface.explained():
        raise ValueError(MARKUP)
    for text in (shown.value.message, *(each for each in texts if "onerror" in each)):
        assert "&lt;img" in text
    assert any("onerror" in each for each in texts)


def test_the_space_builds_its_page_from_the_store(store):
    app = runpy.run_path(ROOT / "examples/space/app.py")["app"]
    menus = [each for each in app.blocks.values() if getattr(each, "label", "") == "Task 1"]
    assert [value for _, value in menus[0].choices] == store.tasks("portraits")
