"""One way to call any generator, ours or a stranger's."""

import copy
import inspect
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from leftmod.adapters import bare, unwrap
from leftmod.models.pixels import to_standard
from leftmod.models.stylegan2.styled import Offsets, StyledGenerator
from leftmod.targets import find_targets
from leftmod.utils import rng
from leftmod.utils.modes import evaluating


class NotAGeneratorError(ValueError):
    pass


class GeneratorView:
    """Latents are flat, [n, z_dim], and images are unclipped RGB in the standard scale.

    A generator that has `latent_shape` and `resolution` is taken at its word. Any other is run once
    to find them. A generator with no mapping has its latents for styles, in one slot.
    """

    def __init__(self, generator: nn.Module) -> None:
        self.generator, self.model = generator, bare(generator)
        self.styled = self.model if isinstance(self.model, StyledGenerator) else None
        self.slots: int = self.styled.synthesis.slots if self.styled else 1
        self.classes = self.styled.classes if self.styled else 0
        shape, side = (getattr(self.model, name, None) for name in ("latent_shape", "resolution"))
        self.size: tuple[int, int]
        if shape and side:
            self.latent_shape, self.grey, self.sigmoid = tuple(shape), False, False
            self.size = (side, side) if isinstance(side, int) else side
        else:
            self.latent_shape, images = self._probe(shape)
            self.size, self.grey = (images.shape[2], images.shape[3]), images.shape[1] == 1
            self.sigmoid = _from_sigmoid(images) and not hasattr(self.model, "pixel_scale")
        self.z_dim = math.prod(self.latent_shape)

    @property
    def weight(self) -> Tensor:
        """A parameter, whose device and dtype the latents must have."""
        return next(self.model.parameters())

    def frozen_copy(self) -> "GeneratorView":
        """Return a view of a frozen copy of the generator, without its adapters."""
        return GeneratorView(unwrap(copy.deepcopy(self.model)).requires_grad_(False))

    def latents(self, count: int) -> Tensor:
        return rng.randn(count, self.z_dim, device=self.weight.device)

    def images(self, z: Tensor, **options: Any) -> Tensor:
        """Call the generator as its user would."""
        images = _first(self.generator(z.unflatten(1, self.latent_shape), **options))
        return to_standard(self.model, 2 * images - 1 if self.sigmoid else images)

    def require(self, option: str) -> None:
        parameters = inspect.signature(self.model.forward).parameters.values()
        if not any(each.name == option or each.kind is each.VAR_KEYWORD for each in parameters):
            raise ValueError(
                f"A {type(self.model).__name__} takes no {option.replace('_', ' ')}. Leave it out."
            )

    def styles(self, z: Tensor) -> Tensor:
        """Map latents to styles. With classes, a latent's first entry picks one, evenly."""
        if not self.styled:
            return z
        labels = (torch.special.ndtr(z[:, 0]) * self.classes).long().clamp(max=self.classes - 1)
        return self.styled.mapping(z, labels if self.classes else None)

    def draw(
        self, w: Tensor, features: list[Tensor] | None = None, offsets: Offsets = None
    ) -> Tensor:
        """Styles [n, w_dim] or [n, slots, w_dim] -> images. `offsets` are added to `features`."""
        if not self.styled:
            return self.images(w.flatten(1))
        return to_standard(self.styled, self.styled.synthesis(w, features, offsets=offsets))

    def mapping_parameters(self) -> dict[str, Tensor]:
        """Return the trainable parameters that turn latents into styles, by name."""
        named = self.styled.mapping.named_parameters() if self.styled else ()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def _probe(self, shape: tuple[int, ...] | None) -> tuple[tuple[int, ...], Tensor]:
        """Return the shape of a latent that the generator takes, and images that it gives."""
        if not shape:
            z_dim = getattr(self.model, "z_dim", None) or find_targets(self.model)[0].layout.inputs
        problems = []
        for each in [tuple(shape)] if shape else [(z_dim,), (z_dim, 1, 1)]:
            try:
                with torch.inference_mode(False), torch.enable_grad(), evaluating(self.model):
                    z = self.weight.new_zeros(2, *each, requires_grad=True)
                    images = _first(self.model(z.clone()))
            except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
                problems.append(f"latents {[2, *each]} raise {error!r}")
                continue
            result = list(getattr(images, "shape", ()))
            if len(result) == 4 and result[0] == 2 and result[1] in (1, 3):
                return each, images
            problems.append(f"latents {[2, *each]} give {result or type(images).__name__}")
        raise NotAGeneratorError(
            f"This {type(self.model).__name__} does not map latents to images [n, 1 or 3, h, w]: "
            f"{'; '.join(problems)}. Set its `z_dim` or `latent_shape`, or put it in a module "
            "whose forward takes the latents alone."
        )


def style_axes(w: Tensor) -> Tensor:
    """Return the principal axes of styles [n, w_dim] as rows, each as long as their spread."""
    variances, axes = torch.linalg.eigh(torch.atleast_2d(w.T.float().cov()).cpu().double())
    return (axes * variances.clamp(min=0).sqrt()).T.float().contiguous()


def _from_sigmoid(images: Tensor) -> bool:
    """Tell from their graph whether the last arithmetic on images was a sigmoid."""
    node = images.grad_fn
    while node and re.match("(Unsafe)?View|Reshape|Permute|Unsqueeze|Expand|Clone", node.name()):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output
