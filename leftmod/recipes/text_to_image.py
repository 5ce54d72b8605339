"""DreamBooth's objective (Ruiz et al., 2023), for a task's adapter on a text-to-image model."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from leftmod.images import to_levels
from leftmod.inference.sampling import generate, generate_batches
from leftmod.models.text_to_image import Embeddings, TextToImage
from leftmod.recipes.diffusion import adapter_optimizer, encoded
from leftmod.recipes.few_shot.base import FewShot
from leftmod.settings import PRIOR_IMAGES, TrainSettings
from leftmod.training import Losses, Step
from leftmod.training.schedules import trapezoid
from leftmod.utils import rng
from leftmod.utils.digest import digest
from leftmod.utils.extras import optional

RATES = (0.03, 0.002)  # Of the factors that multiply, and of those that add.


class DreamBooth(FewShot):
    """A batch is latents [n, 2, c, h, w], as their means and spreads, and their prompts' numbers.

    With prior prompts, each step also denoises as many of the base's own pictures of those.
    """

    generator: TextToImage
    signal: Tensor
    noise: Tensor
    times: Tensor
    prior_latents: Tensor
    prior_prompts: Tensor

    def __init__(self, generator: TextToImage, shots: Tensor, settings: TrainSettings) -> None:
        super().__init__(generator, shots, flip=bool(settings.flip))
        self.fast, priors = settings.recipe == "fast", settings.prior_prompt or ()
        captions = generator.captions or [settings.prompt or generator.default_prompt()] * len(
            shots
        )
        self.identity = {"captions": digest(label=repr(captions))}
        self._read_schedule()

        numbers = {prompt: n for n, prompt in enumerate(dict.fromkeys([*captions, *priors]))}
        embedded = [generator.embed(prompt) for prompt in numbers]
        self.names = [name for name in embedded[0] if not name.startswith("negative")]
        for name in self.names:
            self._keep(name, torch.cat([each[name] for each in embedded]))
        images = torch.cat([shots, shots.flip(3)]) if self.flip else shots
        prompts = torch.tensor([numbers[each] for each in captions]).repeat(1 + self.flip)
        self.data = TensorDataset(encoded(generator, images), prompts)

        self.prior_weight = 1.0 if settings.prior_weight is None else settings.prior_weight
        self.prior_weight *= bool(priors)
        if self.prior_weight:
            count = -(-(settings.prior_images or PRIOR_IMAGES) // len(priors))
            self._keep("prior_latents", torch.cat([self._draw_prior(p, count) for p in priors]))
            self._keep(
                "prior_prompts", torch.tensor([numbers[p] for p in priors]).repeat_interleave(count)
            )
        self.optimizers = [adapter_optimizer(generator, self.fast, RATES)]

    def _keep(self, name: str, tensor: Tensor) -> None:
        self.register_buffer(name, tensor, persistent=False)

    def _draw_prior(self, prompt: str, count: int) -> Tensor:
        batches = generate_batches(self.generator, range(count), task=None, prompt=prompt)
        return torch.cat([encoded(self.generator, to_levels(images)) for images in batches])

    def _read_schedule(self) -> None:
        """At each level, a noisy latent is `signal` times a clean one, plus `noise` times noise."""
        scheduler, diffusers = self.generator.scheduler, optional("diffusers")
        self.prediction = scheduler.config.get("prediction_type", "epsilon")
        if self.generator.role == "transformer":
            flow = diffusers.FlowMatchEulerDiscreteScheduler.from_config(scheduler.config)
            self.prediction, signal, noise, times = (
                "flow",
                1 - flow.sigmas,
                flow.sigmas,
                flow.timesteps,
            )
        elif self.prediction in ("epsilon", "v_prediction") and hasattr(
            scheduler, "alphas_cumprod"
        ):
            shares = diffusers.DDPMScheduler.from_config(scheduler.config).alphas_cumprod
            signal, noise, times = shares.sqrt(), (1 - shares).sqrt(), torch.arange(len(shares))
        else:
            raise ValueError(
                f"A {type(scheduler).__name__} that predicts {self.prediction!r} has no DDPM "
                "schedule to train on. Call leftmod.wrap on the pipeline, and use your own loop."
            )
        for name, values in {"signal": signal, "noise": noise, "times": times}.items():
            self._keep(name, values)

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.losses(*batch), *self.optimizers)

    def losses(self, latents: Tensor, prompts: Tensor) -> Losses:
        count, device = len(latents), latents.device
        if self.prior_weight:
            chosen = rng.randint(len(self.prior_latents), (count,), device=device)
            latents = torch.cat([latents, self.prior_latents[chosen]])
            prompts = torch.cat([prompts, self.prior_prompts[chosen]])
        mean, spread = latents.unbind(1)
        clean = mean + spread * rng.randn_like(mean)
        # Each picture's level comes from another part of their distribution, which calms the loss.
        strata = torch.arange(len(clean), device=device) % count
        shares = (strata + rng.rand(len(clean), device=device)) / count
        if self.prediction == "flow":  # Logit-normal, as in Esser et al. (2024).
            shares = torch.special.ndtri(shares).sigmoid()
        levels = (shares * len(self.times)).long().clamp(max=len(self.times) - 1)
        embedded = {name: self.get_buffer(name)[prompts] for name in self.names}
        errors = self.errors(clean, rng.randn_like(clean), levels, embedded)
        prior = {"prior": self.prior_weight * errors[count:].mean()} if self.prior_weight else {}
        return {"denoising": errors[:count].mean()} | prior

    def errors(self, clean: Tensor, noise: Tensor, levels: Tensor, embedded: Embeddings) -> Tensor:
        """Return each picture's mean squared error: for a flow, of the latent that it implies."""
        a, b = (each[levels, None, None, None] for each in (self.signal, self.noise))
        noisy = a * clean + b * noise
        predicted = self.generator.predict(noisy, self.times[levels], embedded).float()
        if self.prediction == "flow":
            predicted, target = noisy - b * predicted, clean
        else:
            target = noise if self.prediction == "epsilon" else a * noise - b * clean
        return F.mse_loss(predicted, target, reduction="none").mean((1, 2, 3))

    def samples(self) -> dict[str, Tensor]:
        return {"seeds 0 to 3": generate(self.generator, range(4))}

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.05) if self.fast else 1.0
