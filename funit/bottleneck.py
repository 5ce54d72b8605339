"""The default recipe, which needs no true pairs.

At first each picture is redrawn from its own narrow content code and a classmate's class code.
That draws what a class and a pose decide. If that is little, as in varied photos, a game on frozen
features then fills in the rest.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from funit.networks import Translator
from funit.networks.compact import CELLS, FrozenClassEncoder, PoseEncoder, resized
from funit.recipes import PAPER_HALF_LIFE, Translating, muon_and_adam
from funit.settings import FunitSettings
from leftmod.images import to_float
from leftmod.recipes.augmentation import augment
from leftmod.recipes.pretrain.projected import STRIDES, Head
from leftmod.training import Losses, Step
from leftmod.utils import rng
from leftmod.utils.devices import poolable

WARM_UP_STEPS, JUDGE_RATE = 1000, 0.001
FEATURE_WEIGHT, RATE_WEIGHT, LEAK_WEIGHT = 0.1, 0.005, 0.01
GAME_WEIGHTS = {"adversarial": 0.15, "class": 0.45, "layout": 0.45}
# The game is played if the warm-up leaves more than this share of the pixels' variance unexplained.
# Below it, regression is already sharp, and the game would only spoil the content.
NEEDS_GAME = 0.16
WITHOUT_DETAIL, SURPRISE_SCALE, WRONG_CLASS = 0.25, 5, 0.3


class Judge(nn.Module):
    """Scores patches of ResNet-18's maps for a class code, by projection (Miyato et al., 2018)."""

    def __init__(self, real: list[Tensor], code_dim: int) -> None:
        super().__init__()
        pairs = zip(real, STRIDES, strict=False)
        self.heads = nn.ModuleList(Head(x, strides, 1 + code_dim) for x, strides in pairs)

    def forward(self, maps: list[Tensor], *codes: Tensor) -> list[Tensor]:
        """Return logits [n, patches] for each set of codes."""
        shape = (len(codes[0]), 1 + codes[0].shape[1], -1)
        x = torch.cat(
            [head(m).reshape(shape) for head, m in zip(self.heads, maps, strict=False)], 2
        )
        return [x[:, 0] + (x[:, 1:] * each[..., None]).sum(1) / shape[1] ** 0.5 for each in codes]


class Bottleneck(Translating):
    """A batch is pictures and their classmates."""

    periods = None  # The steps change after the warm-up.
    unexplained: Tensor

    def __init__(
        self, translator: Translator, settings: FunitSettings, preview: Sequence[Tensor]
    ) -> None:
        super().__init__(translator, preview)
        assert isinstance(translator.content_encoder, PoseEncoder)
        assert isinstance(translator.class_encoder, FrozenClassEncoder)
        # In a tuple, so that a checkpoint holds them once.
        self.parts = translator.content_encoder, translator.class_encoder
        with torch.no_grad():
            real = [*self.parts[1].network.stages(torch.cat([self.content, self.shots]))]
        self.register_buffer("unexplained", torch.ones(()))
        self.judge = Judge(real, translator.config.code_dim)
        judging = torch.optim.Adam(self.judge.parameters(), JUDGE_RATE, (0.0, 0.99), fused=True)
        self.optimizers = [*muon_and_adam(translator, settings), judging]

    def step(self, step: Step) -> None:
        *own, judging = self.optimizers
        if step.index >= WARM_UP_STEPS and self.needs_game:
            step.play(lambda batch: self.game(*self._read(batch)), own, [judging])
            return
        shares: list[Tensor] = []
        step.descend(lambda batch: self.regression(*self._read(batch), shares), *own)
        if step.index < WARM_UP_STEPS:
            self.unexplained.lerp_(step.mean_over_processes(torch.stack(shares).mean()), 0.02)

    @cached_property
    def needs_game(self) -> bool:
        return bool(self.unexplained > NEEDS_GAME)

    @torch.no_grad()
    def _read(self, batch: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        encoder, classes = self.parts
        images = resized(to_float(torch.cat(batch)), (encoder.grid.side,) * 2)
        return images, [*classes.network.stages(images)]

    def regression(self, images: Tensor, maps: list[Tensor], shares: list[Tensor]) -> Losses:
        """Redraw every picture, and append to `shares` how much of their variance is left."""
        classes = self.parts[1]
        codes = classes.codes(maps).roll(len(images) // 2, 0)
        drawn, losses = self._draw(images, codes, redrawn=len(images))
        shares.append(F.mse_loss(drawn.detach(), images) / (images.var() + 1e-6))
        pairs = zip(islice(classes.network.stages(drawn), 2), maps, strict=False)
        gaps = torch.stack([F.l1_loss(a.float(), b.float()) / b.abs().mean() for a, b in pairs])
        return losses | {"features": FEATURE_WEIGHT * gaps.sum()}

    def game(self, images: Tensor, maps: list[Tensor]) -> list[Losses]:
        """The first half of the pictures is redrawn, and the second goes into another class."""
        classes, half = self.parts[1], len(images) // 2
        shared = classes.codes(maps).unflatten(0, (2, half)).mean(0)
        true, codes = torch.cat([shared, shared]), torch.cat([shared, shared.roll(1, 0)])
        drawn, losses = self._draw(images, codes, redrawn=half)

        seen = [*classes.network.stages(augment(drawn, colour=0.5, cutout=0))]
        with torch.no_grad():
            real = [*islice(classes.network.stages(augment(images, 0.5, 0)), len(STRIDES))]
        (fake,), (right, wrong) = self.judge(seen, codes), self.judge(real, true, true.roll(1, 0))
        moved = poolable((drawn - images)[half:].mean(1, keepdim=True))
        terms = {
            "adversarial": -fake.mean(),
            "class": 1 - F.cosine_similarity(classes.codes(seen), codes).mean(),
            "layout": F.adaptive_avg_pool2d(moved, 8).square().mean(),
        }
        losses |= {name: GAME_WEIGHTS[name] * term for name, term in terms.items()}
        judged = {
            "real": F.relu(1 - right).mean(),
            "fake": (1 - WRONG_CLASS) * F.relu(1 + fake).mean(),
            "wrong_class": WRONG_CLASS * F.relu(1 + wrong).mean(),
        }
        return [losses, judged]

    def _draw(self, images: Tensor, codes: Tensor, redrawn: int) -> tuple[Tensor, Losses]:
        """Draw each picture's content under a code. The first `redrawn` codes are of its own class.

        The pose is a variational bottleneck, as in Bouchacourt et al. (2018). Some pictures get no
        detail, and their errors teach the encoder where detail is needed.
        """
        encoder, half = self.parts[0], len(images) // 2
        mean, log_variance = encoder.pose(images)
        pose = mean + (log_variance / 2).exp() * rng.randn_like(mean)
        bare = (rng.rand(len(images), device=images.device) < WITHOUT_DETAIL).float()
        detail = encoder.detail(_retoned(images), mean) * (1 - bare)[:, None, None, None]
        drawn = self.translator.decoder(encoder.packed(pose, detail), codes)

        error = poolable((drawn - images)[:redrawn])
        lines = error - F.avg_pool2d(error, 5, 1, 2)
        surprise = F.adaptive_avg_pool2d(error.detach().square().mean(1), CELLS).flatten(1)
        misjudged = encoder.surprise(mean[:redrawn].detach()) - SURPRISE_SCALE * surprise
        rate = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        return drawn, {
            "pixels": (0.3 * error.abs() + 0.7 * error.square() + lines.square()).mean(),
            "rate": RATE_WEIGHT * rate,
            # This estimates the squared mean pose of a class, which should be zero.
            "leak": LEAK_WEIGHT * (mean[:half] * mean[half:]).mean(),
            "surprise": (bare[:redrawn, None] * misjudged.square()).mean() / WITHOUT_DETAIL,
        }

    def averaged(self) -> list[Tensor]:
        return list(self.translator.parameters())

    def half_life(self, steps_done: int) -> float:
        return min(0.02 * steps_done, PAPER_HALF_LIFE)


def _retoned(images: Tensor) -> Tensor:
    """Change each image's gamma and gain, so that its detail cannot be trusted for its colours."""
    shape, device = (len(images), 1, 1, 1), images.device
    gamma, gain = rng.randn(shape, device=device), rng.rand(shape, device=device)
    grey = (images.mean(1, keepdim=True) + 1) / 2 + 1e-3
    return 2 * grey ** (gamma / 2).exp() * (0.6 + 0.7 * gain) - 1
