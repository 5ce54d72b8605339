from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

import leftmod
from tests.helpers import assert_same, write_pictures

COLOUR = (200, 60, 20)


def colours(folder):
    return leftmod.load_images(folder, 8)[:, :, 4, 4].float()


def test_pictures_load_in_name_order_centre_cropped(tmp_path):
    wide = Image.new("RGB", (90, 30), "blue")
    wide.paste("red", (15, 0, 75, 30))
    wide.save("b.png")
    Image.new("L", (5, 9), 77).save("a.png")
    images = leftmod.load_images(tmp_path, 8)
    assert (images.dtype, images.shape) == (torch.uint8, (2, 3, 8, 8))
    assert images[0].unique().tolist() == [77]
    assert images[1].flatten(1).unique(dim=1).tolist() == [[255], [0], [0]]


@pytest.mark.parametrize(
    ("name", "kind", "mode"),
    [
        ("a.JPG", "JPEG", "RGB"),
        ("a.jpg", "JPEG", "CMYK"),
        ("a.webp", "WEBP", "RGB"),
        ("a.tif", "TIFF", "RGBA"),
        ("a.gif", "GIF", "RGB"),
        ("a.bmp", "BMP", "RGB"),
        ("a.avif", "AVIF", "RGB"),
        ("wrong.jpg", "PNG", "RGB"),
        ("no extension", "PNG", "RGB"),
    ],
)
def test_every_format_gives_the_same_colour(tmp_path, name, kind, mode):
    Image.new("RGB", (16, 16), COLOUR).convert(mode).save(name, kind)
    torch.testing.assert_close(colours(tmp_path), torch.tensor([COLOUR]).float(), atol=4, rtol=0)


def test_transparency_is_laid_over_white_and_16_bits_are_scaled(tmp_path):
    Image.new("RGBA", (8, 8), (0, 0, 0, 51)).save("a.png")
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save("b.png")
    Image.new("F", (8, 8), 0.8).save("c.tif")
    assert colours(tmp_path).tolist() == [[204] * 3, [100] * 3, [204] * 3]


def test_a_colour_profile_is_applied_and_a_broken_one_is_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    Image.new("RGB", (8, 8), COLOUR).save("a.png", icc_profile=swapped)
    Image.new("RGB", (8, 8), COLOUR).save("b.png", icc_profile=b"broken")
    expected = torch.tensor([COLOUR[::-1], COLOUR]).float()
    torch.testing.assert_close(colours(tmp_path), expected, atol=2, rtol=0)


def test_other_files_are_ignored(tmp_path):
    expected = leftmod.load_images(write_pictures(tmp_path, 2), 8)
    for name in (".DS_Store", "._00000.png", "notes.txt", "Thumbs.db"):
        Path(name).write_text("P1 is the best one")
    Path("logo.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")
    Image.new("RGB", (8, 8)).save("00000.DNG", "TIFF")
    write_pictures(tmp_path / "rejects", 1)
    assert_same(leftmod.load_images(tmp_path, 8), expected)


@pytest.mark.parametrize("name", ["cut.png", "empty.jpg", "phone.HEIC", "new.jxl"])
def test_a_picture_that_cannot_be_read_is_named(tmp_path, name):
    whole = (write_pictures(tmp_path, 1) / "00000.png").read_bytes()
    Path(name).write_bytes(whole[: len(whole) // 2] if name == "cut.png" else b"")
    with pytest.raises(ValueError, match=name):
        leftmod.load_images(tmp_path, 8)


def test_a_jpeg_whose_download_stopped_is_refused_and_a_padded_one_is_not(tmp_path):
    Image.effect_noise((64, 64), 50).save("a.jpg", comment=b"a thumbnail \xff\xd9")
    expected, whole = leftmod.load_images(tmp_path, 8), Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(whole + b"a trailer \xff\xda" + bytes(500))
    assert_same(leftmod.load_images(tmp_path, 8), expected)
    Path("a.jpg").write_bytes(whole[:-500] + bytes(500))
    with pytest.raises(ValueError, match="its end is missing"):
        leftmod.load_images(tmp_path, 8)


def test_a_phones_heic_loads_upright_at_8_and_10_bits():
    """Each is stored on its side, with a rotation. Upright, it is red above blue."""
    images = leftmod.load_images(Path(__file__).parent / "pictures", 16).float()
    expected = torch.tensor([[255.0, 0], [0, 0], [0, 255]]).expand(2, -1, -1)
    torch.testing.assert_close(images[:, :, [2, 13], 8], expected, atol=8, rtol=0)


def test_a_wrong_folder_is_explained(tmp_path):
    Path("empty").mkdir()
    Path("outer").mkdir()
    write_pictures(Path("outer/inner"), 1)
    for folder, message in {
        "missing": "missing does not exist",
        "empty": "empty holds no images",
        "outer": "subfolder outer.inner does",
        "outer/inner/00000.png": "is a file",
    }.items():
        with pytest.raises((OSError, ValueError), match=message):
            leftmod.load_images(folder, 8)


def test_every_exif_orientation_loads_upright(shared):
    images = leftmod.load_images(shared / "data/image-forms/exif", 64).float()
    assert len(images) == 8
    assert (images - images[0]).abs().mean((1, 2, 3)).max() < 3


def test_the_png_suite_loads_as_a_viewer_shows_it(shared):
    suite = shared / "data/image-forms/pngsuite"
    loaded, shown = (leftmod.load_images(suite / part, 32).int() for part in ("files", "on-white"))
    torch.testing.assert_close(loaded, shown, atol=1, rtol=0)


@pytest.mark.parametrize("suffix", ["webp", "avif", "heic", "jp2", "gif", "qoi"])
def test_a_stopped_download_is_refused_in_any_format_and_a_padded_file_is_not(suffix, tmp_path):
    picture, path = Image.effect_noise((64, 64), 50).convert("RGB"), tmp_path / f"a.{suffix}"
    notes = Image.Exif()
    notes[ExifTags.Base.UserComment] = b"a note" + bytes(200)
    save = pillow_heif.from_pillow(picture).save if suffix == "heic" else picture.save
    save(path, exif=notes.tobytes())
    expected = leftmod.load_images(tmp_path, 8)
    save(path)
    whole = path.read_bytes()
    if suffix != "heic":  # libheif takes no padding.
        path.write_bytes(whole + bytes(500))
        assert_same(leftmod.load_images(tmp_path, 8), expected)
    path.write_bytes(whole[:-500] + bytes(500))
    with pytest.raises(ValueError, match="its end is missing"):
        leftmod.load_images(tmp_path, 8)


def test_running_out_of_memory_is_not_blamed_on_the_picture(tmp_path, monkeypatch):
    folder = write_pictures(tmp_path, 1)
    monkeypatch.setattr("PIL.ImageOps.fit", lambda *_: bytes(2**60))
    with pytest.raises(MemoryError):
        leftmod.load_images(folder, 8)
