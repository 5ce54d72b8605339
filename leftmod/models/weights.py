"""Building a network around tensors that came from a file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


class NoDiscriminatorError(ValueError):
    def __init__(self, source: Path) -> None:
        super().__init__(f"{source} holds no discriminator. Pass a training checkpoint that does.")


def required(state: Mapping[str, Tensor], key: str, path: Path) -> Tensor:
    if not isinstance(state.get(key), Tensor):
        raise ValueError(f"{path} lacks the weight {key}. Pass a complete checkpoint.")
    return state[key]


def assemble(
    build: Callable[[], Network],
    state: Mapping[str, Tensor],
    path: Path,
    key_in_file: Callable[[str], str] = str,
) -> Network:
    """Return `build()` in eval mode and float32, with the file's tensors and no random ones."""
    with torch.device("meta"):
        network = build()
    tensors = {}
    for name, slot in network.state_dict().items():
        tensor = required(state, key := key_in_file(name), path)
        if tensor.squeeze().shape != tuple(size for size in slot.shape if size != 1):
            raise ValueError(
                f"{key} in {path} has the shape {list(tensor.shape)}, where the other weights "
                f"call for {list(slot.shape)}. Pass a checkpoint of an unmodified StyleGAN2."
            )
        tensors[name] = tensor.reshape(slot.shape).to(torch.float32, copy=True)
    network.load_state_dict(tensors, assign=True)
    return network.eval()
