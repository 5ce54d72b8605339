"""Choosing the discriminator that a few-shot run starts from."""

import copy
import logging
from pathlib import Path

from torch import nn

from leftmod.adapters import bare
from leftmod.loading import discriminator_of, load_discriminator
from leftmod.models.foreign import ForeignDiscriminator
from leftmod.models.patches import Trunk
from leftmod.models.stylegan2 import Discriminator, DiscriminatorConfig, Generator
from leftmod.models.view import GeneratorView
from leftmod.origin import base_name

logger = logging.getLogger("leftmod")


def critic_for(view: GeneratorView, given: str | Path | nn.Module | None) -> Trunk:
    """Return a copy of the given discriminator, or else the base's own, or else a new one."""
    found = copy.deepcopy(bare(given)) if isinstance(given, nn.Module) else None
    if isinstance(given, str | Path):
        found = load_discriminator(given)
    elif given is None:
        found = discriminator_of(view.model)
    if found is None:
        logger.warning(
            "%s comes with no discriminator, so a new one stands in. "
            "If you have its own, pass it with --discriminator.",
            base_name(view.model),
        )
        return _new(view)

    critic = found.float().requires_grad_()
    if not isinstance(critic, Discriminator):
        critic = ForeignDiscriminator(critic, view.size, view.grey)
    if critic.size != view.size:
        raise ValueError(
            f"The discriminator takes {critic.size[0]} px, and the generator makes "
            f"{view.size[0]} px. Pass the discriminator that was trained with this base."
        )
    if not critic.map_shapes:
        logger.warning("The discriminator has no feature maps to judge, so a new one stands in.")
        return _new(view)
    return critic


def _new(view: GeneratorView) -> Discriminator:
    levels = max(2, (max(view.size) - 1).bit_length() - 1)
    widths = tuple(min(256, 16 << level) for level in reversed(range(levels)))
    if isinstance(view.model, Generator):
        widths = view.model.config.widths
    return Discriminator(DiscriminatorConfig(widths=widths))
