"""The base's samples, drawn once before training, and how the shots relate to them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from leftmod.images import to_float
from leftmod.models.view import GeneratorView
from leftmod.recipes.restyling import shrunk

LATENTS, MAX_SHOTS = 1024, 64
INVERSION_MARGIN = 0.1


class Survey(nn.Module):
    """Draws the first `count` of its latents, and compares them with some of the uint8 shots.

    - `twins`: for each shot, the index of the sample that has most nearly its shape.
    - `likeness`: how well the lines of shots and twins coincide, from 0 to 1.
    - `kinship`: how well the light and dark of any shot and any sample agree. It is about 0.4 for
      two artists' portraits, and 0 for sets that share no layout.
    - `polarity`: -1 if the shots have light lines where the base has dark ones, as chalk has.
    """

    latents: Tensor
    shots: Tensor
    guides: Tensor

    @torch.no_grad()
    def __init__(self, view: GeneratorView, shots: Tensor, count: int) -> None:
        super().__init__()
        # The first checkpoints hold twins but no shots, whose order rests on these two draws.
        latents = view.latents(LATENTS)
        shots = to_float(shots[torch.randperm(len(shots))[:MAX_SHOTS]]).to(latents.device)
        batches = view.styles(latents[:count]).split(8)
        shown = tqdm(batches, desc="surveying", unit="batch", disable=None, leave=False, delay=2)
        samples = torch.cat([shrunk(view.draw(w)) for w in shown])
        small = shrunk(shots)
        upright, negative = (_match(small, sign * samples) for sign in (1, -1))
        self.polarity = -1 if negative[1] > upright[1] + INVERSION_MARGIN else 1
        self.twins, likeness = upright if self.polarity == 1 else negative
        self.likeness = max(0.0, likeness)
        guides = self.polarity * samples
        self.kinship = float(_layout(guides) @ _layout(small))
        for name, tensor in {"latents": latents, "shots": shots, "guides": guides}.items():
            self.register_buffer(name, tensor, persistent=False)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return some latents, and what the base drew from them, in the shots' polarity."""
        chosen = torch.randint(len(self.guides), (count,), device=self.guides.device)
        return self.latents[chosen], self.guides[chosen]


def _match(shots: Tensor, samples: Tensor) -> tuple[Tensor, float]:
    """Return each shot's nearest sample by shape, and the mean correlation of the pairs' lines."""
    best = (_shape(shots) @ _shape(samples).T).argmax(1)
    return best, float(F.cosine_similarity(_lines(shots), _lines(samples[best])).mean())


def _shape(images: Tensor) -> Tensor:
    """How each image departs from its set's mean, in which a change of style mostly cancels."""
    pixels = F.avg_pool2d(images, 2).flatten(1)
    return F.normalize(pixels - pixels.mean(0) if len(pixels) > 1 else pixels)


def _lines(images: Tensor) -> Tensor:
    grey = images.mean(1, keepdim=True)
    return (grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)).flatten(1)


def _layout(images: Tensor) -> Tensor:
    """The product of two sets' layouts is the mean correlation over all their pairs of images."""
    grey = images.mean(1).flatten(1)
    return F.normalize(grey - grey.mean(1, keepdim=True)).mean(0)
