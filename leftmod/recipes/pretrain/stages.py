"""A pretraining run, as the stages that a backbone takes it through."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import TensorDataset

from leftmod.settings import PretrainSettings
from leftmod.training import Recipe, fit
from leftmod.training.checkpoint import saved_run


@dataclass
class Stages:
    settings: PretrainSettings
    images: Tensor  # uint8 [n, 3, size, size].
    traits: Tensor | None
    folder: Path
    overwrite: bool
    # Only what the next stage rests on, so that later stages can be run again with other settings.
    identity: dict[str, Any]
    extending: bool = False  # A finished base lies beside the folder, and only its run may go on.

    def rest_on(self, *names: str) -> None:
        """Add these settings to the identity, or all of them."""
        values = self.settings.identity()
        self.identity |= {name: values[name] for name in names or values}

    def refuse(self, *names: str, reason: str) -> None:
        """Raise if any of these settings was asked for."""
        if flags := " and ".join(f"--{name}" for name in names if getattr(self.settings, name)):
            raise ValueError(f"{reason}. Leave {flags} out.")

    def run(self, stage: str, recipe: Recipe, steps: int, *data: Tensor, factor: int = 1) -> None:
        """Train or resume one stage, with batches `factor` times as large as the settings say.

        The stage that rests on the setting `steps` goes on when that grows.
        """
        each = replace(self.settings, batch_size=self.settings.batch_size * factor)
        folder, last = self.folder / stage, "steps" in self.identity
        if self.extending and (not (saved := saved_run(folder)) or (last and saved.done >= steps)):
            raise FileExistsError(
                f"{self.folder.parent} holds a model. Choose another --out, pass --overwrite, "
                "or repeat its command with more --steps to train it further."
            )
        dataset, grows = TensorDataset(*data), last and not self.overwrite
        fit(recipe, dataset, steps, each, folder, self.identity, self.overwrite, extendable=grows)
        recipe.cpu()
