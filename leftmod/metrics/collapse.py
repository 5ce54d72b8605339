"""Cheap signs, in pixels, that few-shot training has gone wrong. Images are [n, 3, h, w]."""

import torch
from torch import Tensor

COLLAPSED = 0.3  # Of the spread that the base's samples have, or the shots if theirs is less.
COPIED = 0.25  # Of the typical distance between two shots.


def variety(samples: Tensor, base_samples: Tensor, shots: Tensor) -> Tensor:
    """Return the samples' spread, as a share of the base's or the shots', whichever is less.

    A single shot has no spread, so its distance from its own mean colour stands in.
    """
    if len(shots) == 1:
        shots = torch.cat([shots, shots.mean((2, 3), keepdim=True).expand_as(shots)])
    least = _spread(base_samples).minimum(_spread(shots))
    return (_spread(samples) / least).nan_to_num(nan=1, posinf=1)


def copy_rate(samples: Tensor, shots: Tensor) -> Tensor:
    """Return the share of samples that are nearly a shot."""
    nearest = torch.cdist(samples.flatten(1), shots.flatten(1)).amin(1)
    return (nearest < COPIED * _spread(shots if len(shots) > 1 else samples)).float().mean()


def has_collapsed(samples: Tensor, base_samples: Tensor, shots: Tensor) -> bool:
    return bool(variety(samples, base_samples, shots) < COLLAPSED)


def copies(samples: Tensor, shots: Tensor) -> bool:
    return bool(copy_rate(samples, shots) >= 0.5)


def _spread(images: Tensor) -> Tensor:
    """Return the median distance between two of the images."""
    return torch.pdist(images.flatten(1).cpu()).median()
