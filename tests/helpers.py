import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image, ImageColor

import funit.cli
import leftmod
from funit.networks import Translator, TranslatorConfig
from leftmod.cli import main
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator, GeneratorConfig
from leftmod.models.styleswin import SwinConfig, SwinGenerator
from leftmod.utils.seeding import seeded


def tiny_generator(seed=0, **changes):
    config = {"widths": (12, 10, 6), "z_dim": 8, "w_dim": 8, "mapping_depth": 2} | changes
    with seeded(seed):
        generator = Generator(GeneratorConfig(**config)).eval()
        for name, parameter in generator.named_parameters():
            if name.endswith(("bias", "noise_strength")):
                parameter.data += 0.1 * torch.randn_like(parameter)
            elif "to_rgbs" in name and "affine" not in name:
                parameter.data *= 0.2
    return generator


def tiny_discriminator(**changes):
    with seeded(0):
        return Discriminator(DiscriminatorConfig(**{"widths": (12, 10, 6)} | changes)).eval()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train_briefly(model, *inputs, steps=3, lr=0.02):
    optimizer = torch.optim.Adam(trainable(model), lr)
    target = torch.randn_like(model(*inputs))
    for _ in range(steps):
        optimizer.zero_grad()
        (model(*inputs) - target).square().mean().backward()
        optimizer.step()


def learned(model, task="default", **options):
    """Add a task whose factors have moved at random."""
    for factor in trainable(leftmod.wrap(model, task=task, **options)):
        factor.data += 0.1 * torch.randn_like(factor)
    return model


def load_factors(modulator, factors):
    assert factors.keys() == modulator.factors().keys()
    for name, parameter in modulator.named_parameters():
        parameter.data.copy_(factors[name] / modulator._unit_of(name))


def snapshot(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def write_pictures(folder, count, size=16):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for index in range(count):
        picture = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8))
        picture.resize((size, size)).save(folder / f"{index:05}.png")
    return folder


def write_classes(folder, names, count=6):
    """A class is a colour, and pictures of one name have the same pattern."""
    patterns = np.random.default_rng(0).uniform(0.5, 1, (count, 4, 4, 1))
    for name in names:
        (folder / name).mkdir(parents=True)
        colour = (
            ImageColor.getrgb(name)
            if name in ImageColor.colormap
            else np.random.default_rng(list(name.encode())).integers(256, size=3)
        )
        for index, pattern in enumerate(patterns):
            picture = Image.fromarray((pattern * colour).astype(np.uint8)).resize((16, 16))
            picture.save(folder / name / f"{index}.png")
    return folder


def tiny_translator():
    with seeded(0):
        config = TranslatorConfig(16, 4, 2, 2, blocks=1, code_dim=8, mlp_width=8)
        return Translator(config).eval()


def on_two_processes(function, *arguments):
    """Run a function of `tests/workers.py` under torchrun."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *loopback, "-m", "tests.workers", function, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr


def run(*arguments, command=main):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def run_funit(*arguments):
    return run(*arguments, command=funit.cli.main)


def tiny_swin(levels=3):
    shape = {"widths": (8,) * levels, "heads": (2,) * levels, "windows": (4,) * levels}
    with seeded(0):
        generator = SwinGenerator(SwinConfig(**shape, z_dim=8, w_dim=8, mapping_depth=2)).eval()
        for parameter in generator.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return generator


def tiny_unet(side=16):
    import diffusers

    with seeded(0):
        return diffusers.UNet2DModel(
            sample_size=side,
            block_out_channels=(8, 16),
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=4,
        )


def tiny_pipeline(autoencoder="AutoencoderKL", scheduler="DDIM"):
    """A latent diffusion pipeline that draws 16 px."""
    import diffusers

    with seeded(0):
        vqvae = getattr(diffusers, autoencoder)(
            block_out_channels=(8, 8),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            latent_channels=3,
            norm_num_groups=4,
            scaling_factor=0.5,
        )
        if autoencoder == "VQModel":  # New codes lie so close that rounding would pick among them.
            vqvae.quantize.embedding.weight.data.normal_(std=100)
    return diffusers.LDMPipeline(vqvae, tiny_unet(8), getattr(diffusers, f"{scheduler}Scheduler")())
