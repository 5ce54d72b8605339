"""A stranger's discriminator, with the inner feature maps that the recipes judge patches on."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from leftmod.utils.modes import evaluating


class ForeignDiscriminator(nn.Module):
    """Takes over `network`, which maps images to logits, or to probabilities by an `nn.Sigmoid`.

    Its feature maps are the inputs of its convolutions, the last one of each size.
    """

    maps_per_size = 1

    def __init__(self, network: nn.Module, size: tuple[int, int], grey: bool) -> None:
        super().__init__()
        self.network, self.size, self.grey = network, size, grey
        self.pixel_scale = getattr(network, "pixel_scale", None)
        self.classes = 0
        blank = next(network.parameters()).new_zeros(2, 3, *size)
        try:
            with torch.no_grad():
                self._drop_last_sigmoid(blank)
                self.map_shapes = [(x.shape[1], max(x.shape[2:])) for x in self.features(blank)]
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"This {type(network).__name__} cannot judge the generator's {size[0]}x{size[1]} "
                f"images ({error}). Pass the discriminator that was trained with it, or none."
            ) from error

    def forward(self, images: Tensor, labels: None = None) -> Tensor:
        # In eval mode, an image's verdict does not depend on how the batch is split.
        with evaluating(self.network):
            logits = self.network(images.mean(1, keepdim=True) if self.grey else images)
        return (logits[0] if isinstance(logits, tuple) else logits).reshape(len(images), -1)

    def features(self, images: Tensor) -> Iterator[Tensor]:
        inputs = [x for layer, x in self._calls(images) if _is_conv(layer)][1:]
        yield from {x.shape[2:]: x for x in inputs if x.ndim == 4}.values()

    def _calls(self, images: Tensor) -> list[tuple[nn.Module, Tensor]]:
        """Return each layer that runs, with its input."""
        calls: list[tuple[nn.Module, Tensor]] = []
        hooks = [
            layer.register_forward_pre_hook(lambda m, xs: calls.extend((m, x) for x in xs[:1]))
            for layer in self.network.modules()
        ]
        try:
            self(images)
        finally:
            for hook in hooks:
                hook.remove()
        return calls

    def _drop_last_sigmoid(self, images: Tensor) -> None:
        for layer, _ in reversed(self._calls(images)):
            if isinstance(layer, nn.Sigmoid):
                layer.__class__ = nn.Identity  # type: ignore[assignment]
            if hasattr(layer, "weight"):
                return


def _is_conv(layer: nn.Module) -> bool:
    return getattr(getattr(layer, "weight", None), "ndim", 0) == 4
