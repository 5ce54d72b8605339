"""Finding a picture among a GAN's styles, or noising it, so that each task can redraw it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import trange

from leftmod.adapters import use_adapter
from leftmod.backbones import backbone_of
from leftmod.images import read_images, to_float
from leftmod.inference.sampling import PromptOptions, generate_batches
from leftmod.inference.view import GeneratorView, style_axes
from leftmod.metrics.lpips import LPIPS
from leftmod.settings import PROJECTION_STEPS, SAMPLING_STEPS, STRENGTH
from leftmod.utils.devices import poolable
from leftmod.utils.modes import evaluating

STYLE_SAMPLES = 2048
STARTS = 6  # Followed for the first part of the search, after which the best goes on alone.
EXPLORING = 0.4
RATE, NOISE, PRIOR, SLOT_PRIOR = 0.1, 0.3, 0.01, 0.05
PERCEPTUAL_FROM, COMPARED_AT = 128, 256  # Pixels a side.
Distance = Callable[[Tensor], Tensor]


@dataclass
class Projection:
    """A picture as a latent, and an offset from that latent's style.

    Tasks adapt the mapping network too. So the latent goes through the active one, and the offset
    stays as it is.

    Attributes:
        picture: The picture, as [3, h, w] in [-1, 1].
        z: The latent, as [1, z_dim].
        delta_w: The offset for each layer's style, as [1, slots, w_dim].

    Examples:
        >>> leftmod.project(generator, "me.png").picture.shape
        torch.Size([3, 64, 64])
    """

    picture: Tensor
    z: Tensor
    delta_w: Tensor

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
            return view.draw(w)[0].float().clamp(-1, 1).cpu()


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
    **text: Unpack[PromptOptions],
) -> Projection | Noised:
    """Prepare a picture, so that any task can redraw it.

    It is inverted into a GAN's W+ space. A diffusion model redraws it by image-to-image.

    Args:
        generator: A GAN, whose base the search uses, or a diffusion model.
        picture: A file, or an image [3, h, w] in [-1, 1] of the size that the base draws.
        steps: The number of optimisation steps, by default 200, or of sampling steps.
        perceptual: Whether to add LPIPS to the distance in pixels, which downloads VGG-16. It is
            the default from 128 px up, where pixels alone would give a blur.
        seed: The seed of the search, or of the noise.
        strength: For a diffusion model, how far it may depart from the picture, up to 1. It is 0.5
            by default.
        **text: As in `generate`.

    Returns:
        What `draw`s the picture: for a GAN, the styles that were found.

    Raises:
        ValueError: The picture cannot be used, or an argument does not suit the base.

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
        if not 1 <= steps * (strength := STRENGTH if strength is None else strength) <= steps:
            raise ValueError(f"The strength must be from {1 / steps:.3g} to 1, not {strength}.")
        return Noised(picture, seed, {"steps": steps, "strength": strength, **text})
    perceptual = max(view.size) >= PERCEPTUAL_FROM if perceptual is None else perceptual
    with use_adapter(generator, None), evaluating(generator), torch.enable_grad():
        distance = _distance_to(picture.to(view.weight.device)[None], perceptual)
        z, delta_w = _search(view, distance, steps, torch.Generator().manual_seed(seed))
    return Projection(picture, z.cpu(), delta_w.cpu())


def _search(
    view: GeneratorView, distance: Distance, steps: int, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Descend from the nearest samples, along axes on which the base's styles have unit spread."""
    with torch.no_grad():
        z = torch.randn(STYLE_SAMPLES, view.z_dim, generator=rng).to(view.weight)
        w = view.styles(z)
        tried = torch.cat([distance(view.draw(each)) for each in w[: STARTS + 2 * steps].split(8)])
        best, axes = tried.argsort()[:STARTS], style_axes(w).to(w)
    z, w = z[best], w[best, None]
    shared = torch.zeros_like(w, requires_grad=True)
    per_slot = w.new_zeros(1, view.slots, w.shape[2], requires_grad=True)
    optimizer = torch.optim.Adam([shared, per_slot], RATE, betas=(0.9, 0.99))
    followed = torch.arange(len(w))
    for index in trange(steps, desc="projecting", unit="step", disable=None, leave=False):
        progress = index / steps
        optimizer.param_groups[0]["lr"] = RATE * min(1, 3 * (1 - progress))
        moves = shared[followed] + (per_slot if len(followed) == 1 else 0)
        noise = torch.randn(len(moves), 1, w.shape[2], generator=rng).to(w)
        shaken = moves + NOISE * max(0, 1 - progress / EXPLORING) ** 2 * noise
        styles = (w[followed] + shaken @ axes).expand(-1, view.slots, -1)
        losses = distance(view.draw(styles)) + PRIOR * shared[followed].square().mean((1, 2))
        optimizer.zero_grad()
        (losses.sum() + SLOT_PRIOR * per_slot.square().mean()).backward(inputs=[shared, per_slot])
        optimizer.step()
        if index + 1 >= EXPLORING * steps:
            followed = followed[int(losses.argmin()), None]
    return z[followed], ((shared[followed] + per_slot) @ axes).detach()


def _distance_to(target: Tensor, perceptual: bool) -> Distance:
    """Return the distance of each image in a batch, in pixels at three scales and perhaps LPIPS."""
    size = (min(COMPARED_AT, target.shape[2]), min(COMPARED_AT, target.shape[3]))
    target = F.adaptive_avg_pool2d(target.float(), size)
    lpips = LPIPS().to(target.device) if perceptual else None
    embedded = lpips(target) if lpips else None

    def distance(images: Tensor) -> Tensor:
        images = F.adaptive_avg_pool2d(poolable(images.float()), size)
        gaps = (
            F.avg_pool2d(poolable(images - target), scale, ceil_mode=True) for scale in (1, 2, 4)
        )
        total = torch.stack([gap.abs().mean((1, 2, 3)) for gap in gaps]).mean(0)
        return total + (lpips(images) - embedded).square().sum(1) if lpips else total

    return distance
