"""A pretraining run, as the stages that a backbone takes it through."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import TensorDataset

from leftmod.settings import PretrainSettings
from leftmod.training import Recipe, fit


@dataclass
class Stages:
    settings: PretrainSettings
    images: Tensor  # uint8 [n, 3, size, size].
    traits: Tensor | None
    folder: Path
    overwrite: bool
    # Only what the next stage rests on, so that later stages can be run again with other settings.
    identity: dict[str, Any]

    def rest_on(self, *names: str) -> None:
        """Add these settings to the identity, or all of them."""
        values = self.settings.identity()
        self.identity |= {name: values[name] for name in names or values}

    def run(self, stage: str, recipe: Recipe, steps: int, *data: Tensor, factor: int = 1) -> None:
        """Train or resume one stage, with batches `factor` times as large as the settings say."""
        each = replace(self.settings, batch_size=self.settings.batch_size * factor)
        folder = self.folder / stage
        fit(recipe, TensorDataset(*data), steps, each, folder, self.identity, self.overwrite)
        recipe.cpu()
