"""The same commands on every backbone, and on one that a package adds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import leftmod
from leftmod import backbones
from tests.helpers import assert_same, run, tiny_pipeline, tiny_swin

TINY = "--size 16 --width 8 --max-width 16 --z-dim 8 --w-dim 8 --mapping-depth 2 --batch-size 4"


def plain(colour):
    Path(colour).mkdir()
    Image.new("RGB", (16, 16), colour).save(f"{colour}/0.png")
    return colour


def generated(out, *flags):
    assert run("generate", *flags, "--count", 4, "--out", out).exit_code == 0
    return leftmod.load_images(out, 16).float()


@pytest.mark.parametrize("arch", ["stylegan2", "styleswin", "ddpm", "ldm"])
def test_a_pretrained_base_learns_two_tasks_and_forgets_nothing(arch, shots):
    flags = [*TINY.split(), "--arch", arch, "--steps", 10]
    if arch == "ldm":
        tiny_pipeline().vqvae.save_pretrained("vae")
        flags += ["--autoencoder", "vae"]
    assert run("pretrain", "--data", shots, "--out", "base", *flags).exit_code == 0
    assert not any(b"/" in path.read_bytes() for path in Path("base").rglob("*.json"))
    base, seen = generated("before", "--base", "base"), {}
    for task in ("red", "blue"):
        result = run(
            "train", "--task", task, "--data", plain(task), "--base", "base", "--steps", 30
        )
        assert result.exit_code == 0
        seen[task] = generated(f"{task}-1", "--task", task)
    assert_same(generated("red-2", "--task", "red"), seen["red"])
    assert_same(generated("after", "--base", "base"), base)
    assert not torch.equal(seen["red"], seen["blue"])
    if arch != "ldm":  # An untrained autoencoder does not keep colours.
        red, blue = ((x[:, 0] - x[:, 2]).mean() for x in seen.values())
        assert red > blue + 40


def test_styleswin_trains_through_every_regulariser(shots, vgg):
    generator = leftmod.train("t", shots, tiny_swin(), recipe="paper", steps=3)
    factors = leftmod.adapter_state_dict(generator).values()
    assert all(factor.isfinite().all() and factor.any() for factor in factors)


def test_styleswin_has_the_upstream_layers_and_imagenet_pixels():
    generator = tiny_swin(levels=4)
    factors = leftmod.adapter_state_dict(leftmod.wrap(generator))
    assert sum(key.endswith(".m_in") for key in factors) == 57
    for parameter in leftmod.unwrap(generator).synthesis.to_rgbs.parameters():
        parameter.data.zero_()
    colour = (leftmod.generate(generator, [0])[0, :, 0, 0] + 1) / 2
    torch.testing.assert_close(colour, torch.tensor([0.485, 0.456, 0.406]))


def test_a_package_adds_a_backbone_by_an_entry_point(shots):
    site = Path("site/dcgan-1.dist-info").absolute()
    site.mkdir(parents=True)
    (site / "METADATA").write_text("Metadata-Version: 2.1\nName: dcgan\nVersion: 1\n")
    (site / "entry_points.txt").write_text("[leftmod.backbones]\ndcgan = dcgan_backbone:DCGAN\n")
    paths = os.pathsep.join(map(str, [site.parent, Path(__file__).parents[1] / "examples"]))

    def command(line, **environment):
        line = [sys.executable, "-m", "leftmod", *line.split()]
        return subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)

    for line in (
        f"pretrain --arch dcgan --data {shots} --out base --steps 2 {TINY}",
        f"train --task t --data {shots} --base base --steps 2",
        "generate --task t --count 2 --out out",
    ):
        result = command(line, PYTHONPATH=paths)
        assert result.returncode == 0, result.stderr
        assert "no discriminator" not in result.stderr
    assert len(leftmod.load_images("out", 16)) == 2
    assert "needs the backbone 'dcgan'" in run("generate", "--task", "t", "--out", "again").stderr


def test_a_registered_backbone_reads_its_own_format(monkeypatch):
    monkeypatch.setattr(backbones, "_registered", dict(backbones._registered))

    class Swatch(leftmod.Backbone):
        def recognises(self, source):
            return source.path.is_file() and source.path.read_bytes().startswith(b"swatch")

        def read_generator(self, source):
            side = int(source.path.read_text().split()[1])
            layers = torch.nn.Linear(2, 3 * side**2), torch.nn.Unflatten(1, (3, side, side))
            return torch.nn.Sequential(*layers)

    Path("file").write_text("swatch 5")
    leftmod.register_backbone("swatch", Swatch)
    assert leftmod.generate(leftmod.load_generator("file"), [0]).shape == (1, 3, 5, 5)
    with pytest.raises(ValueError, match="already a backbone"):
        leftmod.register_backbone("stylegan2", Swatch)
    with pytest.raises(ValueError, match=r"Unknown arch 'x'.*swatch"):
        leftmod.pretrain("data", "out", arch="x")
