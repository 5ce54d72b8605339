import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image

import leftmod
from leftmod.images import find_images
from leftmod.metrics.resnet import ResNet18
from leftmod.recipes.augmentation import augment
from leftmod.recipes.pretrain.cells import Cells
from leftmod.recipes.pretrain.traits import read_traits
from leftmod.training.checkpoint import saved_run
from tests.helpers import assert_same, snapshot, write_classes, write_pictures
from tests.toy import interrupted_at

TINY = {"size": 8, "width": 8, "z_dim": 8, "w_dim": 16, "mapping_depth": 3, "batch_size": 4}
COLOURS = {"red": (1, -1, -1), "lime": (-1, 1, -1), "blue": (-1, -1, 1)}


@pytest.fixture
def data():
    Path("data").mkdir()
    for colour in COLOURS:
        Image.new("RGB", (8, 8), colour).save(f"data/{colour}.png")
    rows = "".join(f"{colour}.png,{colour}\n" for colour in COLOURS)
    Path("traits.csv").write_text(f"file_name,colour\n{rows}")
    return "data"


@pytest.mark.parametrize("arch", ["stylegan2", "styleswin"])
def test_with_traits_the_generator_learns_each_kind_of_picture(data, arch):
    options = {"arch": arch, "warm_up_steps": 200, "steps": 4, **TINY}
    base = leftmod.pretrain(data, "base", traits="traits.csv", **options)
    means = leftmod.generate(leftmod.load_generator(base), range(90)).mean((2, 3))
    gaps, nearest = torch.cdist(means, torch.tensor([*COLOURS.values()]).float()).min(1)
    assert gaps.median() < 0.3
    assert nearest.bincount(minlength=3).min() >= 15


def test_without_traits_the_game_pulls_samples_towards_the_data(data):
    for colour in ("lime", "blue"):
        Path(f"data/{colour}.png").unlink()
    gaps = []
    for steps in (1, 150):
        generator = leftmod.load_generator(leftmod.pretrain(data, f"{steps}", steps=steps, **TINY))
        samples = leftmod.generate(generator, range(32)).movedim(1, -1)
        gaps.append((samples - torch.tensor(COLOURS["red"])).abs().mean())
    assert gaps[1] < 0.7 * gaps[0]


def test_class_folders_train_the_same_base_as_one_folder(data, caplog):
    options = {"warm_up_steps": 1, "steps": 1, **TINY}
    flat = leftmod.pretrain(data, "flat", traits="traits.csv", **options)
    for colour in COLOURS:
        Path(data, colour).mkdir()
        Path(data, f"{colour}.png").rename(Path(data, colour, "0.png"))
    write_pictures(Path(data, ".thumbnails"), 1)
    Path("traits.csv").write_text(Path("traits.csv").read_text().replace(".png", "/0.png"))
    nested = leftmod.pretrain(data, "nested", traits="traits.csv", **options)
    assert_same(*(snapshot(leftmod.load_generator(base)) for base in (flat, nested)))
    assert len(find_images(write_pictures(Path(data), 1), subfolders=True)) == 1
    assert f"take the {len(COLOURS)} in subfolders" in caplog.text


@pytest.mark.parametrize(("traits", "stop"), [(None, 3), ("traits.csv", 3), ("traits.csv", 5)])
def test_pretraining_resumes_exactly_and_keeps_a_finished_base(data, traits, stop):
    options = {"traits": traits, "warm_up_steps": 4, "steps": 6, "checkpoint_every": 2, **TINY}
    whole = leftmod.pretrain(data, "whole", **options)
    with interrupted_at(stop):
        leftmod.pretrain(data, "broken", **options)
    resumed = leftmod.pretrain(data, "broken", **options)
    for load in (leftmod.load_generator, leftmod.load_discriminator):
        assert_same(snapshot(load(resumed)), snapshot(load(whole)))
    with pytest.raises(FileExistsError, match="--overwrite"):
        leftmod.pretrain(data, "whole", **options)


def test_latents_drawn_from_the_cells_are_gaussian_and_tell_the_traits_apart():
    first = torch.multinomial(torch.tensor([0.7, 0.1, 0.1, 0.1]), 20_000, replacement=True)
    traits = torch.stack([first, 4 + torch.randint(3, (20_000,))], dim=1)
    cells = Cells(torch.randint(256, (20_000, 3, 2, 2)), traits, z_dim=32)
    z = cells(traits)
    torch.testing.assert_close(z.T.cov(), torch.eye(32), atol=0.05, rtol=0)
    quantiles = torch.special.ndtr(z[:500, None])
    inside = ((cells.low <= quantiles) & (quantiles <= cells.high)).all(2)
    assert_same(inside.nonzero()[:, 1], traits[:500].flatten())


def test_a_table_saved_by_a_spreadsheet_reads_the_same_and_a_short_one_is_refused():
    table, images = Path("traits.csv"), ["a b.png", "c.png"]
    table.write_bytes(b'\xef\xbb\xbfhair,file_name\r\nlong,c.png\r\n\r\n"short",a b.png\r\n')
    assert read_traits(table, images).tolist() == [[0], [1]]
    with pytest.raises(ValueError, match=r"no row for d\.png"):
        read_traits(table, [*images, "d.png"])
    for text, message in {
        "name\nc.png": "comma-separated",
        "file_name,a\nc,1\nc,2": "two rows",
    }.items():
        table.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_traits(table, images)


@pytest.mark.parametrize(
    "text",
    [
        ",file_name,hair\n0,é/a.png,dégradé\n1,b.png,dégradé\n2,c.png,bun",
        "Unnamed: 0,file_name,hair,\n0,é/a.png,dégradé,\n1,b.png,dégradé,\n2,c.png,bun,\n,,,",
        "File_Name; Hair\né\\a.png;Dégradé\n./b.png; dégradé\nc.png;bun\nc.png;BUN",
        "file_name\thair\ne\u0301/a.png\tde\u0301grade\u0301\nb.png\tdégradé\nc.png\tbun",
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(text):
    Path("traits.csv").write_text(text, encoding="utf-8")
    traits = read_traits(Path("traits.csv"), ["é/a.png", "b.png", "c.png"])
    assert traits.tolist() == [[0], [0], [1]]


def test_class_folders_one_level_too_deep_are_explained():
    write_classes(Path("deep/train"), "ab")
    with pytest.raises(ValueError, match=r"deep.train"):
        leftmod.pretrain("deep", "out", size=8, steps=1)


def weights(folder):
    return snapshot(leftmod.load_generator(folder))


def test_a_zip_file_trains_the_same_base_as_its_folder(data):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("__MACOSX/._red.png", "a resource fork")
        for path in Path(data).iterdir():
            archive.write(path)
    zipped = leftmod.pretrain("data.zip", "zipped", steps=2, **TINY)
    assert_same(weights(zipped), weights(leftmod.pretrain(data, "plain", steps=2, **TINY)))
    Path("cut.zip").write_bytes(Path("data.zip").read_bytes()[:100])
    with pytest.raises(ValueError, match=r"Cannot unpack cut\.zip"):
        leftmod.pretrain("cut.zip", "cut", steps=2, **TINY)


def test_more_steps_extend_a_finished_run_and_keep_its_base(data, capsys):
    earlier = weights(leftmod.pretrain(data, "out", steps=4, **TINY))
    extended = weights(leftmod.pretrain(data, "out", steps=6, **TINY))
    assert "from step 4 of 6" in capsys.readouterr().err
    assert_same(extended, weights(leftmod.pretrain(data, "whole", steps=6, **TINY)))
    (kept,) = Path("out/runs").glob("earlier-*")
    assert_same(weights(kept), earlier)
    with pytest.raises(FileExistsError, match="more --steps"):
        leftmod.pretrain(data, "out", steps=5, **TINY)


def test_a_run_can_start_from_another_base(data, base):
    start, moved = weights(base), weights(leftmod.pretrain(data, "out", start=base, steps=1))
    gaps = [float((moved[name] - start[name]).abs().max()) for name in start]
    assert 0 < max(gaps) < 0.01
    with pytest.raises(ValueError, match="Leave --size out"):
        leftmod.pretrain(data, "other", start=base, size=8)


def test_a_small_set_is_augmented_unless_told_otherwise(data):
    default, on, off = (
        weights(leftmod.pretrain(data, f"{choice}", steps=2, augment=choice, **TINY))
        for choice in (None, True, False)
    )
    assert_same(default, on)
    assert any(not torch.equal(on[name], off[name]) for name in on)


def test_augmentation_moves_whole_pixels_and_passes_gradients():
    images = (1 + torch.rand(32, 3, 16, 16)).requires_grad_()
    shifted = augment(images, colour=0, cutout=0)
    assert torch.isin(shifted[shifted != 0], images).all()
    assert 0.7 < (shifted != 0).float().mean() < 1
    shifted.sum().backward()
    assert images.grad.sum() == (shifted != 0).sum()


def test_the_projected_discriminator_guides_the_game_and_is_not_needed(
    data, download, monkeypatch, caplog
):
    download(ResNet18)
    options = TINY | {"size": 32, "width": 2, "steps": 1}
    guided = weights(leftmod.pretrain(data, "guided", **options))
    assert saved_run(Path("guided/runs/adversarial")).identity["projected"]

    def offline(_):
        raise OSError("no connection")

    monkeypatch.setattr(ResNet18, "__init__", offline)
    plain = weights(leftmod.pretrain(data, "plain", **options))
    assert "goes on without it" in caplog.text
    assert any(not torch.equal(guided[name], plain[name]) for name in plain)
    with pytest.raises(OSError, match="--no-projected"):
        leftmod.pretrain(data, "insisting", projected=True, **options)
