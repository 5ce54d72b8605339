"""A text-to-image pipeline of diffusers, which is called as a GAN is. It does its own sampling."""

import copy
import inspect
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leftmod.adapters import adapted_tensors
from leftmod.settings import SAMPLING_STEPS
from leftmod.utils.devices import computing_in
from leftmod.utils.extras import optional
from leftmod.utils.seeding import diffusers_noise


class Family(NamedTuple):
    image_to_image: str  # The class of that pipeline.
    denoiser: str


FAMILIES = {
    "StableDiffusionPipeline": Family("StableDiffusionImg2ImgPipeline", "unet"),
    "StableDiffusionXLPipeline": Family("StableDiffusionXLImg2ImgPipeline", "unet"),
    "StableDiffusion3Pipeline": Family("StableDiffusion3Img2ImgPipeline", "transformer"),
}
# What `encode_prompt` returns, in order. Stable Diffusion 1 and 2 have only the first two.
_EMBEDDINGS = ("prompt", "negative_prompt", "pooled_prompt", "negative_pooled_prompt")
Embeddings = dict[str, Tensor]


class TextToImage(nn.Module):
    """It shares the parts of `pipeline`. Only the denoiser, a UNet or a transformer, is adapted.

    Attributes:
        prompt: What it draws when it is given none. By default that is a task's training prompt.
        captions: For training, each shot's prompt.
    """

    adapted_part, takes_seeds, least_batch, seeded_noise = "denoiser", True, 1, None

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        self.kind = type(pipeline).__name__
        self.role, parts = FAMILIES[self.kind].denoiser, dict(pipeline.components)
        self.denoiser: Any = parts.pop(self.role)
        self.vae: Any = parts.pop("vae")
        self.scheduler: Any = parts.pop("scheduler")
        self.networks = nn.ModuleDict({n: m for n, m in parts.items() if isinstance(m, nn.Module)})
        self.others = {name: None if name in self.networks else x for name, x in parts.items()}
        self.others |= {name: x for name, x in pipeline.config.items() if isinstance(x, bool)}
        self.others["requires_safety_checker"] = (
            False  # It has been warned of once, if it has none.
        )
        side, channels = self.denoiser.config.sample_size, self.denoiser.config.in_channels
        if channels != self.vae.config.latent_channels or not isinstance(side, int):
            raise ValueError(
                f"This {self.kind} takes more than square latents, as for inpainting. "
                "Call leftmod.wrap on it, and use your own loop."
            )
        self.latent_shape, self.z_dim = (channels, side, side), channels * side * side
        self.resolution = side * pipeline.vae_scale_factor
        self.prompt: str | None = None
        self.captions: Sequence[str] = ()
        self.remembered: dict[tuple[str, str | None], Embeddings] = {}

    def pipeline(self, from_picture: bool = False) -> Any:
        """Return a new pipeline of the parts. A call changes its state, so none is shared."""
        name = FAMILIES[self.kind].image_to_image if from_picture else self.kind
        kind, own = getattr(optional("diffusers"), name), {self.role: self.denoiser}
        parts = self.others | dict(self.networks) | own
        parts |= {"vae": self.vae, "scheduler": copy.deepcopy(self.scheduler)}
        taken = inspect.signature(kind.__init__).parameters
        pipeline = kind(**{name: part for name, part in parts.items() if name in taken})
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def forward(
        self,
        z: Tensor,
        prompt: str | None = None,
        negative_prompt: str | None = None,
        guidance: float | None = None,
        steps: int = SAMPLING_STEPS,
        seeds: Sequence[int] | None = None,
        picture: Tensor | None = None,
        strength: float = 1.0,
    ) -> Tensor:
        """Noise [batch, z_dim] -> images in [-1, 1].

        With `seeds`, all noise follows from those, and not from `z`. With a `picture` [3, h, w],
        it draws from that, noised by `strength`.
        """
        if guidance is not None and not math.isfinite(guidance):
            raise ValueError(f"The guidance must be a number, such as 7, not {guidance}.")
        embedded = self.embed(self.default_prompt() if prompt is None else prompt, negative_prompt)
        options: dict[str, Any] = {
            f"{name}_embeds": x.to(z.device).repeat_interleave(len(z), 0)
            for name, x in embedded.items()
        }
        options |= {} if guidance is None else {"guidance_scale": guidance}
        if seeds is None:
            options["latents"] = z.reshape(-1, *self.latent_shape)
        else:
            options["generator"] = [torch.Generator().manual_seed(seed) for seed in seeds]
        if picture is not None:
            options |= {"image": (picture.expand(len(z), -1, -1, -1) + 1) / 2, "strength": strength}
        with self.computing():
            pipeline = self.pipeline(from_picture=picture is not None)
            return 2 * pipeline(num_inference_steps=steps, output_type="pt", **options).images - 1

    def seeded_latents(self, seeds: Iterable[int]) -> Tensor:
        return diffusers_noise(seeds, self.z_dim)

    def computing(self) -> AbstractContextManager[Any]:
        """A denoiser that is kept in half precision must also compute in it."""
        dtype, device = self.denoiser.dtype, next(self.denoiser.parameters()).device
        return computing_in(dtype, device) if dtype.itemsize == 2 else nullcontext()

    def default_prompt(self) -> str:
        switches = [switch for *_, switch in adapted_tensors(self)]
        tasks = [each for switch in switches for each in switch.choice().modulators]
        entries = (*tasks, *(each for switch in switches for each in switch.tasks.values()))
        for prompt in (self.prompt, *(each.notes.training.get("prompt") for each in entries)):
            if isinstance(prompt, str):
                return prompt
        raise ValueError("This base draws from text. Pass a --prompt (prompt= in Python).")

    @torch.no_grad()
    def embed(self, prompt: str, negative: str | None = None) -> Embeddings:
        """Return a prompt's embeddings, each [1, ...], under the pipeline's names for them."""
        if (prompt, negative) in self.remembered:
            return self.remembered[prompt, negative]
        if self.remembered:
            raise ValueError(f"During training, only its own prompts can be drawn, not {prompt!r}.")
        pipeline = self.pipeline()
        taken = inspect.signature(pipeline.encode_prompt).parameters
        embedded = pipeline.encode_prompt(
            prompt,
            **{name: None for name in ("prompt_2", "prompt_3") if name in taken},
            device=pipeline._execution_device,
            num_images_per_prompt=1,
            do_classifier_free_guidance=True,
            negative_prompt=negative,
        )
        return dict(zip(_EMBEDDINGS, map(Tensor.float, embedded), strict=False))

    def keep_only(self, prompts: Iterable[str]) -> None:
        """Encode some prompts, and let the text encoders go."""
        self.remembered = {(prompt, None): self.embed(prompt) for prompt in dict.fromkeys(prompts)}
        for name in [name for name in self.networks if "encoder" in name]:
            del self.networks[name]

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Images [n, 3, h, w] in [-1, 1] -> [n, 2, c, h', w']: their latents' mean and spread."""
        config, found = self.vae.config, self.vae.encode(images.to(self.vae.dtype)).latent_dist
        shift, spread = (
            images.new_tensor(value).view(-1, 1, 1)
            for value in (
                config.get("latents_mean") or config.get("shift_factor") or 0,
                config.get("latents_std") or 1,
            )
        )
        return torch.stack([found.mean - shift, found.std], 1) * (config.scaling_factor / spread)

    def predict(self, noisy: Tensor, times: Tensor, embedded: Embeddings) -> Tensor:
        """Run the denoiser once."""
        options: dict[str, Any] = {"encoder_hidden_states": embedded["prompt"]}
        if self.role == "transformer":
            options["pooled_projections"] = embedded["pooled_prompt"]
        elif "pooled_prompt" in embedded:  # SDXL is told a picture's size, crop and wanted size.
            sizes = noisy.new_full((len(noisy), 6), self.resolution)
            sizes[:, 2:4] = 0
            options["added_cond_kwargs"] = {
                "text_embeds": embedded["pooled_prompt"],
                "time_ids": sizes,
            }
        with self.computing():
            return self.denoiser(noisy, timestep=times, **options).sample
