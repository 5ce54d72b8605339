"""A head start for pretraining, on images whose traits (hair, expression...) are known.

Each trait's value has a learned style. The synthesis network learns to draw an image from the sum
of its traits' styles, and then the mapping learns to give that sum anywhere in the traits' latent
cells. Both are regressions, which need far fewer images than the adversarial game does.
The discriminator learns to name the traits, since it would learn little from such good fakes.
"""

import re
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.images import to_float
from leftmod.inference.view import GeneratorView
from leftmod.models.pixels import to_native
from leftmod.models.stylegan2.discriminator import Discriminator
from leftmod.models.stylegan2.layers import Dense
from leftmod.models.stylegan2.styled import StyledGenerator
from leftmod.recipes.pretrain.cells import Cells
from leftmod.training import Losses, Recipe, Step
from leftmod.training.muon import Muon
from leftmod.training.schedules import trapezoid
from leftmod.utils import rng


def pixel_loss(drawn: Tensor, real: Tensor) -> Tensor:
    return F.smooth_l1_loss(drawn, real, beta=0.1)


class SynthesisWarmUp(Recipe):
    """Batches are uint8 images and their traits."""

    def __init__(self, generator: StyledGenerator, traits: Tensor) -> None:
        super().__init__()
        self.synthesis = synthesis = generator.synthesis
        self.view, self.traits = GeneratorView(generator), traits
        styles = rng.randn(int(traits.max()) + 1, generator.config.w_dim) / traits.shape[1] ** 0.5
        self.styles = nn.Parameter(styles)
        for name, parameter in synthesis.to_rgbs.named_parameters():
            if "affine" not in name:
                parameter.data.mul_(0.1)  # Start from a blank picture, not from noise.
        inner = {
            parameter: None
            for name, parameter in synthesis.named_parameters()
            if name.endswith("weight") and not re.search("affine|to_rgbs|norm", name)
        }
        others = [p for p in self.parameters() if p not in inner]
        self.optimizers = [
            Muon(inner, lr=0.04, decay=0.1),
            torch.optim.AdamW(others, lr=0.012, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
        ]

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.losses(*batch), *self.optimizers)

    def losses(self, images: Tensor, traits: Tensor) -> Losses:
        # Near a cell's edge the mapping will blend two values. Learn to draw the stronger one.
        others = self.traits[rng.randint(len(self.traits), (len(traits),))].to(traits.device)
        blend = 0.4 * rng.rand(*traits.shape, 1, device=traits.device) ** 6
        w = self.styles[traits].lerp(self.styles[others], blend).sum(1)
        w = w + 0.05 * rng.randn_like(w)
        return {"pixels": pixel_loss(self.view.draw(w), to_float(images))}

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.01, decay=0.8)

    def samples(self) -> dict[str, Tensor]:
        w = self.styles[self.traits[:60].to(self.styles.device)].sum(1)
        return {"the first images, redrawn from their traits": self.view.draw(w)}


class MappingWarmUp(Recipe):
    """Batches are traits. `styles` are those that the synthesis network has learned to draw."""

    styles: Tensor
    offset: Tensor
    preview: Tensor

    def __init__(
        self, generator: StyledGenerator, cells: Cells, styles: Tensor, traits: Tensor
    ) -> None:
        super().__init__()
        self.generator, self.cells = generator, cells
        first, *layers = cast(Iterable[Any], generator.mapping.layers)
        with torch.no_grad():
            # The mapping ends in a leaky ReLU. Shift the styles to where that is linear, and let
            # the affines take the shift off again.
            spread, mean = torch.std_mean(F.embedding_bag(traits, styles, mode="sum"), dim=0)
            offset = 2.5 * spread - mean
            for layer in generator.synthesis.modules():
                if affine := getattr(layer, "affine", None):
                    affine.bias -= affine.gain * affine.weight @ offset
            layers[-1].weight.mul_(0.2)
            layers[-1].bias.copy_(2.5 * spread / layers[-1].bias_gain)
            # Each unit of the first layer bends on one axis, as the cells' edges do, and stays so.
            units = torch.arange(len(first.weight))
            first.weight.zero_()
            first.weight[units, units % cells.axes] = 4 / first.gain * rng.randn(len(units)).sign()
            rng.normal_(first.bias, std=1.5 / first.bias_gain)
        self.register_buffer("styles", styles)
        self.register_buffer("offset", offset)
        self.register_buffer("preview", rng.randn(60, generator.z_dim))
        # The mapping stores its numbers 100 times larger, so its steps are too.
        biases = [layer.bias for layer in (first, *layers)]
        self.optimizers = [
            Muon([layer.weight for layer in layers], lr=4.0),
            torch.optim.Adam(biases, lr=1.0, betas=(0.9, 0.99), fused=True),
        ]

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.losses(*batch), *self.optimizers)

    def losses(self, traits: Tensor) -> Losses:
        wanted = F.embedding_bag(traits, self.styles, mode="sum") + self.offset
        errors = (self.generator.mapping(self.cells(traits)) - wanted).square().mean(1)
        # The root makes one side's style, and not a blend, the best answer at a cell's edge.
        return {"squared": errors.mean(), "root": errors.sqrt().mean() / 2}

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.01, decay=0.8)

    def samples(self) -> dict[str, Tensor]:
        return {"samples": GeneratorView(self.generator).images(self.preview)}


class DiscriminatorWarmUp(Recipe):
    """Batches are uint8 images and their traits, which have `values` values in all."""

    def __init__(self, discriminator: Discriminator, values: int) -> None:
        super().__init__()
        self.discriminator = discriminator
        self.head = Dense(16 * discriminator.config.widths[0], values)
        named = discriminator.named_parameters()
        trained = [p for name, p in named if name.startswith(("from_", "blocks."))]
        trained += self.head.parameters()
        self.optimizers = [
            Muon([p for p in trained if p.ndim > 1], lr=0.03, decay=0.1),
            torch.optim.Adam([p for p in trained if p.ndim == 1], lr=0.005, fused=True),
        ]

    def step(self, step: Step) -> None:
        step.descend(lambda batch: self.losses(*batch), *self.optimizers)

    def losses(self, images: Tensor, traits: Tensor) -> Losses:
        *_, last = self.discriminator.features(to_native(self.discriminator, to_float(images)))
        return {"traits": -self.head(last.flatten(1)).log_softmax(1).gather(1, traits).mean()}

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=0.01, decay=0.8)
