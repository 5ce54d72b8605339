"""A sampler for diffusion on pixels that needs few steps, since it knows the spectrum of pictures.

If pictures were Gaussian with a variance v in some cosine wave, that wave of the noisy picture
would shrink as sqrt(v + sigma^2) along the probability flow (Wang and Vastola, 2024). The sampler
divides that out, and integrates only what the network adds to it. In the angle
atan(sigma / sqrt(v)), which differs from wave to wave, that remainder changes slowly.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# Photos have about this variance in a pixel, this fall of power with frequency, and this ratio of
# colour to brightness. The network corrects for a domain that has others.
VARIANCE, SLOPE, CHROMA, FLOOR = 0.25, 2.5, 0.06, 1e-3
Denoiser = Callable[[Tensor, int], Tensor]  # Of clean + sigma * noise, and its timestep.


def sample(denoise: Denoiser, noise: Tensor, sigmas: list[float], steps: int) -> Tensor:
    """Turn noise [n, channels, h, w] into pictures. `sigmas` has each timestep's noise level."""
    waves, times = _Waves(noise), _timesteps(sigmas, steps, max(noise.shape[2:]))
    spread, state, last = waves.variances.sqrt(), waves.of(noise), None
    for index, time in enumerate(times):
        sigma = sigmas[time]
        scale = (waves.variances + sigma**2).sqrt()
        clean = denoise(waves.picture(scale * state), time)
        if index + 1 < steps:
            slope = (scale * waves.of(clean) - waves.variances * state) / (sigma * spread)
            angle = (sigma / spread).atan() - (sigmas[times[index + 1]] / spread).atan()
            if last is None:  # It makes up for the levels above the first, where the mean acts.
                state = state + (angle + spread / sigma) * slope
            else:  # The two-step method of Adams and Bashforth.
                state = state + angle * (1.5 * slope - 0.5 * last)
            last = slope
    return clean


def _timesteps(sigmas: list[float], steps: int, side: int) -> list[int]:
    """More steps cover a wider range of noise. A larger picture shows through more of it."""
    first = min(steps * side / 8, max(filter(math.isfinite, sigmas)))
    wanted = np.geomspace(first, 0.6 / steps, steps)
    return np.abs(wanted[:, None] - sigmas).argmin(1).tolist()


class _Waves:
    """The orthonormal cosine transform over channels, rows and columns, always in float32."""

    def __init__(self, like: Tensor) -> None:
        lines = [torch.arange(n, dtype=torch.float32, device=like.device) for n in like.shape[1:]]
        self.bases = []
        for line in lines:
            cosines = (math.pi / len(line) * line[:, None] * (line + 0.5)).cos()
            self.bases.append(cosines / cosines.norm(dim=1, keepdim=True))
        channels, *sides = lines
        down, across = (line * max(like.shape[2:]) / len(line) for line in sides)
        power = (1 + down[:, None] ** 2 + across**2) ** (-SLOPE / 2)
        power = torch.where(channels[:, None, None] == 0, power, CHROMA * power)
        self.variances = VARIANCE * power / power.mean() + FLOOR

    def of(self, pictures: Tensor) -> Tensor:
        return _product(pictures, *self.bases)

    def picture(self, waves: Tensor) -> Tensor:
        return _product(waves, *(basis.T for basis in self.bases))


def _product(x: Tensor, channels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return (channels @ (rows @ x.float() @ columns.T).flatten(2)).view(x.shape)
