"""What the few-shot recipes have in common."""

from torch import Tensor, nn
from torch.utils.data import TensorDataset

from leftmod.images import to_float
from leftmod.models.view import GeneratorView
from leftmod.recipes.augmentation import mirrored_at_random
from leftmod.sampling import generate
from leftmod.training import Recipe


class FewShot(Recipe):
    """Trains a wrapped generator's active task. Its batches come from `data`: uint8 images."""

    def __init__(self, generator: nn.Module, shots: Tensor, flip: bool) -> None:
        super().__init__()
        self.generator, self.view = generator, GeneratorView(generator)
        self.data, self.flip = TensorDataset(shots), flip

    def prepared(self, batch: list[Tensor]) -> Tensor:
        real = to_float(batch[0])
        return mirrored_at_random(real) if self.flip else real

    def samples(self) -> dict[str, Tensor]:
        return {"seeds 0 to 9": generate(self.generator, range(10))}
