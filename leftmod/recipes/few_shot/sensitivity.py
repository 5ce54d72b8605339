"""Learning rates from how much each layer moves the figure that a generator draws."""

import torch
from torch import Tensor
from torch.nn import functional as F

from leftmod.inference.view import GeneratorView
from leftmod.recipes.few_shot.structure import shrunk
from leftmod.utils import rng

MAX_RATE = 0.06
LINE_SPEED = 0.12  # How far a step of random signs may move the lines, whose own length is one.


def measured_rates(
    view: GeneratorView, layers: list[list[Tensor]], probes: int, batch_size: int
) -> list[float]:
    """Return Adam's rate for each layer's parameters.

    Adam moves every number by about its rate. So the L1 norm of a layer's gradient says how far it
    can move the image's lines on purpose, and the L2 norm how far it does by chance. Every layer
    gets the same budget for the first, up to `MAX_RATE`, and the sum of the second limits that.
    """
    if not layers:
        return []
    norms = torch.stack([_norms(view, layers, batch_size) for _ in range(probes)])
    purpose, chance = norms.square().mean(0).sqrt().clamp(min=1e-12).unbind(1)
    budgets = MAX_RATE * purpose.max() * torch.logspace(-8, 0, 400, device=purpose.device)
    choices = (budgets[:, None] / purpose).clamp(max=MAX_RATE)
    allowed = int(((choices * chance).norm(dim=1) <= LINE_SPEED).sum())
    return choices[max(0, allowed - 1)].tolist()


def _norms(view: GeneratorView, layers: list[list[Tensor]], count: int) -> Tensor:
    """Return [layers, 2]: the L1 and L2 norms of the lines' gradient along a random direction.

    The lines are the band-passed brightness, at unit length. Colour and contrast do not count, so
    a layer that only paints is insensitive, and one that places the eyes is not.
    """
    grey = shrunk(view.draw(view.styles(view.latents(count)))).mean(1, keepdim=True)
    lines = F.normalize((_blurred(grey, 3) - _blurred(grey, 11)).flatten(1), eps=1e-3)
    probe = (lines * rng.randn_like(lines)).sum() / count**0.5
    parameters = [parameter for layer in layers for parameter in layer]
    gradients = iter(torch.autograd.grad(probe, parameters, materialize_grads=True))
    joined = [torch.cat([next(gradients).flatten() for _ in layer]) for layer in layers]
    return torch.stack([torch.stack([each.norm(1), each.norm(2)]) for each in joined])


def _blurred(images: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(F.pad(images, (side // 2,) * 4, mode="replicate"), side, stride=1)
