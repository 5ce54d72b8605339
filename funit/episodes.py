"""The training examples. Each follows from the seed and its number, wherever it is computed."""

import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from funit.catalog import Catalog, Picture
from funit.settings import FunitSettings
from leftmod.images import read_whole

logger = logging.getLogger("leftmod")
ATTEMPTS = 50


@dataclass
class Episodes(Dataset[Any]):
    """Endless: a content image, a shot of another class, and both of their labels."""

    catalog: Catalog
    settings: FunitSettings
    reported: set[str] = field(default_factory=set)  # Problems that have been logged.

    def __post_init__(self) -> None:
        self.classes = list(self.catalog.classes.values())

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        """A damaged picture is passed over. It may first be drawn days into a run."""
        rng = np.random.default_rng([self.settings.seed, number])
        for _ in range(ATTEMPTS):
            try:
                return self.draw(rng)
            except ValueError as error:
                if (problem := str(error)) not in self.reported:
                    logger.warning("Skipping a picture. Mend it after this run: %s", problem)
                    self.reported.add(problem)
        raise ValueError(f"Too few pictures in {self.catalog.root} can be read. {problem}")

    def draw(self, rng: np.random.Generator) -> tuple[Any, ...]:
        content = self.catalog[int(rng.integers(len(self.catalog)))]
        own = self.classes[content.label]
        other = int(rng.integers(len(self.catalog) - len(own)))
        shot = self.catalog[other if other < own.start else other + len(own)]
        images = (self.framed(picture, rng.random(3)) for picture in (content, shot))
        return *images, content.label, shot.label

    def framed(self, picture: Picture, chances: Any) -> Tensor:
        """Read, crop, and perhaps mirror, as three numbers from 0 to 1 say."""
        size = self.settings.size
        image = read_whole(picture.path, round(size * self.settings.zoom))
        top, left = (int(chances[axis] * (image.shape[axis] - size + 1)) for axis in (1, 2))
        image = image[:, top : top + size, left : left + size]
        return image.flip(2) if self.settings.flip and chances[0] < 0.5 else image


class PairedEpisodes(Episodes):
    """Endless: a content image, a shot of another class, and the true translation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pairs = self.catalog.count_paired()
        if not self.pairs:
            raise ValueError(
                f"No two classes in {self.catalog.root} have a picture of the same name. "
                "Give pictures of the same content the same name, or leave --paired out."
            )

    def draw(self, rng: np.random.Generator) -> tuple[Any, ...]:
        content, truth = self.catalog.pair(int(rng.integers(self.pairs)), rng.random())
        members = self.classes[truth.label]
        shot = self.catalog[members[rng.integers(len(members))]]
        same, other = rng.random((2, 3))
        return self.framed(content, same), self.framed(shot, other), self.framed(truth, same)


class Classmates(Episodes):
    """Endless: two pictures of one class, each of which is the other's shot."""

    def draw(self, rng: np.random.Generator) -> tuple[Any, ...]:
        number = int(rng.integers(len(self.catalog)))
        own = self.classes[(first := self.catalog[number]).label]
        second = own[(number - own.start + rng.integers(1, max(2, len(own)))) % len(own)]
        return tuple(self.framed(each, rng.random(3)) for each in (first, self.catalog[second]))
