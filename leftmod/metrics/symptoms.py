"""Cheap signs, in pixels, that few-shot training has gone wrong."""

import torch
from torch import Tensor

COLLAPSED = 0.15  # Of the spread that the base's samples have, or the shots if theirs is less.
COPIED = 0.25  # Of the typical distance between two shots.


def symptoms(samples: Tensor, base_samples: Tensor, shots: Tensor) -> list[str]:
    """Describe what is wrong with the samples, if anything. All are [n, 3, h, w] in [-1, 1]."""
    samples, base_samples, shots = (x.flatten(1) for x in (samples, base_samples, shots))
    spreads = [float(torch.pdist(x).median()) for x in (base_samples, shots) if len(x) > 1]
    advice = "Train it again with fewer --steps, or with more varied pictures."
    if torch.pdist(samples).median() < COLLAPSED * min(spreads):
        return [f"has collapsed: its samples are nearly all alike. {advice}"]
    if torch.cdist(samples, shots).amin(1).median() < COPIED * spreads[-1]:
        return [f"mostly copies its training pictures. {advice}"]
    return []
