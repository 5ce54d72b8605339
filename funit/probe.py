"""How well a run translates into classes that it is never shown."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from funit.catalog import Catalog
from funit.episodes import Episodes
from funit.networks import Translator
from funit.networks.compact import pooled
from funit.settings import FunitSettings
from leftmod.images import read_images, to_float
from leftmod.metrics.resnet import ResNet18

logger = logging.getLogger("leftmod")
SHOTS, MOST_PICTURES, CONTENT = 5, 20, 12  # The first two are of each class.


class Probe(nn.Module):
    """A translation is right if its class's mean is the nearest, in ResNet-18's features.

    That is quick and shows progress, but it flatters a run that trains on the same network.
    """

    content: Tensor
    pictures: Tensor

    def __init__(self, content: Tensor, classes: Sequence[Tensor]) -> None:
        """All are uint8. Each class has `SHOTS` pictures, and then some to judge by."""
        super().__init__()
        self.network = ResNet18()
        self.register_buffer("content", content, persistent=False)
        self.register_buffer("pictures", torch.stack([*classes]), persistent=False)

    def forward(self, translator: Translator) -> Tensor:
        """Return the share of translations that are right."""
        content, pictures = to_float(self.content), to_float(self.pictures)
        real, drawn = (
            torch.stack([pooled([*self.network.stages(images)]) for images in classes])
            for classes in (
                pictures[:, SHOTS:],
                [translator(content, each[:SHOTS]) for each in pictures],
            )
        )
        spread, mean = torch.std_mean(real, (0, 1))
        real, drawn = ((x - mean) / (spread + 0.1 * spread.mean() + 1e-9) for x in (real, drawn))
        nearest = (drawn @ F.normalize(real.mean(1)).T).argmax(2)
        return (nearest == torch.arange(len(real), device=real.device)[:, None]).float().mean()


def set_aside(catalog: Catalog, settings: FunitSettings) -> tuple[Catalog, Probe | None]:
    """Take the last classes out of a catalog, if there are enough of them to measure on."""
    kept, aside = catalog.split(min(settings.aside or 0, len(catalog.classes) // 10))
    if len(aside) < 2 or (count := min(MOST_PICTURES, *map(len, aside))) <= SHOTS:
        return catalog, None
    episodes, classes = Episodes(kept, settings), []
    for numbers in aside:
        try:
            classes.append(read_images([catalog[n].path for n in numbers[:count]], settings.size))
        except ValueError as error:
            logger.warning("A class is not measured. Mend its picture after this run: %s", error)
    content = torch.stack([episodes[number][0] for number in range(CONTENT)])
    return kept, Probe(content, classes) if len(classes) > 1 else None
