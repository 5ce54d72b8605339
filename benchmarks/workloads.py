"""leftmod's side of each timed job. Weights are random, except those of the DDPM and of VGG."""

import atexit
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from huggingface_hub import constants
from timing import Work
from torch import Tensor, nn

import leftmod
from leftmod.images import find_images, read_chunks, to_float, to_picture
from leftmod.jobs.train import recipe_for
from leftmod.metrics.diversity import Clusters
from leftmod.metrics.lpips import scoring_lpips
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator, GeneratorConfig
from leftmod.models.styleswin import SwinConfig, SwinGenerator
from leftmod.settings import TrainSettings
from leftmod.training import Recipe
from leftmod.training.average import MovingAverage
from leftmod.training.stepper import Stepper

DDPM = "google/ddpm-cifar10-32"
BATCH, SHOTS, SAMPLING_STEPS = 4, 10, 10
# Of 16 steps, one has R1 and the path length penalty, three have the latter, and twelve neither.
CYCLE = {16: 1 / 16, 4: 3 / 16, 1: 12 / 16}


def widths(size: int) -> tuple[int, ...]:
    return tuple(min(512, 32768 // (4 << level)) for level in range(size.bit_length() - 2))


def stylegan2(size: int) -> nn.Module:
    return Generator(GeneratorConfig(widths=widths(size)))


def styleswin(size: int) -> nn.Module:
    heads = tuple(max(4, width // 32) for width in widths(size))
    windows = (4, *[8] * (len(heads) - 1))
    return SwinGenerator(SwinConfig(widths=widths(size), heads=heads, windows=windows))


def image_count(size: int, device: torch.device) -> int:
    """Images in one timed call."""
    return (2048 if device.type == "cpu" else 32768) // size


def generation(build: Any, size: int, dtype: torch.dtype, device: torch.device) -> Work:
    generator, count = leftmod.wrap(build(size).to(device)), image_count(size, device)
    return [(1 / count, partial(leftmod.generate, generator, range(count), dtype=dtype))]


def gan_step(
    name: str, size: int, dtype: torch.dtype, device: torch.device, compiled: bool = False
) -> Work:
    generator, shots = leftmod.wrap(stylegan2(size).to(device)), _noise(SHOTS, size)
    discriminator = Discriminator(DiscriminatorConfig(widths=widths(size)))
    settings = TrainSettings(recipe=name, steps=1)  # So the survey, which is not timed, is short.
    recipe, _ = recipe_for(generator, discriminator, shots, settings)
    if compiled:
        generator.get_submodule("synthesis").compile()
    return _steps(recipe, [shots[:BATCH].to(device)], dtype, CYCLE)


def whole_run(dtype: torch.dtype, device: torch.device) -> Work:
    discriminator = Discriminator(DiscriminatorConfig(widths=widths(256)))
    options = {"precision": "fp32" if dtype == torch.float32 else "bf16", "overwrite": True}
    train = partial(leftmod.train, "sketches", base=stylegan2(256), discriminator=discriminator)
    return [(1, partial(train, store=scratch() / "store", **options))]


def diffusion_step(dtype: torch.dtype, device: torch.device) -> Work:
    model = leftmod.wrap(leftmod.load_generator(DDPM).to(device))
    recipe, _ = recipe_for(model, None, _noise(SHOTS, 32), TrainSettings(flip=False))
    return _steps(recipe, [recipe.data.tensors[0][:BATCH].to(device)], dtype, {1: 1})


def sample_count(device: torch.device) -> int:
    """Diffusion samples in one timed call, for every contender."""
    return 8 if device.type == "cpu" else 256


def diffusion_sampling(dtype: torch.dtype, device: torch.device) -> Work:
    model = leftmod.wrap(leftmod.load_generator(DDPM).to(device))
    count = sample_count(device)
    sample = partial(leftmod.generate, model, range(count), dtype=dtype, steps=SAMPLING_STEPS)
    return [(1 / count, sample)]


def forward(unet: nn.Module, batch: int, device: torch.device) -> Work:
    noise = torch.randn(batch, 3, 32, 32, device=device)
    return [(1, torch.no_grad()(partial(unet.to(device).eval(), noise, 500)))]


def adapted_forward(batch: int, dtype: torch.dtype, device: torch.device) -> Work:
    return forward(
        leftmod.wrap(leftmod.load_generator(DDPM).get_submodule("unet")).requires_grad_(False),
        batch,
        device,
    )


def b_lpips(dtype: torch.dtype, device: torch.device) -> Work:
    samples, shots, embed = pictures(1000), pictures(SHOTS), scoring_lpips(device)

    @torch.no_grad()
    def score() -> object:
        clusters = Clusters(embed, to_float(leftmod.load_images(shots, 64)))
        for images in read_chunks(find_images(samples), 64, 64):
            clusters.add(to_float(images))
        return clusters.scores()

    return [(1, score)]


def scoring(count: int, dtype: torch.dtype, device: torch.device) -> Work:
    folders = scored_folders(count)

    def score() -> object:
        constants.HF_ASSETS_CACHE = tempfile.mkdtemp(dir=scratch())  # So that none is cached.
        return leftmod.score(*folders, features="inception")

    return [(1, score)]


def scored_folders(count: int) -> tuple[Path, Path]:
    """Return samples and references, `count` in all, and give Inception random weights."""
    from torch_fidelity import feature_extractor_inceptionv3 as inception

    def randomise(model: nn.Module, _: object) -> None:
        for weight in model.parameters():
            if weight.ndim == 4:
                nn.init.kaiming_normal_(weight, generator=torch.Generator().manual_seed(0))

    inception.load_state_dict_from_url = lambda *_, **__: {}
    inception.FeatureExtractorInceptionV3.load_state_dict = randomise
    return pictures(count // 2), pictures(count // 2, first=count)


def funit_step(dtype: torch.dtype, device: torch.device) -> Work:
    from funit.recipes import Adversarial
    from funit.settings import FunitSettings
    from funit.training import build

    settings, classes = FunitSettings(preset="paper"), 119
    translator, discriminator = build(settings, classes)
    assert discriminator is not None
    content, shots = _noise(2 * BATCH, settings.size).to(device).chunk(2)
    recipe = Adversarial(translator, discriminator, settings, (content, shots))
    labels = torch.randint(classes, (2, BATCH), device=device)
    return _steps(recipe, (content, shots, *labels), dtype, {0: 1})


def funit_translation(dtype: torch.dtype, device: torch.device) -> Work:
    from funit.settings import FunitSettings
    from funit.training import build
    from funit.translating import running

    translator = build(FunitSettings(preset="paper"), 2)[0].to(device)
    images = to_float(_noise(BATCH, 128)).to(device)

    def translate() -> object:
        with running(translator, dtype):
            return translator(images, images[:1])

    return [(1 / BATCH, translate)]


def python(arguments: list[str], *_: object) -> Work:
    command = [sys.executable, *arguments]
    return [(1, partial(subprocess.run, command, check=True, capture_output=True))]


@cache
def scratch() -> Path:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return Path(folder.name)


def pictures(count: int, first: int = 0) -> Path:
    """Return a folder of the built-in base's samples, at 64 px."""
    folder, generator = Path(tempfile.mkdtemp(dir=scratch())), leftmod.load_generator("portraits")
    for seeds in torch.arange(first, first + count).split(64):
        for seed, image in zip(seeds, leftmod.generate(generator, seeds.tolist()), strict=True):
            to_picture(image).save(folder / f"{seed}.png")
    return folder


def _noise(count: int, size: int) -> Tensor:
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


def _steps(recipe: Recipe, batch: Any, dtype: torch.dtype, shares: dict[int, float]) -> Work:
    state = PartialState()
    recipe.to(state.device)
    average, stepper = MovingAverage(recipe.averaged()), Stepper(recipe, state, dtype)

    def step(index: int) -> None:
        stepper(index, [(batch, 1.0)])
        average.update(recipe.half_life(1))

    return [(share, partial(step, index)) for index, share in shares.items()]
