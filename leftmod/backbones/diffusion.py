"""Unconditional diffusion models, on pixels or on an autoencoder's latents, through diffusers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from leftmod.backbones.base import Backbone, Writer
from leftmod.formats import pipelines
from leftmod.formats.pipelines import write_pipeline
from leftmod.formats.resolve import open_network
from leftmod.formats.source import Source
from leftmod.models.diffusion import Diffusion, zoom_of
from leftmod.settings import DEFAULT_AUTOENCODER, DIFFUSION_STEPS, PretrainSettings, TrainSettings
from leftmod.utils.extras import optional

if TYPE_CHECKING:
    from leftmod.recipes.few_shot.base import FewShot
    from leftmod.recipes.pretrain.stages import Stages


class PixelDiffusion(Backbone):
    generator_type, adversarial, steps = Diffusion, False, DIFFUSION_STEPS
    writers: ClassVar[Mapping[str, Writer]] = {"diffusers": write_pipeline}
    latent = False

    def owns(self, generator: nn.Module) -> bool:
        return super().owns(generator) and (generator.autoencoder is not None) == self.latent

    def recognises(self, source: Source) -> bool:
        is_pipeline = (source.path / pipelines.INDEX_NAME).is_file()
        return is_pipeline and pipelines.is_latent(source) == self.latent

    def read_generator(self, source: Source) -> Diffusion:
        return pipelines.read_pipeline(source)

    def save(self, out: Path, generator: Diffusion, *_: Any, **__: Any) -> None:
        write_pipeline(generator, out)

    def recipe(
        self, generator: Diffusion, discriminator: None, shots: Tensor, settings: TrainSettings
    ) -> FewShot:
        from leftmod.recipes.diffusion import FewShotDenoising

        return FewShotDenoising(generator, shots, settings)

    def build(self, settings: PretrainSettings) -> tuple[Diffusion, None]:
        """A UNet that halves its grid down to 4x4, and attends from 8x8 down."""
        if settings.autoencoder and not self.latent:
            raise ValueError(f"{self.name} has no autoencoder. Pass --arch ldm, or leave it out.")
        diffusers = optional("diffusers")
        source = settings.autoencoder or DEFAULT_AUTOENCODER
        autoencoder = _autoencoder(source) if self.latent else None
        side = settings.size // (zoom_of(autoencoder) if autoencoder else 1)
        if side < 4:
            raise ValueError(f"Pass a --size of {4 * zoom_of(autoencoder)} or more for {source}.")
        # A latent stands for many pixels, so its grid is as wide as a GAN's of the same side.
        widths = settings.widths(settings.width, multiple=8)[: side.bit_length() - 2][::-1]
        kinds = ["Attn" if side >> level <= 8 else "" for level in range(len(widths))]
        channels = autoencoder.config.latent_channels if autoencoder else 3
        unet = diffusers.UNet2DModel(
            sample_size=side,
            in_channels=channels,
            out_channels=channels,
            block_out_channels=widths,
            down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
            up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
            layers_per_block=1,
            attention_head_dim=None,
            norm_num_groups=8,
        )
        scheduler = diffusers.DDIMScheduler(
            beta_schedule="squaredcos_cap_v2",
            prediction_type="v_prediction",
            timestep_spacing="trailing",
            clip_sample=not self.latent,
        )
        return Diffusion(unet, scheduler, autoencoder), None

    def pretrain(self, generator: Diffusion, discriminator: None, stages: Stages) -> None:
        from leftmod.recipes.diffusion import pretrain_diffusion

        pretrain_diffusion(generator, stages)


class LatentDiffusion(PixelDiffusion):
    latent = True


def _autoencoder(source: str) -> Any:
    missing = f"There is no autoencoder {source!r}. Pass --autoencoder a folder, or a repo."
    model, _ = open_network(source, pipelines.read_autoencoder, named={}, missing=missing)
    return model.requires_grad_(False)
