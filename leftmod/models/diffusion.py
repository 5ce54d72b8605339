"""An unconditional diffusion model from diffusers' parts, which is called as a GAN is."""

import copy
import math
import re
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, get_args

import torch
from torch import Tensor, nn

from leftmod.models import spectral
from leftmod.models.ops.convolution import fast_convolutions
from leftmod.settings import SAMPLING_STEPS, Sampler
from leftmod.utils.extras import optional
from leftmod.utils.seeding import diffusers_noise

# These schedulers add noise as they go, so a latent would not decide its image.
_NOISY = re.compile("DDPM|Ancestral|SDE|LCM|TCD|SASolver", re.IGNORECASE)
_PREDICTIONS = ("epsilon", "sample", "v_prediction")


class Diffusion(nn.Module):
    """A UNet, its scheduler, and an autoencoder if it works on latents."""

    adapted_part = "unet"

    def __init__(self, unet: Any, scheduler: Any, autoencoder: Any = None) -> None:
        super().__init__()
        self.unet, self.scheduler, self.autoencoder = unet, scheduler, autoencoder
        if (channels := (autoencoder or unet).config.in_channels) not in (1, 3):
            raise ValueError(
                f"This model draws {channels} channels, and pictures have 1 or 3. If those are "
                "latents, pass a pipeline that has their autoencoder."
            )
        side = unet.config.sample_size
        height, width = (side, side) if isinstance(side, int) else side
        self.latent_shape = (unet.config.in_channels, height, width)
        self.z_dim = math.prod(self.latent_shape)
        self.zoom = zoom = 1 if autoencoder is None else zoom_of(autoencoder)
        self.resolution = zoom * height if height == width else (zoom * height, zoom * width)

    def seeded_latents(self, seeds: Iterable[int]) -> Tensor:
        return diffusers_noise(seeds, self.z_dim)

    def forward(
        self,
        z: Tensor,
        steps: int = SAMPLING_STEPS,
        picture: Tensor | None = None,
        strength: float = 1.0,
        sampler: Sampler = "base",
    ) -> Tensor:
        """Noise [batch, z_dim] or [batch, *latent_shape] -> unclipped images.

        With a `picture` [3, h, w], it takes only the last `strength` of the steps, from that
        picture with noise added (Meng et al., 2022).
        """
        if not 1 <= steps <= (most := self.scheduler.config.num_train_timesteps):
            raise ValueError(f"The sampling steps must be 1 to {most}, not {steps}.")
        noise = z.reshape(-1, *self.latent_shape)
        if sampler not in get_args(Sampler):
            raise ValueError(
                f"Unknown sampler {sampler!r}. Choose {' or '.join(get_args(Sampler))}."
            )
        if sampler == "base":
            return self._by_scheduler(noise, steps, picture, strength)
        if self.autoencoder is not None or picture is not None:
            raise ValueError(
                "The spectral sampler draws pixels from pure noise. Leave it out here."
            )
        return self._by_spectrum(noise, steps)

    def _by_spectrum(self, noise: Tensor, steps: int) -> Tensor:
        kept, kind = self.scheduler.alphas_cumprod, self.prediction_type()
        sigmas = (1 / kept.double() - 1).sqrt().tolist()

        def denoise(x: Tensor, time: int) -> Tensor:
            sigma, scale = sigmas[time], math.hypot(1, sigmas[time])
            times = torch.full((), time, device=x.device)
            predicted = self.predict((x / scale).to(noise.dtype), times).float()
            if kind == "v_prediction":
                return x / scale**2 - sigma / scale * predicted
            return predicted if kind == "sample" else x - sigma * predicted

        return spectral.sample(denoise, noise, sigmas, steps)

    def _by_scheduler(
        self, noise: Tensor, steps: int, picture: Tensor | None, strength: float
    ) -> Tensor:
        sampler = self.sampler()
        sampler.set_timesteps(steps)
        x, times = noise * sampler.init_noise_sigma, sampler.timesteps
        if picture is not None:
            first = (steps - int(steps * strength)) * sampler.order
            if hasattr(sampler, "set_begin_index"):
                sampler.set_begin_index(first)
            times, clean = times[first:], self.encode(picture[None].to(noise)).expand_as(noise)
            x = sampler.add_noise(clean, noise, times[:1].expand(len(noise)))
        for time in times:
            predicted = self.predict(sampler.scale_model_input(x, time), time)
            x = sampler.step(predicted.to(x.dtype), time, x).prev_sample
        if self.autoencoder is None:
            return x
        with fast_convolutions(x):
            return self.autoencoder.decode(x / self.autoencoder.config.scaling_factor).sample

    def predict(self, noisy: Tensor, times: Tensor) -> Tensor:
        """Run the UNet once."""
        # A checkpointed block is run again outside the context, and must then do the same.
        with nullcontext() if self.unet.is_gradient_checkpointing else fast_convolutions(noisy):
            return self.unet(noisy.contiguous(memory_format=torch.channels_last), times).sample

    def prediction_type(self) -> str:
        """Return what the UNet predicts, if it is a kind that leftmod has formulas for."""
        kind = self.scheduler.config.get("prediction_type", "epsilon")
        if kind not in _PREDICTIONS:
            raise ValueError(
                f"The scheduler's prediction_type is {kind!r}. "
                f"The recipes and the spectral sampler take {', '.join(_PREDICTIONS)}."
            )
        return kind

    def sampler(self) -> Any:
        """Return a fresh copy of the scheduler, or DDIM in place of one that does not suit."""
        config, name = self.scheduler.config, type(self.scheduler).__name__
        # diffusers' pixel pipelines run no other scheduler that is free of noise.
        runs = self.autoencoder is not None or name == "DPMSolverMultistepScheduler"
        if not runs or _NOISY.search(f"{name} {config.get('algorithm_type')}"):
            return optional("diffusers").DDIMScheduler.from_config(config)
        return copy.deepcopy(self.scheduler)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Images [batch, 3, h, w] in [-1, 1] -> what the UNet learns to denoise."""
        if (self.autoencoder or self.unet).config.in_channels == 1:
            images = images.mean(1, keepdim=True)
        if self.autoencoder is None:
            return images
        with fast_convolutions(images):
            encoded = self.autoencoder.encode(images)
        latents = encoded.latents if "latents" in encoded else encoded.latent_dist.mode()
        return latents * self.autoencoder.config.scaling_factor

    def resolution_of(self, layer: str) -> int:
        """Return the side of the grid that a layer of the UNet works on, times the zoom."""
        last = len(self.unet.down_blocks) - 1
        match layer.split("."):
            case ["down_blocks", index, *_]:
                halvings = int(index)
            case ["up_blocks", index, *_]:
                halvings = last - int(index)
            case ["conv_in" | "conv_out", *_]:
                halvings = 0
            case _:
                halvings = last
        return self.zoom * self.latent_shape[1] >> halvings


def zoom_of(autoencoder: Any) -> int:
    """Return how many pixels a side one latent stands for."""
    return 1 << len(autoencoder.config.block_out_channels) - 1
