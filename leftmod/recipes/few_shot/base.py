"""What the few-shot recipes have in common."""

from typing import Any

from torch import Tensor, nn
from torch.utils.data import TensorDataset

from leftmod.images import to_float
from leftmod.inference.sampling import generate
from leftmod.inference.view import GeneratorView
from leftmod.recipes.augmentation import mirrored_at_random
from leftmod.training import Recipe


class FewShot(Recipe):
    """Trains a wrapped generator's active task. Its batches come from `data`: uint8 images."""

    def __init__(self, generator: nn.Module, shots: Tensor, flip: bool) -> None:
        super().__init__()
        self.identity: dict[str, Any] = {}  # What a checkpoint must share, beside the settings.
        self.generator, self.view = generator, GeneratorView(generator)
        self.data, self.flip = TensorDataset(shots), flip

    def set_learning_rate(self, rate: float) -> None:
        """Scale the generator's rates, so that the highest of them is `rate`."""
        own = set(self.generator.parameters())
        groups = [group for each in self.optimizers for group in each.param_groups]
        groups = [group for group in groups if own.intersection(group["params"])]
        scale = rate / max(group["lr"] for group in groups)
        for group in groups:
            group["lr"] *= scale

    def trained(self) -> list[Tensor]:
        """Return the generator's trainable parameters."""
        return [parameter for parameter in self.generator.parameters() if parameter.requires_grad]

    def prepared(self, batch: list[Tensor]) -> Tensor:
        real = to_float(batch[0])
        return mirrored_at_random(real) if self.flip else real

    def samples(self) -> dict[str, Tensor]:
        return {"seeds 0 to 9": generate(self.generator, range(10))}
