"""The parts that adversarial recipes share. Images are [batch, 3, h, w] in [-1, 1]."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leftmod.inference.view import GeneratorView
from leftmod.training import Losses
from leftmod.utils import rng

R1_EVERY = 16
Logits = Callable[[Tensor], Tensor]  # A discriminator, from images to logits.


def adam(parameters: Iterable[Any], lr: float, lazy_every: int | None = None) -> torch.optim.Adam:
    """StyleGAN2's Adam, corrected for a regulariser that takes its own step every `lazy_every`."""
    ratio = lazy_every / (lazy_every + 1) if lazy_every else 1
    optimizer = torch.optim.Adam(parameters, lr, betas=(0.0, 0.99**ratio), fused=True)
    for group in optimizer.param_groups:
        group["lr"] *= ratio
    return optimizer


def generator_loss(fake_logits: Tensor) -> Tensor:
    return F.softplus(-fake_logits.float()).mean()


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return F.softplus(-real_logits.float()).mean() + F.softplus(fake_logits.float()).mean()


def both_losses(discriminator: Logits, real: Tensor, fake: Tensor) -> tuple[Losses, Losses]:
    """Return the discriminator's losses and the generator's, for `Step.play`."""
    fake_logits = discriminator(fake)
    return {"d": discriminator_loss(discriminator(real), fake_logits)}, {
        "g": generator_loss(fake_logits)
    }


def r1_weight(size: tuple[int, int], batch_size: int) -> float:
    """The rule of Karras et al. (2020), for images of this size."""
    return 0.0002 * (size[0] * size[1]) / batch_size


def r1_penalty(discriminator: Logits, real: Tensor) -> Tensor:
    """Half the squared gradient of each real image's mean logit (Mescheder et al., 2018)."""
    real = real.detach().requires_grad_()
    logits = discriminator(real).float().flatten(1).mean(1)
    (gradient,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
    return gradient.square().flatten(1).sum(1).mean() / 2


def mixed_styles(view: GeneratorView, count: int, probability: float) -> Tensor:
    """Return styles [count, slots, w_dim]. Some switch to another latent's at a random slot."""
    if (slots := view.slots) == 1:
        return view.styles(view.latents(count))[:, None]
    first, second = view.styles(view.latents(2 * count))[:, None].chunk(2)
    crossover = rng.randint(1, slots, (count, 1, 1), device=first.device)
    mixed = rng.rand(count, 1, 1, device=first.device) < probability
    late = torch.arange(slots, device=first.device)[:, None] >= crossover
    return torch.where(mixed & late, second, first)
