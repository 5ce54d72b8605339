"""The training examples. Each follows from the seed and its number, wherever it is computed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from funit.catalog import Catalog
from funit.settings import FunitSettings
from leftmod.images import read_whole


@dataclass
class Episodes(Dataset[Any]):
    """Endless: a content image, a shot of another class, and both of their labels."""

    catalog: Catalog
    settings: FunitSettings

    def __post_init__(self) -> None:
        self.classes = list(self.catalog.classes.values())

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        rng = np.random.default_rng([self.settings.seed, number])
        content = self.catalog[int(rng.integers(len(self.catalog)))]
        own = self.classes[content.label]
        other = int(rng.integers(len(self.catalog) - len(own)))
        shot = self.catalog[other if other < own.start else other + len(own)]
        images = (
            self.framed(read_whole(p.path, self.side), rng.random(3)) for p in (content, shot)
        )
        return *images, content.label, shot.label

    @property
    def side(self) -> int:
        return round(self.settings.size * self.settings.zoom)

    def framed(self, image: Tensor, chances: Any) -> Tensor:
        """Crop, and perhaps mirror, as three numbers from 0 to 1 say."""
        size = self.settings.size
        top, left = (int(chances[axis] * (image.shape[axis] - size + 1)) for axis in (1, 2))
        image = image[:, top : top + size, left : left + size]
        return image.flip(2) if self.settings.flip and chances[0] < 0.5 else image


class PairedEpisodes(Episodes):
    """Endless: a content image, a shot of another class, and the true translation."""

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        rng = np.random.default_rng([self.settings.seed, number])
        first = int(rng.integers(len(self.catalog)))
        content, truth = (
            self.catalog[first],
            self.catalog[self.catalog.namesake(first, rng.random())],
        )
        members = self.classes[truth.label]
        shot = self.catalog[members[rng.integers(len(members))]]
        same, other = rng.random((2, 3))
        chosen = ((content, same), (shot, other), (truth, same))
        return tuple(self.framed(read_whole(p.path, self.side), chances) for p, chances in chosen)
