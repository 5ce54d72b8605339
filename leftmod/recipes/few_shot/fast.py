"""The default recipe for a GAN. It trains no discriminator, and downloads nothing.

Four losses act on the adapter:
- Appearance: samples have the shots' distributions of colours, patches and features, and no
  colour that the shots lack.
- Lines: each sample keeps its lines where the base draws them from the same style.
- Twins: each shot is redrawn from the style that the base would need for it.
- Mapping: if the base can already draw such pictures, its styles move towards the twins'.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from leftmod.images import to_float
from leftmod.inference.view import GeneratorView
from leftmod.metrics.collapse import copy_rate, variety
from leftmod.models.patches import Trunk
from leftmod.modulators import KernelModulator, MatrixModulator
from leftmod.recipes.few_shot.appearance import Appearance, FeatureMaps
from leftmod.recipes.few_shot.base import FewShot
from leftmod.recipes.few_shot.best_step import BestStep
from leftmod.recipes.few_shot.sensitivity import measured_rates
from leftmod.recipes.few_shot.structure import line_loss, shrunk
from leftmod.recipes.few_shot.survey import survey
from leftmod.recipes.few_shot.twins import Twins, clipped, pixel_error
from leftmod.settings import TrainSettings
from leftmod.training import Losses, Step
from leftmod.training.processes import from_main
from leftmod.training.schedules import trapezoid
from leftmod.utils import rng
from leftmod.utils.devices import computing_in, fastest_dtype
from leftmod.utils.modes import evaluating
from leftmod.utils.seeding import may_draw, seeded

WEIGHTS = {"colours": 2, "patches": 4, "features": 2.5, "palette": 5}
WEIGHTS |= {"lines": 2.5, "twins": 2, "mapping": 1}
MAPPING_RATE, DRIFT_RATE, WARM_UP_STEPS = 0.04, 0.05, 20
MAPPING_BATCH = 64
MAX_SHOTS, MAX_SAMPLES, PROJECTION_STEPS, PROBES = 32, 256, 10, 2
CHECKS, CHECKED = 10, 24


@dataclass(frozen=True)
class Shapes:
    """What depends on whether the base's figures are kept."""

    weights: dict[str, float]
    speed: float  # A factor on the synthesis network's rates.
    subset_speed: float  # The same for a subset, which the mapping learns with little help.
    subset_spread: float  # The share of the styles' spread that a subset keeps.


KEPT = Shapes(WEIGHTS, speed=1, subset_speed=0.25, subset_spread=0.6)
LOOSE = Shapes(WEIGHTS | {"features": 5, "lines": 0.6, "twins": 10}, 2, 2, subset_spread=0.9)


class Fast(FewShot):
    identity: ClassVar[dict[str, Any]] = {"version of the recipe": 2}
    periods = ()
    base_samples: Tensor
    nearness: Tensor
    polarity: Tensor

    def __init__(
        self, generator: nn.Module, discriminator: Trunk, shots: Tensor, settings: TrainSettings
    ) -> None:
        super().__init__(generator, shots, flip=False)
        self.steps, device = settings.steps or 1, self.view.weight.device
        self.batch_size = math.ceil(settings.batch_size / settings.accumulate)
        self.base = self.view.frozen_copy()
        self.maps = FeatureMaps(discriminator.to(device))
        self.shapes = shapes = LOOSE if settings.keep_shapes is False else KEPT
        real = to_float(shots[rng.randperm(len(shots))[:MAX_SHOTS]]).to(device)
        real = torch.cat([real, real.flip(3)]) if settings.flip else real
        mapping = dict.fromkeys(self.view.mapping_parameters().values())
        layers = _by_layer(generator, [p for p in self.trained() if p not in mapping])

        # A short run gets a short survey. Its gradients are not scaled, as float16's must be.
        dtype = torch.float32 if settings.precision in ("fp32", "fp16") else fastest_dtype(device)
        with computing_in(dtype, device):
            count = min(MAX_SAMPLES, 16 + self.steps)
            found = survey(self.base, self.maps, real, count, self.batch_size)
            self.twins = Twins(self.base, real, found.nearest)
            steps = math.ceil(min(PROJECTION_STEPS, self.steps) * found.nearness)
            self.twins.project(self.base, self.maps, found, steps, self.batch_size)
            self.appearance = Appearance(self.maps, real, self.batch_size)
            rates = measured_rates(self.view, layers, min(PROBES, self.steps), self.batch_size)
        # Rounding may differ between devices, and all processes must take the same steps.
        rates, nearness = from_main(lambda: (rates, found.nearness if layers else 1.0))
        self.register_buffer("nearness", torch.tensor(float(nearness)))
        self.register_buffer("polarity", torch.tensor(found.polarity))
        self.register_buffer("base_samples", found.samples, persistent=False)
        if found.polarity < 0:
            _start_as_negative(self.view)

        speed = shapes.speed ** (1 - nearness) * shapes.subset_speed**nearness
        groups = [
            {"params": layer, "lr": speed * rate} for layer, rate in zip(layers, rates, strict=True)
        ]
        depth = len(self.view.styled.mapping.layers) if self.view.styled else 1
        groups.append({"params": list(mapping), "lr": nearness * MAPPING_RATE / depth})
        groups.append({"params": [self.twins.drifts], "lr": DRIFT_RATE})
        self.optimizers = [torch.optim.Adam(groups, betas=(0.8, 0.99), fused=True)]
        self.best = BestStep(self.trained())

    def step(self, step: Step) -> None:
        with evaluating(self.generator):  # The guides and the samples must share their noise.
            step.descend(lambda batch: self.losses(len(batch[0])), *self.optimizers)

    def losses(self, count: int) -> Losses:
        z = self.view.latents(max(count, MAPPING_BATCH))
        w = self.view.styles(z)
        twin_styles, shots = self.twins.draw(max(1, count // 2))
        with torch.no_grad():
            guides = self.polarity * self.base.draw(w[:count]).clamp(-1, 1)
            targets = [shots, *self.maps(shots)]
        images = clipped(self.view.draw(torch.cat([w[:count].detach(), twin_styles])))
        free, paired = zip(*(x.split(count) for x in (images, *self.maps(images))), strict=True)
        redrawing, doubt = self.twins.loss(list(paired), targets)
        # Beside twins that match their shots, the distributions of a few samples only add noise.
        losses = {
            name: doubt**3 * x for name, x in self.appearance(free[0], list(free[1:])).items()
        }
        losses |= {
            "palette": self.appearance.off_palette(free[0]),
            "lines": line_loss(free[0], guides),
            "twins": redrawing,
            "mapping": self.mapping_loss(z, w),
        }
        return {name: self.shapes.weights[name] * loss for name, loss in losses.items()}

    def mapping_loss(self, z: Tensor, w: Tensor) -> Tensor:
        """Ask for the base's styles, gathered around the twins' mean as far as `nearness` says."""
        own = self.base.styles(z)
        departures = self.shapes.subset_spread * (own - self.twins.mean)
        gathered = self.twins.projected.mean(0) + departures
        errors = (w - own.lerp(gathered, self.nearness)).square().sum(1)
        return errors.mean() / (self.twins.axes.square().sum() + 1e-12)

    def checks_at(self, steps_done: int) -> bool:
        return steps_done % math.ceil(self.steps / CHECKS) == 0 or steps_done == self.steps

    def check(self, step: Step) -> Losses:
        """Measure the same latents each time, and keep the adapter if it is the best so far."""
        distances, samples = [], []
        with (
            seeded(0, device=self.polarity.device, shared=may_draw(self)),
            evaluating(self.generator),
        ):
            for z in self.view.latents(min(CHECKED, 8 + self.steps)).split(self.batch_size):
                images = self.view.draw(self.view.styles(z)).float().clamp(-1, 1)
                styles, shots = self.twins.draw(len(z))
                distances.append(pixel_error(clipped(self.view.draw(styles)), shots))
                distances += self.appearance(images, self.maps(images)).values()
                samples.append(shrunk(images))
        drawn, shots = torch.cat(samples), shrunk(to_float(self.twins.shots))
        with torch.autocast(drawn.device.type, enabled=False):
            measures = {
                "closeness": torch.stack(distances).mean(),
                "variety": variety(drawn, self.base_samples, shots).to(drawn.device),
                "copying": copy_rate(drawn, shots),
            }
        measures = {name: step.mean_over_processes(value) for name, value in measures.items()}
        self.best.consider(step.index + 1, **measures)
        return measures | {"best step": self.best.step}

    def finish(self) -> None:
        self.best.restore()

    def averaged(self) -> list[Tensor]:
        return self.trained()

    def lr_schedule(self, progress: float) -> float:
        return trapezoid(progress, warm_up=WARM_UP_STEPS / self.steps, start=1 / WARM_UP_STEPS)


def _by_layer(model: nn.Module, parameters: list[Tensor]) -> list[list[Tensor]]:
    """Group parameters by the module that holds them."""
    holders: dict[Tensor, nn.Module] = {
        p: module for module in model.modules() for p in module.parameters(recurse=False)
    }
    layers: dict[nn.Module, list[Tensor]] = {}
    for parameter in parameters:
        layers.setdefault(holders[parameter], []).append(parameter)
    return list(layers.values())


@torch.no_grad()
def _start_as_negative(view: GeneratorView) -> None:
    """Negate the layers that write colours. Learning that would pass through a blank picture."""
    channels = 1 if view.grey else 3
    for each in view.generator.modules():
        if isinstance(each, KernelModulator | MatrixModulator) and each.layout.outputs == channels:
            each.m_in.neg_()
