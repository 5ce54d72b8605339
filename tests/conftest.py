import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings

from leftmod.formats.folder import save_base
from leftmod.metrics import features
from leftmod.metrics.lpips import LPIPS
from leftmod.metrics.resnet import ResNet18
from tests.helpers import tiny_discriminator, tiny_generator, write_classes, write_pictures
from tests.hub_server import Hub, point_client_at

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# The Hub's client cannot connect under a timeout of more than 24 days, which some mirrors ask for.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(constants.HF_HUB_ETAG_TIMEOUT)
gc.set_threshold(
    100_000
)  # With these libraries loaded, the default takes a fourteenth of the time.
if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core, and so has what it starts.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared():
    """The real data and parity cases that lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "reference").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is missing")
    return folder


@pytest.fixture(scope="session")
def reference(shared):
    """The module that rebuilds a parity case's weights, and checks outputs against it."""
    sys.path.append(str(shared / "reference"))
    import weights

    return weights


@pytest.fixture
def generator():
    return tiny_generator()


@pytest.fixture
def z():
    return torch.randn(3, 8)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a 16 px base."""
    folder = tmp_path_factory.mktemp("base") / "tiny"
    save_base(folder, tiny_generator(), tiny_discriminator(), {})
    return folder


@pytest.fixture(scope="session")
def shots(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("shots"), 10)


@pytest.fixture(scope="session")
def download():
    """Calls a function that needs a model from the Hub."""

    def call(function):
        try:
            return function()
        except OSError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

    return call


@pytest.fixture(scope="session")
def vgg(download):
    """The network that the paper's recipe needs."""
    download(LPIPS)


@pytest.fixture(scope="session")
def resnet(download):
    """The network that FUNIT's default preset needs, from before any stand-in Hub is in place."""
    download(ResNet18)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")


@pytest.fixture
def embedded(monkeypatch):
    """Stands a cheap network in for DINOv2, and counts the images that it sees."""
    seen = []

    def network(images):
        seen.extend(images)
        return torch.nn.functional.adaptive_avg_pool2d(images / 255, 2).flatten(1)

    monkeypatch.setitem(features._NETWORKS, "dinov2", (lambda _: network, "FD-test", "pixels"))
    return seen


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    point_client_at(server.url, tmp_path, monkeypatch)
    yield server
    server.shutdown()


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    """A FUNIT dataset: three classes of 16 px."""
    return write_classes(tmp_path_factory.mktemp("classes"), "abc")
