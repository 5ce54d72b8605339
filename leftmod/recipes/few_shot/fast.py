"""The default recipe for a GAN. It trains no discriminator, and downloads nothing.

These losses act on the adapter:
- Appearance: samples have the shots' distributions of colours, patches and features, and no
  colour that the shots lack.
- Structure: each sample keeps its lines, and its flat areas, where the base has them.
- Diversity: if the samples grow much more alike than the shots are, they are pushed apart.
- Reconstruction: each shot is drawn from its pivot, the style that the base would need for it.
- Mapping and membership: if the base can already draw such pictures, its styles move towards the
  pivots', and each sample takes the colours that mark the shots.
"""

import math
from dataclasses import dataclass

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
from leftmod.recipes.few_shot.layout import Layout
from leftmod.recipes.few_shot.pivots import Pivots, pixel_error
from leftmod.recipes.few_shot.sensitivity import measured_rates
from leftmod.recipes.few_shot.structure import shrunk, smoothness_loss, structure_loss
from leftmod.recipes.few_shot.survey import survey
from leftmod.settings import TrainSettings
from leftmod.training import Losses, Step
from leftmod.training.processes import from_main
from leftmod.training.schedules import trapezoid
from leftmod.utils import rng
from leftmod.utils.devices import computing_in, fastest_dtype
from leftmod.utils.modes import evaluating
from leftmod.utils.seeding import may_draw, seeded

WEIGHTS: dict[str, float] = {"colours": 2, "patches": 4, "features": 2.5, "palette": 5}
WEIGHTS |= {"structure": 1.5, "smoothness": 20, "diversity": 3, "reconstruction": 2}
WEIGHTS |= {"mapping": 1, "membership": 0}
MAPPING_RATE, DRIFT_RATE, WARM_UP_STEPS = 0.04, 0.05, 20
MAPPING_BATCH = 64
MAX_SHOTS, MAX_SAMPLES, PROJECTION_STEPS, PROBES = 32, 512, 10, 2
CHECKS, CHECKED, LEAST_INTERVAL = 10, 24, 30
SATURATED, LEAK = 0.3, 0.1
FLAT_BASE = 0.35  # A base draws flat art if this share of its samples' area is flat.


@dataclass(frozen=True)
class Preset:
    """What depends on the kind of base, and on whether its figures are kept."""

    weights: dict[str, float]
    speed: float  # A factor on the synthesis network's rates.
    subset_speed: float  # The same for a subset, which the mapping learns with little help.
    gathering: tuple[float, float, float]  # The arguments of `Pivots.gathered`.
    end_to_end: bool = False  # Whether the losses on images train the mapping too.


PHOTOS = Preset(WEIGHTS | {"membership": 4}, 1, 0.06, (1.3, 0.4, 1.1), end_to_end=True)
# In flat art, the styles between two figures draw neither, so the mapping must not wander there.
FLAT_ART = Preset(WEIGHTS | {"structure": 2.5}, 1, 0.25, (1, 0.5, 1))
NEW_SHAPES = Preset(
    WEIGHTS | {"features": 5, "structure": 0.6, "smoothness": 0, "reconstruction": 10},
    *(2, 2, (1, 0.9, 0.9)),
)


class Fast(FewShot):
    periods = ()
    base_samples: Tensor
    nearness: Tensor
    polarity: Tensor

    def __init__(
        self, generator: nn.Module, discriminator: Trunk, shots: Tensor, settings: TrainSettings
    ) -> None:
        super().__init__(generator, shots, flip=False)
        self.identity = {"version of the recipe": 3}
        self.steps, device = settings.steps or 1, self.view.weight.device
        self.batch_size = math.ceil(settings.batch_size / settings.accumulate)
        self.base = self.view.frozen_copy()
        self.maps = FeatureMaps(discriminator.to(device))
        real = to_float(shots[rng.randperm(len(shots))[:MAX_SHOTS]]).to(device)
        real = torch.cat([real, real.flip(3)]) if settings.flip else real
        mapping = dict.fromkeys(self.view.mapping_parameters().values())
        layers = _by_layer(generator, [p for p in self.trained() if p not in mapping])

        # A short run gets a short survey. Its gradients are not scaled, as float16's must be.
        dtype = torch.float32 if settings.precision in ("fp32", "fp16") else fastest_dtype(device)
        with computing_in(dtype, device):
            count = min(MAX_SAMPLES, 16 + 2 * self.steps)
            found = survey(self.base, self.maps, real, count, self.batch_size)
            self.pivots = Pivots(self.base, real, found.nearest)
            steps = math.ceil(min(PROJECTION_STEPS, self.steps) * found.nearness)
            self.pivots.project(self.base, self.maps, found, steps, self.batch_size)
            self.appearance = Appearance(self.maps, real, self.batch_size)
            self.layout = Layout(real, found.samples)
            rates = measured_rates(self.view, layers, min(PROBES, self.steps), self.batch_size)
        # Rounding may differ between devices, and all processes must take the same steps.
        rates, nearness, flat = from_main(
            lambda: (rates, found.nearness if layers else 1.0, found.flatness > FLAT_BASE)
        )
        kept = FLAT_ART if flat else PHOTOS
        self.preset = preset = NEW_SHAPES if settings.keep_shapes is False else kept
        self.smoothness = min(1, found.shots_flatness / (found.flatness + 1e-6)) ** 2
        self.leak = LEAK if (real.abs() > 0.99).float().mean() > SATURATED else 1
        self.moves_mapping = nearness > 0
        self.register_buffer("nearness", torch.tensor(float(nearness)))
        self.register_buffer("polarity", torch.tensor(found.polarity))
        self.register_buffer("base_samples", found.samples, persistent=False)
        if found.polarity < 0:
            _start_as_negative(self.view)

        speed = preset.speed ** (1 - nearness) * preset.subset_speed**nearness
        groups = [
            {"params": layer, "lr": speed * rate} for layer, rate in zip(layers, rates, strict=True)
        ]
        depth = len(self.view.styled.mapping.layers) if self.view.styled else 1
        groups.append({"params": list(mapping), "lr": nearness * MAPPING_RATE / depth})
        groups.append({"params": [self.pivots.drifts], "lr": DRIFT_RATE})
        self.optimizers = [torch.optim.Adam(groups, betas=(0.8, 0.99), fused=True)]
        self.best = BestStep(self.trained())

    def step(self, step: Step) -> None:
        with evaluating(self.generator):  # The guides and the samples must share their noise.
            step.descend(lambda batch: self.losses(len(batch[0])), *self.optimizers)

    def losses(self, count: int) -> Losses:
        z = self.view.latents(max(count, MAPPING_BATCH))
        w = self.view.styles(z)
        pivot_styles, shots = self.pivots.draw(max(1, count // 2))
        with torch.no_grad():
            guides = self.polarity * self.base.draw(w[:count]).clamp(-1, 1)
            targets = [shots, *self.maps(shots)]
        styles = w[:count] if self.preset.end_to_end and self.moves_mapping else w[:count].detach()
        images = self.clipped(self.view.draw(torch.cat([styles, pivot_styles])))
        free, paired = zip(*(x.split(count) for x in (images, *self.maps(images))), strict=True)
        reconstruction, misfit = self.pivots.loss(list(paired), targets)
        # Beside pivots that match their shots, the distributions of a few samples only add noise.
        losses = {
            name: misfit**3 * x for name, x in self.appearance(free[0], list(free[1:])).items()
        }
        losses |= {
            "palette": self.appearance.off_palette(free[0]),
            "structure": structure_loss(free[0], guides),
            "smoothness": self.smoothness * smoothness_loss(free[0], guides),
            "diversity": self.layout.variety_loss(free[0]),
            "reconstruction": reconstruction,
            "membership": self.nearness * self.layout.membership_loss(free[0]),
            "mapping": self.mapping_loss(z, w),
        }
        return {name: self.preset.weights[name] * loss for name, loss in losses.items()}

    def clipped(self, images: Tensor) -> Tensor:
        """Where the shots are largely pure white or black, let pixels overshoot at little cost.

        Saving clips them, which gives a cleaner white than aiming at it exactly does.
        """
        return images.float().clamp(-1, 1).lerp(images.float(), self.leak)

    def mapping_loss(self, z: Tensor, w: Tensor) -> Tensor:
        """Ask for the base's styles, gathered around the pivots' mean as far as `nearness` says."""
        own = self.base.styles(z)
        gathered = self.pivots.gathered(own, *self.preset.gathering)
        errors = (w - own.lerp(gathered, self.nearness)).square().sum(1)
        return errors.mean() / (self.pivots.axes.square().sum() + 1e-12)

    def checks_at(self, steps_done: int) -> bool:
        interval = max(LEAST_INTERVAL, math.ceil(self.steps / CHECKS))
        return steps_done % interval == 0 or steps_done == self.steps

    def check(self, step: Step) -> Losses:
        """Measure the same latents each time, and keep the adapter if it is the best so far."""
        distances, samples = [], []
        with (
            seeded(0, device=self.polarity.device, shared=may_draw(self)),
            evaluating(self.generator),
        ):
            for z in self.view.latents(min(CHECKED, 8 + self.steps // 10)).split(self.batch_size):
                images = self.view.draw(self.view.styles(z)).float().clamp(-1, 1)
                styles, shots = self.pivots.draw(len(z))
                distances.append(pixel_error(self.clipped(self.view.draw(styles)), shots))
                distances += self.appearance(images, self.maps(images)).values()
                samples.append(shrunk(images))
        drawn, shots = torch.cat(samples), shrunk(to_float(self.pivots.shots))
        with torch.autocast(drawn.device.type, enabled=False):
            measures = {
                "closeness": torch.stack(distances).mean(),
                "variety": variety(drawn, self.base_samples, shots).to(drawn.device),
                "copying": copy_rate(drawn, shots),
            }
        measures = {name: step.mean_over_processes(value) for name, value in measures.items()}
        lacking = step.mean_over_processes(self.layout.lacking(drawn))
        self.layout.too_alike.masked_fill_(lacking > 0, 1)
        self.best.consider(step.index + 1, **measures)
        return measures | {"best step": self.best.step}

    def finish(self) -> None:
        self.best.restore()

    def averaged(self) -> list[Tensor]:
        return self.trained()

    def lr_schedule(self, progress: float) -> float:
        warm_up = min(WARM_UP_STEPS, math.ceil(self.steps / 5))
        return trapezoid(progress, warm_up=warm_up / self.steps, start=1 / warm_up)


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
