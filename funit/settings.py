"""Settings, and the presets that fill in those not given. This module does not import torch."""

from dataclasses import dataclass
from typing import Any

from leftmod.settings import RunOptions, RunSettings, setting

SHOTS, CONTENT_IMAGES, FEATURES = (1, 5, 10, 15, 20), 500, "resnet18"  # Of an evaluation.
OTHER_FEATURES = "dinov2-112"  # For a translator that learned from ResNet-18.
_PAPER: dict[str, Any] = {
    "size": 128,
    "width": 64,
    "joint_norm": False,
    "steps": 100_000,
    "batch_size": 64,
    "zoom": 140 / 128,
    "learning_rate": 1e-4,
    "weight_decay": 1e-4,
    "adversarial_weight": 1.0,
    "reconstruction_weight": 0.1,
    "feature_weight": 1.0,
    "penalty_weight": 10 / 64,  # 10, on the mean logit of each GPU's 8 images.
}
_SMALL = {
    "size": 64,
    "width": 16,
    "joint_norm": True,
    "steps": 10_000,
    "batch_size": 8,
    "zoom": 1.0,
    "learning_rate": 2e-4,
    "reconstruction_weight": 10.0,
    "penalty_weight": 10.0,
}
WEIGHTS = [name for name in _PAPER if name.endswith("_weight")]
_PAIRED = {"learning_rate": 8e-4, "weight_decay": 0.1} | dict.fromkeys(WEIGHTS)
_FAST = _SMALL | _PAIRED | {"width": 24, "joint_norm": None, "steps": 4000, "learning_rate": 1e-3}
PRESETS: dict[str, dict[str, Any]] = {
    "fast": _FAST | {"aside": 8},
    "small": _PAPER | _SMALL,
    "paper": _PAPER,
}


def _by_preset(name: str, help: str, **limits: Any) -> Any:
    values = {preset: own.get(name) for preset, own in PRESETS.items()}
    listed = [f"{value:g} for {preset}" for preset, value in values.items() if value is not None]
    listed += [f"{_PAIRED[name]:g} with --paired"] if _PAIRED.get(name) else []
    return setting(None, f"{help} [default: {', '.join(listed)}]", **limits)


@dataclass(frozen=True, kw_only=True)
class FunitSettings(RunSettings):
    """What `funit.train` takes."""

    preset: str = setting(
        None,
        "fast learns through a bottleneck, and downloads ResNet-18. paper has the published "
        "settings, and small is its game on a CPU. [default: fast, or small if a flag needs it]",
        choices=tuple(PRESETS),
    )
    size: int = _by_preset("size", "Image size in pixels, a multiple of 8.", least=16, most=1024)
    width: int = _by_preset("width", "Number of channels at full resolution.", least=1, most=512)
    joint_norm: bool = setting(
        None,
        "Normalise the upsampling layers' channels together, which learns colours far sooner. "
        "[default: for small]",
    )
    steps: int = _by_preset("steps", "Training steps.", least=1)
    batch_size: int = _by_preset("batch_size", "Images per step, across all devices.", least=1)
    zoom: float = _by_preset(
        "zoom", "Enlarge each image by this factor before the random crop.", least=1, most=4
    )
    flip: bool = setting(True, "Mirror half of the training images.")
    learning_rate: float = _by_preset(
        "learning_rate", "Learning rate of the generator and the discriminator.", most=1
    )
    weight_decay: float = _by_preset("weight_decay", "Weight decay of both networks.", most=1)
    adversarial_weight: float = _by_preset(
        "adversarial_weight", "Weight of the hinge loss.", most=1e6
    )
    reconstruction_weight: float = _by_preset(
        "reconstruction_weight",
        "Weight of the loss for reconstructing an image in its own class.",
        most=1e6,
    )
    feature_weight: float = _by_preset(
        "feature_weight", "Weight of the feature matching loss.", most=1e6
    )
    penalty_weight: float = _by_preset(
        "penalty_weight", "Weight of the R1 gradient penalty.", most=1e6
    )
    paired: bool = setting(
        False,
        "Pictures of one name show the same content in each class. "
        "Learn from those true translations, with no discriminator.",
    )
    aside: int | None = _by_preset(
        "aside",
        "Keep this many classes out of training, or a tenth if that is fewer, and measure the "
        "translations into them at each checkpoint.",
    )
    workers: int | None = setting(
        None,
        "Processes that read pictures for each device. [default: 4 for a GPU, 0 for a CPU]",
        affects_result=False,
    )

    def __post_init__(self) -> None:
        others = [n for n in (*WEIGHTS, "joint_norm") if getattr(self, n) is not None]
        others += ["paired"] * self.paired
        if self.preset is None:
            object.__setattr__(self, "preset", "small" if others else "fast")
        if self.preset == "fast" and others:
            flag = "--" + others[0].replace("_", "-")
            raise ValueError(
                f"--preset fast takes no {flag}. Leave it out, or pass --preset small."
            )
        if self.paired and self.aside:
            raise ValueError("--paired takes every class. Leave --aside out.")
        if self.paired and (given := [n for n in WEIGHTS if getattr(self, n) is not None]):
            flag = "--" + given[0].replace("_", "-")
            raise ValueError(f"--paired learns from pixels alone. Leave {flag} out.")
        defaults = PRESETS.get(self.preset, {}) | (_PAIRED if self.paired else {})
        for name, value in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        super().__post_init__()
        if self.size % 8:
            raise ValueError(f"The size must be a multiple of 8, such as 64, not {self.size}.")

    def identity(self) -> dict[str, Any]:
        """The split of a batch changes only the rounding, so a run can move to other devices."""
        return {name: value for name, value in super().identity().items() if name != "accumulate"}


@dataclass(frozen=True, kw_only=True)
class SharpenSettings(RunSettings):
    """What `funit.sharpen` takes."""

    steps: int = setting(200, "Training steps.", least=1)
    rank: int = setting(4, "Rank of each LeFT factor.", least=1)
    flip: bool = setting(True, "Learn from the shots' mirror images too.")


# The settings as keyword arguments, for editors and type checkers. A test keeps the two alike.
class FunitOptions(RunOptions, total=False):
    preset: str
    size: int
    width: int
    joint_norm: bool
    steps: int
    zoom: float
    flip: bool
    learning_rate: float
    weight_decay: float
    adversarial_weight: float
    reconstruction_weight: float
    feature_weight: float
    penalty_weight: float
    paired: bool
    aside: int | None
    workers: int | None


class SharpenOptions(RunOptions, total=False):
    steps: int
    rank: int
    flip: bool
