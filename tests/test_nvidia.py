import io
import os
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

import leftmod
from leftmod.builtin import NAMED
from leftmod.formats import nvidia, rosinality
from leftmod.hub import downloads
from leftmod.utils.pickles import unpickle
from tests.helpers import (
    assert_same,
    tiny_discriminator,
    tiny_generator,
    tiny_pipeline,
    train_briefly,
)
from tests.nvidia import Persistent, nvidia_state, pickled
from tests.toy import run_toy


def opened(state, **attributes):
    Path("net.pkl").write_bytes(pickled(G_ema=Persistent(state, **attributes)))
    return leftmod.load_generator("net.pkl")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"widths": (5,)},
        {"widths": (7, 9, 4, 3, 2), "z_dim": 5, "mapping_depth": 11},
        {"classes": 3},
        {"noise": False},
    ],
)
def test_any_shape_opens_and_its_source_is_not_run(changes):
    generator = tiny_generator(**changes)
    loaded = opened(nvidia_state(generator))
    assert loaded.config == generator.config
    assert_same(leftmod.generate(loaded, range(4)), leftmod.generate(generator, range(4)))
    assert not Path("ran").exists()


def test_another_mapping_rate_and_a_grey_output_are_taken_in(generator, z):
    state = nvidia_state(generator)
    state |= {key: value / 10 for key, value in state.items() if key.startswith("mapping")}
    state |= {k: v[:1] for k, v in state.items() if k.endswith(("torgb.weight", "torgb.bias"))}
    loaded = opened(state, _init_kwargs={"mapping_kwargs": {"lr_multiplier": 0.1}})
    torch.testing.assert_close(loaded(z), generator(z)[:, :1].expand(-1, 3, -1, -1))


@pytest.mark.parametrize(
    ("extra", "settings", "message"),
    [
        ({"synthesis.b8.skip.weight": torch.ones(1)}, {}, r"synthesis\.b8\.skip\.weight"),
        ({"synthesis.b8.resample_filter": torch.ones(3, 3)}, {}, "resampling filter"),
        ({}, {"activation": "relu"}, "another activation"),
    ],
)
def test_a_variant_that_would_draw_wrongly_is_refused(generator, extra, settings, message):
    with pytest.raises(ValueError, match=message):
        opened(nvidia_state(generator) | extra, _init_kwargs=settings)


def test_a_missing_weight_and_stylegan3_are_named(generator):
    state = nvidia_state(generator)
    for missing in (key for key in state if "noise_const" not in key):
        with pytest.raises(ValueError, match=f"lacks the weight {missing}"):
            opened({key: value for key, value in state.items() if key != missing})
    with pytest.raises(ValueError, match=r"holds StyleGAN3.*leftmod\.wrap"):
        opened({"synthesis.input.weight": torch.ones(2, 2), "mapping.fc0.weight": torch.ones(2, 2)})


def test_any_other_global_is_refused_even_inside_storage_bytes(generator):
    nested = io.BytesIO()
    torch.save(Trap(), nested, _use_new_zipfile_serialization=False)
    load = torch.storage._load_from_bytes
    for trap in (Trap(), Calls(load, nested.getvalue()), Calls(load, pickle.dumps(Trap(), 2))):
        Path("net.pkl").write_bytes(pickled(G_ema=Persistent(nvidia_state(generator)), extra=trap))
        with pytest.raises(ValueError, match="never run"):
            leftmod.load_generator("net.pkl")
        assert not Path("ran").exists()


def test_a_cut_pickle_and_an_array_of_objects_are_refused(generator):
    whole = pickled(G_ema=Persistent(nvidia_state(generator)))
    for content in (whole[:-1], whole[:500], b"", pickle.dumps(np.array([None]), 4)):
        Path("net.pkl").write_bytes(content)
        with pytest.raises(ValueError, match=r"net\.pkl: it is damaged"):
            leftmod.load_generator("net.pkl")


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_read_alike_in_every_protocol_order_and_type(protocol):
    values = np.arange(6).reshape(2, 3)
    arrays = [values.astype("f4"), values.astype(">f8"), np.asfortranarray(values, "f2")]
    for array in unpickle(io.BytesIO(pickle.dumps(arrays, protocol))):
        assert array.tensor.tolist() == values.tolist()


def test_truncation_starts_at_the_stored_mean_and_follows_the_adapter(generator, z):
    mean = torch.randn(8)
    loaded = opened(nvidia_state(generator) | {"mapping.w_avg": mean})
    torch.testing.assert_close(loaded(z, truncation=0), generator.synthesis(mean.expand(3, -1)))
    many = torch.randn(20_000, 8)
    before = loaded.mapping(many).mean(0)
    train_briefly(leftmod.wrap(loaded), z, steps=10, lr=0.1)
    shift = loaded.mapping(many).mean(0) - before
    assert (loaded.mean_style() - mean - shift).norm() < 0.2 * shift.norm()


def test_an_adapter_follows_its_base_into_another_file_format(generator, z):
    train_briefly(adapted := leftmod.wrap(opened(nvidia_state(generator))), z)
    leftmod.save_adapter(adapted, "adapter")
    state = {rosinality.generator_key(k): v.half() for k, v in generator.state_dict().items()}
    torch.save({"g_ema": state}, "half.pt")
    other = leftmod.load_adapter(leftmod.load_generator("half.pt"), "adapter")
    torch.testing.assert_close(other(z), adapted(z), atol=0.02, rtol=0)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_conditional_base_learns_a_task(shots, recipe, vgg):
    generator, judge = tiny_generator(classes=3), tiny_discriminator(classes=3).state_dict()
    theirs = {nvidia.discriminator_key(key, 16): value for key, value in judge.items()}
    parts = {"G_ema": Persistent(nvidia_state(generator)), "D": Persistent(theirs)}
    Path("net.pkl").write_bytes(pickled(**parts))
    adapted = leftmod.train("t", shots, "net.pkl", recipe=recipe, steps=3)
    images = leftmod.generate(adapted, range(4))
    assert_same(images, leftmod.generate(adapted, range(4), labels=[0, 1, 2, 0]))
    assert not torch.equal(images, leftmod.generate(generator, range(4)))
    with pytest.raises(ValueError, match="0 to 2"):
        leftmod.generate(adapted, [0], labels=3)


@pytest.fixture
def mirror(generator, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_response(server.status)
            self.send_header("Content-Length", str(server.length or len(server.body)))
            self.end_headers()
            self.wfile.write(server.body)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.status, server.length = [], 200, None
    server.body = pickled(G_ema=Persistent(nvidia_state(generator)))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setenv(downloads.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()


@pytest.mark.parametrize("name", NAMED)
def test_a_named_base_downloads_once_and_shows_its_licence(mirror, name, generator, z, capsys):
    Path(name).mkdir()  # Such as a folder of its samples.
    assert_same(leftmod.load_generator(name)(z), generator(z))
    assert "non-commercial" in capsys.readouterr().err
    store = leftmod.AdapterStore("adapters")
    store.save(leftmod.wrap(leftmod.load_generator(name)), "default")
    assert store.base_of("default") == name
    assert mirror.requests == [f"/{NAMED[name]}"]


def test_a_failed_download_is_explained_and_not_kept(mirror):
    whole = mirror.body
    for mirror.status, mirror.body, mirror.length, cause in [
        (404, b"", None, "404"),
        (200, b"<html>Sign in to this network</html>", None, "not a whole checkpoint"),
        (200, whole[:999], len(whole), "not a whole checkpoint"),
    ]:
        with pytest.raises(OSError, match=f"Cannot download ffhq256 .*{cause}"):
            leftmod.load_generator("ffhq256")
        assert not list(Path("assets").rglob("*.pkl"))
    mirror.body, mirror.length = whole, None
    assert leftmod.load_generator("ffhq256").resolution == 16


def test_code_in_a_pipeline_or_a_runs_checkpoint_is_not_run(tmp_path):
    tiny_pipeline().save_pretrained("ldm", safe_serialization=False)
    for path in ("ldm/unet/diffusion_pytorch_model.bin", "checkpoint.pt"):
        torch.save({"x": Trap()}, path)
    for read in (lambda: leftmod.load_generator("ldm"), lambda: run_toy(tmp_path)):
        with pytest.raises(ValueError, match=r"Cannot read|damaged"):
            read()
    assert not Path("ran").exists()
