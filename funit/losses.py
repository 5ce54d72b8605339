"""The terms of the objectives. Each is a mean over images, so a batch can be split."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from funit.networks import Discriminator, Translator
from leftmod.recipes.pretrain.warm_up import pixel_loss
from leftmod.training import Losses

HUE_WEIGHT = 15


class Terms(NamedTuple):
    translator: Losses
    discriminator: Losses


def terms(
    translator: Translator,
    discriminator: Discriminator,
    content: Tensor,
    shots: Tensor,
    content_labels: Tensor,
    shot_labels: Tensor,
) -> Terms:
    """Translate each content image to the class of its shot. Every pass serves both players.

    The terms are those of the paper's equation 3: the adversarial loss (equation 4) in its hinge
    form, content reconstruction (5) and feature matching (6), beside an R1 penalty.
    """
    layout = translator.encode(content)
    codes = translator.class_encoder(torch.cat([shots, content]))
    drawn = translator.draw(torch.cat([layout, layout]), codes, content.shape[2:])
    translated, redrawn = drawn.chunk(2)

    shots = shots.detach().requires_grad_()
    real, fake = discriminator(shots, shot_labels), discriminator(translated, shot_labels)
    copy = discriminator(redrawn, content_labels)
    with torch.no_grad():
        original = discriminator(content, content_labels)
    (slopes,) = torch.autograd.grad(real.logits.mean((1, 2)).sum(), shots, create_graph=True)

    return Terms(
        translator={
            "adversarial": -(fake.logits.mean() + copy.logits.mean()) / 2,
            "image_reconstruction": F.l1_loss(redrawn, content),
            "feature_reconstruction": _feature_gap(copy.features, original.features),
            "feature_translation": _feature_gap(fake.features, real.features),
        },
        discriminator={
            "real": F.relu(1 - real.logits).mean(),
            "fake": F.relu(1 + fake.logits).mean(),
            "penalty": slopes.square().sum((1, 2, 3)).mean(),
        },
    )


def reconstruction_losses(drawn: Tensor, truth: Tensor) -> Losses:
    """Score against a true translation. Hue counts apart, or the errors at edges would drown it."""
    error = drawn - truth
    hue = (error - error.mean(1, keepdim=True)).square().mean()
    return {"pixels": pixel_loss(drawn, truth), "hue": HUE_WEIGHT * hue}


def _feature_gap(drawn: Tensor, real: Tensor) -> Tensor:
    return F.l1_loss(drawn.mean((2, 3)), real.detach().mean((2, 3)))
