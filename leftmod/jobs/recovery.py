"""Migrating a checkpoint of release 0.1's default GAN recipe, which no recipe can resume."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from leftmod.adapters import unwrap, wrap
from leftmod.settings import LEFT_SETTINGS
from leftmod.store.adapter import save_adapter
from leftmod.training.checkpoint import FILE_NAME, read_checkpoint
from leftmod.utils.seeding import seeded

logger = logging.getLogger("leftmod")


def recover_adapter(folder: Path, generator: nn.Module, base: Mapping[str, str]) -> None:
    """Move such a checkpoint out of a run's way, and store its adapter beside it.

    `base` is the part of a run's identity that names the generator's base. The adapter is the
    checkpoint's moving average, as the run would have stored it.
    """
    try:
        state = read_checkpoint(path) if (path := folder / FILE_NAME).exists() else None
    except ValueError:  # Restoring will report it.
        return
    if not (
        state and "twins.styles" in state["tensors"] and base.items() <= state["identity"].items()
    ):
        return
    design = {name: state["identity"][name] for name in LEFT_SETTINGS}
    with seeded(0, shared=False):
        model = wrap(unwrap(copy.deepcopy(generator)), **design)
    for index, factor in enumerate(p for p in model.parameters() if p.requires_grad):
        factor.detach().copy_(state["tensors"][f"average.{index}"])
    kept = save_adapter(model, folder / "recovered", overwrite=True)
    path.replace(kept / FILE_NAME)
    logger.warning(
        "%s held %d steps of an earlier default recipe. Their adapter is now in %s, "
        "and training starts afresh.",
        folder,
        state["steps_done"],
        kept,
    )
