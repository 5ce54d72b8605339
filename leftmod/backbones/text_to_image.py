"""Stable Diffusion 1, 2, XL and 3, through diffusers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from leftmod.adapters import shared_copy, unwrap
from leftmod.backbones.base import Backbone, Writer
from leftmod.formats.captions import read_captions
from leftmod.formats.source import Source
from leftmod.formats.text_to_image import family_of, read_text_to_image, write_text_to_image
from leftmod.models.text_to_image import TextToImage
from leftmod.settings import DIFFUSION_STEPS, TrainSettings
from leftmod.utils.devices import best_device, fastest_dtype

if TYPE_CHECKING:
    from leftmod.recipes.few_shot.base import FewShot
    from leftmod.recipes.pretrain.stages import Stages

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StableDiffusion(Backbone):
    generator_type, adversarial, steps = TextToImage, False, DIFFUSION_STEPS
    writers: ClassVar[Mapping[str, Writer]] = {"diffusers": write_text_to_image}

    def recognises(self, source: Source) -> bool:
        return family_of(source) is not None

    def read_generator(self, source: Source) -> TextToImage:
        return read_text_to_image(source)

    def save(self, out: Path, generator: TextToImage, *_: Any, **__: Any) -> None:
        write_text_to_image(generator, out)

    def student(
        self, generator: TextToImage, pictures: Sequence[Path], settings: TrainSettings
    ) -> TextToImage:
        """It shares the base's memory, and has its prompts' embeddings in place of the encoders."""
        student = unwrap(shared_copy(generator)).eval().requires_grad_(False)
        student.captions = read_captions(pictures, settings.prompt)
        student.prompt = student.captions[0] if settings.prompt is None else settings.prompt
        student.keep_only([student.prompt, *student.captions, *(settings.prior_prompt or ())])
        student.vae.float()
        if settings.base_precision == "fp8":
            dtype = fastest_dtype(best_device())
            torch.nn.Module.to(student.denoiser, dtype)
            student.denoiser.enable_layerwise_casting(torch.float8_e4m3fn, dtype)
        elif settings.base_precision:
            torch.nn.Module.to(student.denoiser, _HALVES[settings.base_precision])
        if settings.gradient_checkpointing:
            student.denoiser.enable_gradient_checkpointing()
        return student

    def recipe(
        self, generator: TextToImage, discriminator: None, shots: Tensor, settings: TrainSettings
    ) -> FewShot:
        from leftmod.recipes.text_to_image import DreamBooth

        return DreamBooth(generator, shots, settings)

    def pretrain(self, generator: Any, discriminator: Any, stages: Stages) -> None:
        raise ValueError("pretrain has no captions, so it cannot go on from this base.")
