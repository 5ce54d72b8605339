"""The denoising objective, for a task's adapter or for a new UNet."""

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from tqdm.auto import tqdm

from leftmod.images import to_float
from leftmod.inference.sampling import generate
from leftmod.models.diffusion import Diffusion
from leftmod.models.text_to_image import TextToImage
from leftmod.modulators import ADDITIVE
from leftmod.recipes.few_shot.base import FewShot
from leftmod.recipes.pretrain.stages import Stages
from leftmod.settings import TrainSettings
from leftmod.training import Losses, Recipe, Step
from leftmod.training.muon import Muon
from leftmod.training.processes import processes
from leftmod.training.schedules import trapezoid
from leftmod.utils import rng
from leftmod.utils.devices import best_device
from leftmod.utils.digest import digest
from leftmod.utils.files import write_atomically
from leftmod.utils.seeding import seeded

# Of the factors that multiply, and of those that add. One of those moves all of a layer's outputs
# at once, so it must go slowly.
RATES, PAPER_RATE = (0.02, 0.0003), 0.002
FOCUS, FOCUS_SPREAD = -0.5, 2.0  # Of the log signal-to-noise ratios that `focused` draws.
FOCUS_SHARE = 0.4  # Neglected levels would be spoiled, and the noisiest set the overall colour.
MAX_WEIGHT = 30
ONE_SIDED = 1.15  # A base that finds mirrored shots this much harder has its figures face one way.
ENCODED_PIXELS = 2**16  # At once.


class Denoising(nn.Module):
    """The loss on what the scheduler's `prediction_type` names, at stratified noise levels.

    Plainly, every level is as likely and weighs the same. `focused` favours the middle levels, at
    which an image's shapes are decided, and gives back some weight to those where the prediction
    is nearly the input.
    """

    signal: Tensor
    quantiles: Tensor
    weights: Tensor

    def __init__(self, model: Diffusion, focused: bool) -> None:
        super().__init__()
        self.prediction = model.prediction_type()
        signal = model.scheduler.alphas_cumprod.float()  # The share of the variance, at each level.
        by_prediction = {"epsilon": signal, "sample": 1 - signal, "v_prediction": signal**0}
        quantiles, weights = torch.arange(1, len(signal) + 1) / len(signal), signal**0
        if focused:
            middle = torch.special.ndtr((FOCUS - signal.logit()) / FOCUS_SPREAD)
            quantiles = quantiles.lerp(middle, FOCUS_SHARE)
            weights = (1 / by_prediction[self.prediction]).sqrt().clamp(max=MAX_WEIGHT)
        for name, values in (
            ("signal", signal),
            ("quantiles", quantiles[:-1]),
            ("weights", weights),
        ):
            self.register_buffer(name, values, persistent=False)

    def forward(self, model: Diffusion, clean: Tensor) -> Losses:
        strata = torch.arange(len(clean), device=clean.device)
        times = torch.searchsorted(
            self.quantiles, (strata + rng.rand_like(strata.float())) / len(clean)
        )
        share = self.signal[times, None, None, None]
        a, b, noise = share.sqrt(), (1 - share).sqrt(), rng.randn_like(clean)
        targets = {"epsilon": noise, "sample": clean, "v_prediction": a * noise - b * clean}
        predicted = model.predict(a * clean + b * noise, times).float()
        errors = F.mse_loss(predicted, targets[self.prediction], reduction="none").mean((1, 2, 3))
        return {"denoising": (errors * self.weights[times]).mean()}


def encoded(model: Diffusion | TextToImage, images: Tensor) -> Tensor:
    """uint8 images -> what the UNet denoises, on the CPU."""
    batches = images.split(max(1, ENCODED_PIXELS // images.shape[2:].numel()))
    shown = tqdm(batches, desc="encoding", unit="batch", disable=None, leave=False, delay=2)
    device = next(model.parameters()).device
    return torch.cat([model.encode(to_float(batch.to(device))).cpu() for batch in shown])


def adapter_optimizer(
    generator: nn.Module, fast: bool, rates: tuple[float, float] = RATES
) -> torch.optim.Adam:
    factors = {n: p for n, p in generator.named_parameters() if p.requires_grad}
    groups = [
        {
            "params": [p for n, p in factors.items() if n.endswith(ADDITIVE) == additive],
            "lr": rate if fast else PAPER_RATE,
        }
        for additive, rate in zip((False, True), rates, strict=True)
    ]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)


class FewShotDenoising(FewShot):
    """Batches are latents, which are encoded once."""

    periods: tuple[int, ...] | None = ()
    generator: Diffusion

    def __init__(self, generator: Diffusion, shots: Tensor, settings: TrainSettings) -> None:
        super().__init__(generator, shots, flip=settings.flip is not False)
        self.fast = settings.recipe == "fast"
        self.denoising = Denoising(generator, focused=self.fast).to(generator.unet.device)
        latents = encoded(generator, shots)
        if self.flip:
            mirrored = encoded(generator, shots.flip(3))
            if self.fast and settings.flip is None:
                self.flip = self._difficulty(mirrored) < ONE_SIDED * self._difficulty(latents)
            latents = torch.cat([latents, mirrored]) if self.flip else latents
        self.data = TensorDataset(latents)
        generator.unet.to(memory_format=torch.channels_last)
        if settings.gradient_checkpointing:
            generator.unet.enable_gradient_checkpointing()
            self.periods = None
        self.optimizers = [adapter_optimizer(generator, self.fast)]

    @torch.no_grad()
    def _difficulty(self, latents: Tensor) -> float:
        """Return the base's loss on some latents, under the same noise at every call."""
        device = self.generator.unet.device
        with seeded(0, device=device):
            losses = [self.denoising(self.generator, x.to(device)) for x in latents[:16].split(4)]
        return sum(float(each["denoising"]) for each in losses)

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.denoising(self.generator, *batch), *self.optimizers)

    def samples(self) -> dict[str, Tensor]:
        return {"seeds 0 to 4": generate(self.generator, range(5), steps=10)}

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.05) if self.fast else 1.0


class DenoisingFromScratch(Recipe):
    """Batches are latents, or uint8 images for a model without an autoencoder."""

    periods = ()

    def __init__(self, model: Diffusion) -> None:
        super().__init__()
        self.model, self.denoising = model, Denoising(model, focused=False)
        unet = model.unet.to(memory_format=torch.channels_last)
        inner = {p: None for n, p in unet.named_parameters() if p.ndim > 1 and "block" in n}
        others = [p for p in unet.parameters() if p not in inner]
        self.optimizers = [
            Muon(inner, lr=0.0012, decay=0.5),
            torch.optim.Adam(others, lr=0.002, betas=(0.9, 0.99), fused=True),
        ]

    def step(self, step: Step) -> None:
        def losses(batch: list[Tensor]) -> Losses:
            clean = batch[0] if self.model.autoencoder else to_float(batch[0])
            return self.denoising(self.model, clean)

        step.descend(losses, *self.optimizers)

    def samples(self) -> dict[str, Tensor]:
        return {"seeds 0 to 9": generate(self.model, range(10), steps=10)}

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.02)


def pretrain_diffusion(model: Diffusion, stages: Stages) -> None:
    stages.refuse("traits", "augment", "projected", reason="A diffusion model is not a GAN")
    stages.rest_on()
    data = stages.images
    if stages.settings.flip:
        data = torch.cat([data, data.flip(3)])
    if model.autoencoder:  # Encoding can take longer than training, so a resumed run is spared it.
        stages.identity["autoencoder"] = digest(*model.autoencoder.state_dict().values())
        key = digest(label=digest(data) + stages.identity["autoencoder"])
        path = stages.folder / f"latents-{key}.safetensors"
        with processes().main_process_first():
            if not path.exists():
                latents = encoded(model.to(best_device()), data).contiguous()
                write_atomically(path, safetensors.torch.save({"latents": latents}))
        data = safetensors.torch.load_file(path)["latents"]
    with seeded(stages.settings.seed, 1):
        recipe = DenoisingFromScratch(model)
    stages.run("denoising", recipe, stages.settings.steps, data)
