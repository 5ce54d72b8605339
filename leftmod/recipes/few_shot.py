"""What the few-shot recipes have in common."""

from torch import Tensor

from leftmod.images import to_float
from leftmod.models.stylegan2 import Generator
from leftmod.recipes.gan import mirrored_at_random
from leftmod.sampling import generate
from leftmod.training import Recipe


class FewShot(Recipe):
    """Trains a wrapped generator's active task. Batches are uint8 images."""

    def __init__(self, generator: Generator, flip: bool) -> None:
        super().__init__()
        self.generator, self.flip = generator, flip

    def prepared(self, batch: list[Tensor]) -> Tensor:
        real = to_float(batch[0])
        return mirrored_at_random(real) if self.flip else real

    def samples(self) -> dict[str, Tensor]:
        return {"seeds 0 to 9": generate(self.generator, range(10))}
