"""The terms of the objectives. Each is a mean over images, so a batch can be split."""

from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from funit.networks import Discriminator, Translator
from funit.networks.compact import CELLS, FrozenClassEncoder, PoseEncoder, resized
from leftmod.recipes.pretrain.warm_up import pixel_loss
from leftmod.training import Losses
from leftmod.utils import rng
from leftmod.utils.devices import poolable

HUE_WEIGHT = 15
FEATURE_WEIGHT, RATE_WEIGHT, LEAK_WEIGHT = 0.1, 0.005, 0.01
WITHOUT_DETAIL, SURPRISE_SCALE = 0.25, 5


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
    translated, redrawn = translator.draw(
        torch.cat([layout, layout]), codes, content.shape[2:]
    ).chunk(2)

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


def bottleneck_losses(translator: Translator, images: Tensor) -> Losses:
    """Redraw a batch whose two halves are classmates, each under the other's class code.

    The pose is a variational bottleneck, as in Bouchacourt et al. (2018). Some images get no
    detail, and their errors teach the encoder where detail is needed.
    """
    encoder, classes = translator.content_encoder, translator.class_encoder
    assert isinstance(encoder, PoseEncoder) and isinstance(classes, FrozenClassEncoder)
    images, half = resized(images, (encoder.grid.side,) * 2), len(images) // 2
    with torch.no_grad():
        maps = [*classes.network.stages(images)]
    mean, log_variance = encoder.pose(images)
    pose = mean + (log_variance / 2).exp() * rng.randn_like(mean)
    bare = (rng.rand(len(images), device=images.device) < WITHOUT_DETAIL).float()
    detail = encoder.detail(_retoned(images), mean) * (1 - bare)[:, None, None, None]
    drawn = translator.decoder(encoder.packed(pose, detail), classes.codes(maps).roll(half, 0))

    error = poolable(drawn - images)
    lines = error - F.avg_pool2d(error, 5, 1, 2)
    pairs = zip(islice(classes.network.stages(drawn), 2), maps, strict=False)
    features = torch.stack([F.l1_loss(a.float(), b.float()) / b.abs().mean() for a, b in pairs])
    surprise = F.adaptive_avg_pool2d(error.detach().square().mean(1), CELLS).flatten(1)
    misjudged = (encoder.surprise(mean.detach()) - SURPRISE_SCALE * surprise).square().mean(1)
    return {
        "pixels": 0.3 * error.abs().mean() + 0.7 * error.square().mean() + lines.square().mean(),
        "features": FEATURE_WEIGHT * features.sum(),
        "rate": RATE_WEIGHT * (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2,
        # This estimates the squared mean pose of a class, which is 0 if poses tell nothing of it.
        "leak": LEAK_WEIGHT * (mean[:half] * mean[half:]).mean(),
        "surprise": (bare * misjudged).mean() / WITHOUT_DETAIL,
    }


def _retoned(images: Tensor) -> Tensor:
    """Change each image's gamma and gain, so that its detail cannot be trusted for its colours."""
    gamma, gain = (
        draw(len(images), 1, 1, 1, device=images.device) for draw in (rng.randn, rng.rand)
    )
    grey = (images.mean(1, keepdim=True) + 1) / 2 + 1e-3
    return 2 * grey ** (gamma / 2).exp() * (0.6 + 0.7 * gain) - 1


def reconstruction_losses(drawn: Tensor, truth: Tensor) -> Losses:
    """Score against a true translation. Hue counts apart, or the errors at edges would drown it."""
    error = drawn - truth
    hue = (error - error.mean(1, keepdim=True)).square().mean()
    return {"pixels": pixel_loss(drawn, truth), "hue": HUE_WEIGHT * hue}


def _feature_gap(drawn: Tensor, real: Tensor) -> Tensor:
    return F.l1_loss(drawn.mean((2, 3)), real.detach().mean((2, 3)))
