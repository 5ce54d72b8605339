"""A run's whole state in one file, which is replaced atomically."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.utils.serialization import config

from leftmod.training.average import MovingAverage
from leftmod.training.processes import from_main
from leftmod.training.recipe import Recipe
from leftmod.training.step import parameters_of
from leftmod.utils.files import raise_if_out_of_memory, remove_scratch, replacing

FORMAT = 1
FILE_NAME = "checkpoint.pt"
_AFRESH = "pass --overwrite to start afresh"


@dataclass
class Checkpoint:
    folder: Path
    identity: Mapping[str, Any]  # The settings and the data that the run must keep.
    recipe: Recipe
    average: MovingAverage
    scaler: GradScaler
    extendable: bool = False  # Whether the run may have been saved with other `steps`.

    def tensors(self) -> dict[str, Tensor]:
        """Return, by name, every tensor that training changes outside the optimisers."""
        changing = {*parameters_of(self.recipe.optimizers), *self.recipe.buffers()}
        state = self.recipe.state_dict(keep_vars=True).items()
        return {
            **{n: t.detach() for n, t in state if t in changing},
            **{f"average.{index}": value for index, value in enumerate(self.average.values)},
        }

    def save(self, steps_done: int) -> None:
        state = {
            "format": FORMAT,
            "identity": dict(self.identity),
            "steps_done": steps_done,
            "tensors": self.tensors(),
            "optimizers": [optimizer.state_dict() for optimizer in self.recipe.optimizers],
            "scaler": self.scaler.state_dict(),
        }
        remove_scratch(self.folder, ".pt")
        try:
            with (
                replacing(self.folder / FILE_NAME) as scratch,
                scratch.open("wb") as file,
                cast(Any, config).patch("save.compute_crc32", True),  # A program can turn them off.
            ):
                torch.save(state, file)
        except (OSError, RuntimeError) as error:  # torch hides a full disk behind the latter.
            raise OSError(
                f"Cannot write a checkpoint in {self.folder} ({error.__context__ or error}). "
                "Free some space. The same command then resumes from the last one."
            ) from error

    def restore(self, overwrite: bool) -> int:
        """Load this run's saved state, if there is one, and return the number of steps done.

        Another run's checkpoint is refused, or with `overwrite`, passed over.
        The main process reads it for all, so machines need no disk in common.
        """
        if (state := from_main(lambda: self._saved(overwrite))) is None:
            return 0
        for name, tensor in self.tensors().items():
            tensor.copy_(state["tensors"][name])
        for optimizer, saved in zip(self.recipe.optimizers, state["optimizers"], strict=True):
            # The moments are the run's. Rates and momenta are the recipe's, and belong together.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
        if state["scaler"]:  # Empty unless the run was in fp16.
            self.scaler.load_state_dict(state["scaler"])
        return int(state["steps_done"])

    def _saved(self, overwrite: bool) -> dict[str, Any] | None:
        path = self.folder / FILE_NAME
        try:
            return self._own(read_checkpoint(path)) if path.exists() else None
        except ValueError:
            if overwrite:
                return None
            raise

    def _own(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return a saved state, unless it is another run's."""
        saved = state["identity"]
        if self.extendable and state["steps_done"] <= self.identity["steps"]:
            saved = saved | {"steps": self.identity["steps"]}
        if changes := [
            f"{name} was {before}, and is now {now}"
            for name, now in self.identity.items()
            if (before := saved.get(name)) != now
        ]:
            raise ValueError(
                f"{self.folder} holds another run: {'; '.join(changes)}. "
                f"Repeat that run's command to resume it, or {_AFRESH}."
            )
        return state


class SavedRun(NamedTuple):
    identity: dict[str, Any]
    done: int  # Steps.


def saved_run(folder: Path) -> SavedRun | None:
    """Tell every process of the run in a folder, if its checkpoint can be read."""

    def read() -> SavedRun | None:
        try:
            state = read_checkpoint(path) if (path := folder / FILE_NAME).exists() else None
        except ValueError:  # Restoring will report it, or with `overwrite`, pass over it.
            return None
        return SavedRun(state["identity"], state["steps_done"]) if state else None

    return from_main(read)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not check the checksums.
            if archive.testzip():
                raise zipfile.BadZipFile
        state = torch.load(path, map_location="cpu", weights_only=True)
        _ = int(state["format"]), state["identity"]
    except Exception as error:  # Other bytes can raise nearly anything in a pickle.
        raise_if_out_of_memory(error)
        raise ValueError(f"The checkpoint {path} is damaged: {_AFRESH}.") from error
    if state["format"] > FORMAT:
        raise ValueError(f"{path} was written by a newer leftmod. Upgrade, or {_AFRESH}.")
    return state
