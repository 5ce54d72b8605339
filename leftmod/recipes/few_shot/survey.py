"""The base's samples, drawn once before training, and how the shots relate to them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm

from leftmod.inference.view import GeneratorView
from leftmod.recipes.few_shot.appearance import FeatureMaps
from leftmod.recipes.few_shot.structure import flatness, shrunk

DESCRIBED, LAYOUTS = 128, 48  # The samples that the discriminator sees, in colour and in grey.
TONED, LAYOUT_SIDE = 8, 8
FAMILIAR, NOVEL = 2, 4
RIDGE = 0.05
INVERSION_MARGIN = 0.01


@dataclass
class Survey:
    """What was measured, with the base's own discriminator for eyes.

    - `novelty`: how unusual the shots' colours and textures are among the base's samples, over how
      unusual one of those is. A kind of picture that the base draws has about 1.5, a style has 5+.
    - `polarity`: -1 if the shots' negatives look more like the base's samples, as chalk's do.
    - `nearest`: for each shot, the style of the sample whose shape is most like its own.
    - `samples`: some of the base's samples, shrunk.
    - `flatness`, `shots_flatness`: the share of flat areas in those samples, and in the shots.
    """

    novelty: float
    polarity: int
    nearest: Tensor
    samples: Tensor
    flatness: float
    shots_flatness: float

    @property
    def nearness(self) -> float:
        """1 where the shots are a subset of the base's domain, falling to 0 for a new style."""
        return min(1.0, max(0.0, math.log(NOVEL / self.novelty, NOVEL / FAMILIAR)))


@torch.no_grad()
def survey(
    view: GeneratorView, maps: FeatureMaps, shots: Tensor, count: int, batch_size: int
) -> Survey:
    """Compare `count` of the base's samples with shots [n, 3, h, w] in [-1, 1]."""

    def statistics(images: Tensor) -> list[Tensor]:
        return [_colours(images), *map(_texture, maps(images))]

    def layout(images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(maps(_in_tones(images, tones))[-1].float(), LAYOUT_SIDE)

    def draw(w: Tensor) -> Tensor:
        return view.draw(w).float().clamp(-1, 1)

    w = view.styles(view.latents(count))
    first = torch.cat([draw(batch).mean(1) for batch in w[:TONED].split(batch_size)])
    tones = first.flatten(1).sort().values.mean(0)
    described, layouts = [], []
    drawn: list[Tensor] = []
    batches = w.split(batch_size)
    for batch in tqdm(batches, desc="surveying", unit="batch", disable=None, leave=False, delay=2):
        images = draw(batch)
        if len(drawn) * batch_size < DESCRIBED:
            described.append(statistics(images))
        if len(drawn) * batch_size < LAYOUTS:
            layouts.append(layout(images))
        drawn.append(shrunk(images))
    samples, batches = torch.cat(drawn), shots.split(batch_size)

    own = _joined([statistics(batch) for batch in batches])
    novelty = torch.stack([*map(_strangeness, own, _joined(described))]).log().mean().exp()
    upright, negative = (
        _likeness(torch.cat([layout(sign * batch) for batch in batches]), torch.cat(layouts))
        for sign in (1, -1)
    )
    polarity = -1 if negative > upright + INVERSION_MARGIN else 1
    nearest = (_shapes(polarity * shrunk(shots)) @ _shapes(samples).T).argmax(1)
    some = samples[:LAYOUTS].clone()
    flat, own_flat = (float(flatness(each).mean()) for each in (some, shots))
    return Survey(float(novelty), polarity, w[nearest], some, flat, own_flat)


def _joined(batches: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def _texture(x: Tensor) -> Tensor:
    """Return each channel's mean and log spread, as [n, 2 * channels]."""
    spread, mean = torch.std_mean(x.float(), (2, 3), correction=0)
    return torch.cat([mean, (spread + 1e-4).log()], dim=1)


def _colours(images: Tensor) -> Tensor:
    """Return each image's mean colour, and the log variances along its colours' principal axes."""
    pixels = shrunk(images).flatten(2).cpu().double()
    centred = pixels - (mean := pixels.mean(2, keepdim=True))
    variances = torch.linalg.eigvalsh(centred @ centred.mT / pixels.shape[2])
    return torch.cat([mean[..., 0], (variances.clamp(min=0) + 1e-5).log()], dim=1)


def _in_tones(images: Tensor, tones: Tensor) -> Tensor:
    """Return grey images whose pixels keep their order, and take the sorted `tones` [h * w]."""
    grey = images.mean(1).flatten(1)
    ordered = grey.sort().values
    first, last = (torch.searchsorted(ordered, grey, right=right) for right in (False, True))
    return tones[(first + last - 1) // 2].view_as(images[:, :1]).expand_as(images)


def _strangeness(shots: Tensor, samples: Tensor) -> Tensor:
    """Return the shots' median squared Mahalanobis distance over that of unseen samples."""
    shots, samples = shots.cpu().double(), samples.cpu().double()
    unseen, seen = samples.tensor_split([len(samples) // 4])
    spread, mean = torch.std_mean(seen, 0)
    shots, unseen, seen = ((x - mean) / (spread + 1e-4) for x in (shots, unseen, seen))
    precision = torch.linalg.inv(seen.T @ seen / len(seen) + RIDGE * torch.eye(seen.shape[1]))
    own, usual = ((x @ precision * x).sum(1).median() + 1e-9 for x in (shots, unseen))
    return own / usual


def _likeness(shots: Tensor, samples: Tensor) -> float:
    """Return the mean cosine of a shot's features with the likest sample's in the same place."""
    spread, mean = torch.std_mean(samples, (0, 2, 3), keepdim=True)
    shots, samples = (F.normalize((x - mean) / (spread + 1e-4)) for x in (shots, samples))
    return float(torch.einsum("nchw,mchw->nmhw", shots, samples).float().amax(1).mean())


def _shapes(images: Tensor) -> Tensor:
    """Return how each image's brightness departs from its set's mean, in which a style cancels."""
    grey = F.avg_pool2d(images.mean(1, keepdim=True), 2, ceil_mode=True).flatten(1)
    return F.normalize(grey - grey.mean(0) if len(grey) > 1 else grey)
