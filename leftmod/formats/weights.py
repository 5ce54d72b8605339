"""Building a network around tensors that came from a file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn


class NoDiscriminatorError(ValueError):
    def __init__(self, source: Path) -> None:
        super().__init__(f"{source} holds no discriminator. Pass a training checkpoint that does.")


@dataclass
class Weights:
    """One network's tensors, under their names in the file."""

    tensors: dict[str, Tensor]
    path: Path

    def __getitem__(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise ValueError(f"{self.path} lacks the weight {key}. Pass a complete checkpoint.")
        return self.tensors[key]

    def has(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self.tensors)

    def size(self, key: str, axis: int = 0) -> int:
        return torch.atleast_1d(self[key]).shape[axis]

    def highest(self, prefix: str) -> int:
        """Return the highest number that follows `prefix` in a key, or -1."""
        matches = (re.match(rf"{re.escape(prefix)}(\d{{1,4}})\.", key) for key in self.tensors)
        return max((int(match[1]) for match in matches if match), default=-1)

    def scale(self, prefix: str, factor: float) -> None:
        self.tensors |= {k: v * factor for k, v in self.tensors.items() if k.startswith(prefix)}

    def assemble[Network: nn.Module](
        self, build: Callable[[], Network], key_of: Callable[[str], str] = str
    ) -> Network:
        """Return `build()` in eval mode and float32, with these tensors and no random ones.

        `key_of` gives the file's name for each of the network's.
        """
        with torch.device("meta"):
            network = build()
        slots = network.state_dict()
        tensors = {name: self._fitted(key_of(name), slot) for name, slot in slots.items()}
        unused = self.tensors.keys() - map(key_of, slots)
        if extra := min((key for key in unused if key.endswith(".weight")), default=None):
            raise ValueError(
                f"{self.path} has the weight {extra}, which the standard architecture lacks. "
                "Build the model with its own code, and call leftmod.wrap on it."
            )
        network.load_state_dict(tensors, assign=True)
        return network.eval()

    def _fitted(self, key: str, slot: Tensor) -> Tensor:
        tensor = self[key]
        if tensor.squeeze().shape != tuple(size for size in slot.shape if size != 1):
            raise ValueError(
                f"{key} in {self.path} has the shape {list(tensor.shape)}, where the other weights "
                f"call for {list(slot.shape)}. Pass a checkpoint of the unmodified architecture."
            )
        contiguous = torch.contiguous_format
        return (
            tensor.detach().reshape(slot.shape).to(slot.dtype, copy=True, memory_format=contiguous)
        )
