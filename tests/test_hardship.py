"""Short, seeded runs of the fault and fuzzing harnesses, and the stated limits."""

import json
import pickle
import shutil
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import pytest
import torch

import funit
import leftmod
from leftmod import images
from leftmod.training import model_folders
from leftmod.utils import limits
from tests import faults, fuzz
from tests.helpers import assert_same, learned, run, tiny_generator, write_pictures


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
def test_each_fault_in_each_job_loses_nothing():
    assert list(faults.suffer(9, faults.FAULTS).values()) == [1] * 9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reader", fuzz.READERS)
def test_a_damaged_file_opens_or_is_refused(reader):
    outcomes = fuzz.fuzz(reader, seed=0, count=80)
    assert outcomes["opened"] and outcomes["refused"]


def test_one_folder_takes_one_run_at_a_time(shots, classes):
    with model_folders.training_into(Path("out"), overwrite=False):
        with pytest.raises(OSError, match="Another process is training into out"):
            leftmod.pretrain(shots, "out", size=8, steps=1)
        with pytest.raises(OSError, match="Another process is training into out"):
            funit.train(classes, "out", size=16, steps=1)


def test_a_model_outlives_a_replacement_that_fills_the_disk(base, z):
    out = Path(shutil.copytree(base, "out"))

    def save(folder):
        folder.mkdir()
        (folder / "generator.safetensors").write_bytes(b"half")
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        model_folders.replace_model(out, save)
    assert_same(leftmod.load_generator(out)(z), leftmod.load_generator(base)(z))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 100_000])
def test_a_picture_of_too_many_pixels_is_refused_by_its_header(side):
    content = bytearray((write_pictures(Path("a"), 1) / "00000.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("a/huge").write_bytes(content)
    with pytest.raises(ValueError, match="huge has too many pixels"):
        leftmod.load_images("a", 8)


def test_too_many_pictures_are_refused(shots, monkeypatch):
    with pytest.raises(ValueError, match="would take over 64 GB"):
        leftmod.load_images(shots, 50_000)
    monkeypatch.setattr(images, "MAX_PICTURES", 9)
    with pytest.raises(ValueError, match="holds over 9 files"):
        leftmod.load_images(shots, 8)


def test_a_rank_past_the_limit_is_refused_before_any_work():
    assert "1 to 256" in run("train", "--task", "sketches", "--rank", 257).stderr


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("net.pt", limits.MAX_CHECKPOINT_BYTES),
        ("base/config.json", limits.MAX_CONFIG_BYTES),
        ("adapter/adapter_config.json", limits.MAX_CONFIG_BYTES),
        ("adapter/adapter_model.safetensors", limits.MAX_CHECKPOINT_BYTES),
    ],
)
def test_a_file_past_its_limit_is_refused_unread(name, limit):
    leftmod.save_adapter(learned(tiny_generator()), "adapter")
    Path("base").mkdir()
    with Path(name).open("wb") as file:
        file.truncate(limit + 1)  # It takes no room on disk.
    with pytest.raises(ValueError, match="the limit for such a file"):
        if name.startswith("adapter"):
            leftmod.load_adapter(tiny_generator(), "adapter")
        else:
            leftmod.load_generator(name.partition("/")[0])


def test_a_small_file_cannot_ask_for_much_memory(base, monkeypatch):
    torch.save({"g": {"style.1.weight": torch.zeros(1).expand(2**20, 2**20)}}, "views.pt")
    Path("memo.pkl").write_bytes(b"\x80\x02Nr\xff\xff\xff\x7f.")
    with zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(10**6))
    config = Path(shutil.copytree(base, "deep"), "config.json")
    entries = json.loads(config.read_text())
    entries["generator"]["mapping_depth"] = 10**9
    config.write_text(json.dumps(entries))
    monkeypatch.setattr("leftmod.formats.source.MAX_CHECKPOINT_BYTES", 10**5)
    for name, message in {
        "views.pt": "smaller than its tensors",
        "memo.pkl": "damaged",
        "packed.pt": "holds 1,000,000 bytes",
        "deep": "past a limit.*<= 256.*mapping_depth",
    }.items():
        with pytest.raises(ValueError, match=message) as refusal:
            leftmod.load_generator(name)
        assert not isinstance(refusal.value.__cause__, MemoryError)


def test_configs_as_an_editor_saves_them_read_the_same(base, z):
    model = learned(leftmod.load_generator(base))
    leftmod.save_adapter(model, "my adapter")
    shutil.copytree(base, "my base")
    for path in Path().glob("*/*.json"):
        path.write_text("\n" + path.read_text() + "\n\n", "utf-8-sig", newline="\r\n")
    loaded = leftmod.load_adapter(leftmod.load_generator("my base"), "my adapter")
    assert_same(loaded(z), model(z))


def test_a_pickle_past_the_limit_is_not_called_damaged(monkeypatch):
    monkeypatch.setattr("leftmod.utils.pickles.MAX_PICKLE_OPERATIONS", 10)
    Path("long.pkl").write_bytes(pickle.dumps([*range(20)]))
    with pytest.raises(ValueError, match="over 10 operations"):
        leftmod.load_generator("long.pkl")
