"""Finding a picture among a GAN's styles, or noising it, so that each task can redraw it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from leftmod.adapters import use_adapter
from leftmod.backbones import backbone_of
from leftmod.images import read_images, to_float
from leftmod.inference.placement import placed
from leftmod.inference.sampling import PromptOptions, generate_batches
from leftmod.inference.view import GeneratorView
from leftmod.jobs.inversion import Distance, Search, likeness
from leftmod.models.text_to_image import TextToImage
from leftmod.settings import PROJECTION_STEPS, SAMPLING_STEPS, STRENGTH, TEXT_STRENGTH
from leftmod.utils.modes import evaluating
from leftmod.utils.origin import base_name

PERCEPTUAL_FROM = 128  # Pixels a side.
LEAST_LIKENESS, IF_STRANGE = 0.35, 0.25  # More is asked of a picture that is far from all samples.


class UnlikeBaseError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason} To see the result anyway, pass --force (force=True in Python).")
        self.reason = reason


@dataclass
class Projection:
    """A picture as a latent, with offsets from that latent's styles and inner features.

    Tasks adapt the mapping network too. So the latent goes through the active one, and the offsets
    stay as they are.

    Attributes:
        picture: The picture, as [3, h, w] in [-1, 1].
        z: The latent, as [1, z_dim].
        delta_w: The offset for each layer's style, as [1, slots, w_dim].
        placement: How the base's image is mirrored, turned, zoomed and shifted, as [1, 5].
        offsets: What is added to some feature maps, by their place in the synthesis network.
        likeness: The correlation of the picture's edges with those that its styles alone draw.

    Examples:
        >>> leftmod.project(generator, "me.png").picture.shape
        torch.Size([3, 64, 64])
    """

    picture: Tensor
    z: Tensor
    delta_w: Tensor
    placement: Tensor
    offsets: dict[int, Tensor] = field(default_factory=dict)
    likeness: float = 1.0

    @torch.no_grad()
    def draw(self, generator: nn.Module) -> Tensor:
        """Redraw the picture under the active task or blend.

        Args:
            generator: The generator that the picture was projected into.

        Returns:
            An image [3, h, w] in [-1, 1], on the CPU.
        """
        view = GeneratorView(generator)
        with evaluating(generator):
            w = view.styles(self.z.to(view.weight))[:, None] + self.delta_w.to(view.weight)
            image = view.draw(w, offsets={n: x.to(w) for n, x in self.offsets.items()})
        return placed(image.cpu(), self.placement)[0].clamp(-1, 1)


@dataclass
class Noised:
    """A picture that a diffusion model redraws, from part of the way into its noise."""

    picture: Tensor
    seed: int
    options: dict[str, Any]

    def draw(self, generator: nn.Module) -> Tensor:
        """Return the picture [3, h, w] under the active task or blend, as `Projection` does."""
        (images,) = generate_batches(generator, [self.seed], picture=self.picture, **self.options)
        return images[0]


def project(
    generator: nn.Module,
    picture: str | Path | Tensor,
    *,
    steps: int | None = None,
    perceptual: bool | None = None,
    seed: int = 0,
    strength: float | None = None,
    force: bool = False,
    **text: Unpack[PromptOptions],
) -> Projection | Noised:
    """Prepare a picture, so that any task can redraw it.

    For a GAN, a search finds where its subject lies, then its styles, and then offsets to inner
    features for the rest. A diffusion model redraws it by image-to-image.

    Args:
        generator: A GAN, whose base the search uses, or a diffusion model.
        picture: A file, or an image [3, h, w] in [-1, 1] of the size that the base draws.
        steps: The number of optimisation steps, by default 150, or of sampling steps.
        perceptual: Whether to add LPIPS to the distance in pixels, which downloads VGG-16. It is
            the default from 128 px up, where pixels alone would give a blur.
        seed: The seed of the search, or of the noise.
        strength: For a diffusion model, how far it may depart from the picture, up to 1. It is 0.3
            by default, or 0.5 for a text-to-image model.
        force: Whether to go on with a picture that is unlike all that a GAN draws.
        **text: As in `generate`.

    Returns:
        What `draw`s the picture: for a GAN, the styles that were found.

    Raises:
        ValueError: The base cannot draw the picture, or an argument does not suit the base.

    Examples:
        >>> restyled = leftmod.project(generator, "me.png").draw(generator)
    """
    view = GeneratorView(generator)
    gan = backbone_of(view.model).adversarial
    others = {"strength": strength, **text} if gan else {"perceptual": perceptual}
    if given := [name.replace("_", "-") for name, value in others.items() if value is not None]:
        raise ValueError(f"A {type(view.model).__name__} takes no --{given[0]}. Leave it out.")
    steps = (PROJECTION_STEPS if gan else SAMPLING_STEPS) if steps is None else steps
    if steps < 1:
        raise ValueError(f"The steps must be 1 or more, not {steps}.")
    if not isinstance(picture, Tensor):
        picture = to_float(read_images([Path(picture).expanduser()], view.size))[0]
    if picture.shape != (3, *view.size) or not picture.is_floating_point():
        raise ValueError(
            f"Pass a file, or a float image of the shape {[3, *view.size]} in [-1, 1]."
        )
    if not gan:
        if strength is None:
            usual = TEXT_STRENGTH if isinstance(view.model, TextToImage) else STRENGTH
            strength = max(usual, 1 / steps)
        if not 1 <= steps * strength <= steps:
            raise ValueError(f"The strength must be from {1 / steps:.3g} to 1, not {strength}.")
        return Noised(picture, seed, {"steps": steps, "strength": strength, **text})
    perceptual = max(view.size) >= PERCEPTUAL_FROM if perceptual is None else perceptual
    with use_adapter(generator, None), evaluating(generator), torch.enable_grad():
        distance = Distance(picture.to(view.weight.device)[None], perceptual)
        search = Search(view, distance, steps, torch.Generator().manual_seed(seed))
        search.start()
        search.explore()
        delta_w = search.fit_styles()
        found = Projection(picture, search.z.cpu(), delta_w.cpu(), search.placement.cpu())
        found.likeness = likeness(found.draw(generator), picture.cpu())
        least = LEAST_LIKENESS + IF_STRANGE * search.is_strange
        if found.likeness < least and not force:
            raise UnlikeBaseError(
                f"The base {base_name(generator)} cannot draw this picture: the nearest that it "
                f"comes has a likeness of {found.likeness:.2f}, and {least:.2f} is needed. "
                "Use a picture of its own kind of subject, cropped roughly as its samples are."
            )
        found.offsets = {n: x.cpu() for n, x in search.fit_features(search.w + delta_w).items()}
    return found
