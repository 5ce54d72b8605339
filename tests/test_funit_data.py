import re
import shutil
import tracemalloc

import pytest
import torch
from PIL import Image

import funit
from funit.catalog import catalogued
from funit.episodes import Episodes, PairedEpisodes
from funit.settings import FunitSettings
from tests.helpers import run_funit, write_classes, write_pictures


def refusal(data, *options):
    result = run_funit("train", "--data", data, "--out", "model", "--steps", 1, *options)
    assert result.exit_code == 1
    return result.output


def test_a_wrong_dataset_is_named(tmp_path):
    data = write_classes(tmp_path / "data/train", "ab")
    assert f"The class {data} has pictures in a folder of its own" in refusal(data.parent)
    assert f"{data / 'a'} has no class folders" in refusal(data / "a")
    assert f"{data / 'z'} does not exist" in refusal(data / "z")
    (data / "c").mkdir()
    (data / "c/notes.txt").write_text("none yet")
    assert f"The class {data / 'c'} has no pictures" in refusal(data)
    write_pictures(data / "c", 1)
    shutil.rmtree(data / "b")
    assert f"No two classes in {data} have" in refusal(data, "--paired")
    shutil.rmtree(data / "c")
    assert f"{data} has only one class, 'a'" in refusal(data)
    assert not (tmp_path / "model").exists()


def test_a_damaged_picture_is_named_and_passed_over(tmp_path, caplog):
    data = write_classes(tmp_path / "data", "ab", count=2)
    (data / "a/0.png").write_bytes((data / "a/0.png").read_bytes()[:60])
    funit.train(data, "done", size=16, width=2, steps=1)
    assert caplog.text.count(f"Cannot read the image {data / 'a/0.png'}") == 1
    (data / "a/1.png").write_bytes(b"")
    assert f"Too few pictures in {data} can be read" in refusal(data)


def test_a_list_file_as_people_save_it_equals_the_folder(tmp_path):
    data = write_classes(tmp_path / "data", ["red fox", "élan"], count=2)
    (data / ".cache").mkdir()
    (data / "red fox/.DS_Store").write_bytes(b"\0")
    lines = ["élan/1.png", "", "red fox\\0.png ", "./red fox/1.png", "élan/0.png", "élan/1.png"]
    (listing := tmp_path / "list.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    with catalogued(data) as whole, catalogued(data, listing) as listed:
        assert listed.classes == whole.classes == {"red fox": range(2), "élan": range(2, 4)}
        assert listed.digest == whole.digest
        assert listed[3] == (data / "élan/1.png", 1)


@pytest.mark.parametrize("line", ["a/missing.png", "0.png", "../a/0.png", "/a/0.png"])
def test_a_bad_line_of_a_list_is_named(classes, tmp_path, line):
    (listing := tmp_path / "list.txt").write_text(f"b/0.png\n{line}\n")
    assert re.search(rf"Line 2 of .*list\.txt, '{line}'", refusal(classes, "--list", listing))


def test_the_list_of_pictures_takes_no_memory(tmp_path):
    def peak(count):
        for name in "ab":
            (folder := tmp_path / str(count) / name).mkdir(parents=True)
            for index in range(count):
                (folder / f"{index}.png").touch()
        tracemalloc.start()
        with catalogued(tmp_path / str(count)) as catalog:
            assert len(catalog) == 2 * count
            assert catalog.database.stat().st_size > 20 * count
            found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)  # Pillow registers its formats.
    assert peak(2000) < peak(20) + 20_000


def test_a_shot_is_of_another_class_and_any_shape_is_cropped(tmp_path):
    data = write_classes(tmp_path, "ab")
    (data / "c").mkdir()
    Image.new("L", (90, 30)).save(data / "c/wide.jpg")
    with catalogued(data) as catalog:
        episodes = [Episodes(catalog, FunitSettings(size=24))[number] for number in range(120)]
    assert {(a, b) for *_, a, b in episodes} == {
        (a, b) for a in range(3) for b in range(3) if a != b
    }
    assert {image.shape for episode in episodes for image in episode[:2]} == {(3, 24, 24)}


def test_a_true_translation_has_the_contents_pattern_and_the_shots_colour(classes):
    with catalogued(classes) as catalog:
        episodes = PairedEpisodes(catalog, FunitSettings(size=16, zoom=1.5, paired=True))
        for number in range(20):
            content, shot, truth = (image.float() for image in episodes[number])
            patterns = torch.stack([content.mean(0).flatten(), truth.mean(0).flatten()])
            assert patterns.corrcoef()[0, 1] > 0.99
            first, second, third = (x.mean((1, 2)) / x.mean() for x in (content, shot, truth))
            assert (second - third).abs().max() < 0.02 < (first - third).abs().max()
