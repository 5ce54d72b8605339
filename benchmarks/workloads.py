"""leftmod's side of each timed job. Weights are random, except those of the DDPM and of VGG."""

import atexit
import contextvars
import copy
import subprocess
import sys
import tempfile
from contextlib import ExitStack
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
from leftmod.utils.devices import computing_in

DDPM = "google/ddpm-cifar10-32"
BATCH, SHOTS, SAMPLING_STEPS = 4, 10, 10
# Of 16 steps, one has R1 and the path length penalty, three have the latter, and twelve neither.
CYCLE = {16: 1 / 16, 4: 3 / 16, 1: 12 / 16}
_blocks = ExitStack()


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
    name: str,
    size: int,
    dtype: torch.dtype,
    device: torch.device,
    compiled: bool = False,
    graphs: bool = False,
) -> Work:
    generator, shots = leftmod.wrap(stylegan2(size).to(device)), _noise(SHOTS, size)
    discriminator = Discriminator(DiscriminatorConfig(widths=widths(size)))
    # With one step, the survey, which is not timed, is short.
    settings = TrainSettings(recipe=name, steps=1, compile=compiled)
    recipe, _ = recipe_for(generator, discriminator, shots, settings)
    return _steps(recipe, [shots[:BATCH].to(device)], dtype, CYCLE, graphs or compiled)


def whole_run(dtype: torch.dtype, device: torch.device) -> Work:
    discriminator = Discriminator(DiscriminatorConfig(widths=widths(256)))
    options = {"precision": "fp32" if dtype == torch.float32 else "bf16", "overwrite": True}
    train = partial(leftmod.train, "sketches", base=stylegan2(256), discriminator=discriminator)
    return [(1, partial(train, store=scratch() / "store", **options))]


def diffusion_step(dtype: torch.dtype, device: torch.device) -> Work:
    model = leftmod.wrap(leftmod.load_generator(DDPM).to(device))
    recipe, _ = recipe_for(model, None, _noise(SHOTS, 32), TrainSettings(flip=False))
    return _steps(recipe, [recipe.data.tensors[0][:BATCH].to(device)], dtype, {1: 1})


def transformer(device: torch.device) -> Any:
    """DiT-B/2 (Peebles and Xie, 2023), on the latents of 256 px pictures."""
    import diffusers

    sizes = {"num_layers": 12, "num_attention_heads": 12, "attention_head_dim": 64}
    model: Any = diffusers.DiTTransformer2DModel(sample_size=32, **sizes)
    return model.to(device).eval()


def linear_layers(model: nn.Module) -> list[str]:
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]


def denoising(model: Any, batch: int, dtype: torch.dtype, device: torch.device) -> Work:
    """A step of the user's own loop, on whatever is trainable."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    noisy = torch.randn(batch, 4, 32, 32, device=device)
    times, labels = torch.randint(1000, (2, batch), device=device)

    def step() -> None:
        with computing_in(dtype, device):
            predicted = model(noisy, times, labels).sample
        (predicted.float() - noisy).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return [(1, step)]


def transformer_step(batch: int, dtype: torch.dtype, device: torch.device) -> Work:
    model = transformer(device)
    return denoising(leftmod.wrap(model, include=linear_layers(model)), batch, dtype, device)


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


def kept_forward(batch: int, device: torch.device) -> Work:
    """Inside one long `use_adapter` block, which is in a context of its own."""
    unet, context = leftmod.wrap(ddpm_unet().to(device)), contextvars.copy_context()
    context.run(_blocks.enter_context, leftmod.use_adapter(unet, "default"))
    atexit.register(context.run, _blocks.close)
    return [(1, partial(context.run, call)) for _, call in forward(unet, batch, device)]


def ddpm_unet() -> nn.Module:
    """Its weights are copied out of their file, as are those of every contender."""
    return copy.deepcopy(leftmod.load_generator(DDPM).get_submodule("unet"))


def adapted_forward(batch: int, dtype: torch.dtype, device: torch.device) -> Work:
    return forward(leftmod.wrap(ddpm_unet()), batch, device)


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
    from funit.translating import batch_size, running

    translator = build(FunitSettings(preset="paper"), 2)[0].to(device)
    images = to_float(_noise(batch_size(translator, 128**2), 128)).to(device)

    def translate() -> object:
        with running(translator, dtype):
            return translator(images, images[:1])

    return [(1 / len(images), translate)]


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


def _steps(
    recipe: Recipe, batch: Any, dtype: torch.dtype, shares: dict[int, float], graphs: bool = False
) -> Work:
    state = PartialState()
    recipe.to(state.device)
    average, stepper = MovingAverage(recipe.averaged()), Stepper(recipe, state, dtype, graphs)

    def step(index: int) -> None:
        stepper(index, [(batch, 1.0)])
        average.update(recipe.half_life(1))

    return [(share, partial(step, index)) for index, share in shares.items()]
