"""Training settings. Each field gives a keyword argument, a flag, its default and its help.

This module does not import torch, so that `--help` is instant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict, get_args, get_origin, get_type_hints

from leftmod.utils.limits import MAX_RANK

MAX_SEED = 2**32 - 1
FINE_TUNING = ("finetune", "freezed", "cdc")  # These train every weight, and give a whole model.
BASELINES = (*FINE_TUNING, "styles")
DEFAULT_STEPS = {"fast": 300, "paper": 3000} | dict.fromkeys(BASELINES, 600)
DIFFUSION_STEPS = {"fast": 300, "paper": 1000}
MODE_TERMS = ("styles", "features", "images")
LEFT_SETTINGS = ("rank", "additive", "activation")
GAN_SETTINGS = {"keep_shapes": "fast", "mode_weight": "paper", "mode_terms": "paper"}  # And whose.
SMALL_SET, LEAST_PROJECTED = 2000, 32  # Pictures, and pixels a side.
PROMPT_SETTINGS = ("prompt", "prior_prompt", "prior_images", "prior_weight", "base_precision")
SAMPLING_STEPS, PRIOR_IMAGES = 20, 100
Sampler = Literal["base", "spectral"]
STRENGTH, TEXT_STRENGTH = 0.3, 0.5  # Of restyling, with no prompt and with one.
PROJECTION_STEPS = 150
DEFAULT_FEATURES, SCORED_SAMPLES = "dinov2", 1000
SCORE_EVERY, RUNNING_SAMPLES = 100, 300  # For scores during training.
DEFAULT_AUTOENCODER = "stabilityai/sd-vae-ft-mse"


def setting(
    default: Any,
    help: str,
    *,
    least: float = 0,
    most: float = math.inf,
    choices: tuple[str, ...] = (),
    affects_result: bool = True,
) -> Any:
    limits = {"least": least, "most": most, "choices": choices}
    return field(
        default=default, metadata={"help": help, "affects_result": affects_result, **limits}
    )


def takes_several(hint: Any) -> bool:
    """Tell whether a setting of this type is a list, whose flag can be repeated."""
    return any(get_origin(each) is Sequence for each in get_args(hint))


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What every run of the training loop takes."""

    batch_size: int = setting(4, "Images per step, across all devices.", least=1)
    seed: int = setting(0, "Seed of everything random in the run.", most=MAX_SEED)
    accumulate: int = setting(
        1, "Gradient accumulation: split each device's batch into this many passes.", least=1
    )
    precision: str = setting(
        "auto",
        "auto is bf16 where that is faster, and fp32 elsewhere.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    cuda_graphs: bool = setting(
        False, "On one GPU, record a step once and replay it.", affects_result=False
    )
    checkpoint_every: int = setting(
        200, "Steps between checkpoints and sample grids.", least=1, affects_result=False
    )
    log_with: Sequence[Any] | None = setting(
        None,
        "One of Accelerate's trackers, such as wandb or mlflow. Repeat it for several. "
        "[default: tensorboard, if it is installed]",
        affects_result=False,
    )

    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for entry in fields(self):
            value, rule = getattr(self, entry.name), entry.metadata
            name = entry.name.replace("_", " ")
            if takes_several(hints[entry.name]) and value is not None:
                several = tuple(value) if isinstance(value, list | tuple) else (value,)
                object.__setattr__(self, entry.name, several or None)
            if rule["choices"] and value not in (*rule["choices"], entry.default):
                raise ValueError(f"Unknown {name} {value!r}. Choose {', '.join(rule['choices'])}.")
            if isinstance(value, int | float) and not rule["least"] <= value <= rule["most"]:
                upper = "or more" if rule["most"] == math.inf else f"to {rule['most']}"
                raise ValueError(f"The {name} must be {rule['least']} {upper}, not {value}.")

    def given(self, *names: str) -> list[str]:
        """Return those of the named settings that differ from their defaults."""
        defaults = {entry.name: entry.default for entry in fields(self)}
        return [name for name in names if getattr(self, name) != defaults[name]]

    def identity(self) -> dict[str, Any]:
        """Return the settings that a run must keep in order to resume."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata["affects_result"]}


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings):
    """What `leftmod.train` takes."""

    recipe: str = setting(
        "fast",
        "paper is the published method, which on a GAN downloads VGG-16. The rest are baselines.",
        choices=tuple(DEFAULT_STEPS),
    )
    steps: int | None = setting(
        None,
        "Training steps. [default: {fast} for fast, {paper} for paper and {styles} for a baseline"
        "".format(**DEFAULT_STEPS)
        + "; {fast} and {paper} on a diffusion base]".format(**DIFFUSION_STEPS),
        least=1,
    )
    learning_rate: float | None = setting(
        None,
        "The generator's highest rate. Its other rates keep their ratios. [default: the recipe's]",
        least=1e-12,
        most=10,
    )
    include: Sequence[str] | None = setting(
        None, "Adapt only the layers whose names match this glob. It can be repeated."
    )
    exclude: Sequence[str] | None = setting(
        None, "Leave out the layers whose names match this glob. It can be repeated."
    )
    rank: int = setting(1, "Rank of each LeFT factor.", least=1, most=MAX_RANK)
    additive: bool = setting(True, "Learn the additive terms too.")
    activation: str = setting(
        "relu",
        "Activation in the modulators of convolutions: "
        "relu, identity, sigmoid, tanh, leaky_relu, gelu or silu.",
    )
    flip: bool | None = setting(
        None,
        "Mirror half of the training images. [default: yes, except for fast on a GAN, or on a "
        "diffusion base that draws one way round]",
    )
    keep_shapes: bool | None = setting(
        None,
        "For fast on a GAN: keep the outlines of the base's figures, or let them change into "
        "another kind of subject. [default: keep them]",
    )
    mode_weight: float | None = setting(
        None, "For paper on a GAN: the weight of mode seeking. [default: 1]", most=1000
    )
    mode_terms: str | None = setting(
        None,
        f"For paper on a GAN: the terms of the mode seeking loss. "
        f"[default: {','.join(MODE_TERMS)}]",
    )
    prompt: str | None = setting(
        None,
        "For a text-to-image base: the caption of each picture that has none in NAME.txt or "
        "metadata.jsonl. It is stored with the task, as what to draw by default.",
    )
    prior_prompt: Sequence[str] | None = setting(
        None, "Prior preservation: keep drawing this prompt as the base does. It can be repeated."
    )
    prior_images: int | None = setting(
        None, f"The base's pictures of those prompts, in all. [default: {PRIOR_IMAGES}]", least=1
    )
    prior_weight: float | None = setting(None, "The weight of their loss. [default: 1]", most=1000)
    base_precision: str | None = setting(
        None,
        "For a text-to-image base: what its frozen denoiser is stored in. [default: as it is]",
        choices=("bf16", "fp16", "fp8"),
    )
    gradient_checkpointing: bool = setting(
        False, "For a diffusion base: recompute activations, to save memory.", affects_result=False
    )
    compile: bool = setting(
        False,
        "For --recipe fast: run the generator under torch.compile, and on one GPU as CUDA graphs.",
        affects_result=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prior_prompt and (given := self.given("prior_images", "prior_weight")):
            raise ValueError(f"--{given[0].replace('_', '-')} needs a --prior-prompt. Pass one.")
        if self.compile:
            if self.recipe != "fast":  # torch.compile takes no second derivatives.
                raise ValueError("--compile is for --recipe fast. Pass that, or leave it out.")
            object.__setattr__(self, "cuda_graphs", True)
        for flag, recipe in self.gan_flags.items():
            if recipe != self.recipe:
                raise ValueError(f"{flag} is for --recipe {recipe}. Pass that, or leave it out.")
        if self.recipe in BASELINES and (given := self.given(*LEFT_SETTINGS)):
            raise ValueError(f"--recipe {self.recipe} has no LeFT factors. Leave --{given[0]} out.")
        if unknown := self.sought.difference(MODE_TERMS):
            raise ValueError(
                f"Unknown mode term {min(unknown)!r}. "
                f"Choose among {', '.join(MODE_TERMS)}, with commas between them."
            )

    @property
    def design(self) -> dict[str, Any]:
        """The settings that go to `wrap`."""
        names = (*LEFT_SETTINGS, "include", "exclude")
        return {name: getattr(self, name) for name in names}

    @property
    def gan_flags(self) -> dict[str, str]:
        """The flags that were given and that only one GAN recipe takes, each with that recipe."""
        return {
            "--" + name.replace("_", "-"): recipe
            for name, recipe in GAN_SETTINGS.items()
            if getattr(self, name) is not None
        }

    @property
    def sought(self) -> set[str]:
        terms = MODE_TERMS if self.mode_terms is None else self.mode_terms.split(",")
        return {term.strip() for term in terms}


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(RunSettings):
    """What `leftmod.pretrain` takes."""

    arch: str = setting("stylegan2", "stylegan2, styleswin, ldm, ddpm, or a plug-in's backbone.")
    size: int = setting(64, "Image size in pixels, a power of two.", least=8, most=1024)
    width: int = setting(
        24, "Number of channels at full resolution. It doubles at each lower one.", least=2
    )
    max_width: int = setting(128, "The most channels that a layer has.", least=2)
    z_dim: int = setting(64, "Dimension of the latent z.", least=1)
    w_dim: int = setting(256, "Dimension of the intermediate latent w.", least=1)
    mapping_depth: int = setting(5, "Number of layers in the mapping network.", least=2)
    batch_size: int = setting(16, "Images per step, across all devices.", least=1)
    steps: int = setting(2000, "Adversarial or denoising steps.", least=1)
    flip: bool | None = setting(None, "Mirror half of the training images. [default: no]")
    augment: bool | None = setting(
        None,
        "Show a GAN's discriminator recoloured, shifted and cut-out images. "
        f"[default: with fewer than {SMALL_SET:,} pictures]",
        affects_result=False,  # The run records what was chosen.
    )
    projected: bool | None = setting(
        None,
        "Add a second discriminator on a pretrained ResNet-18's features, with which a GAN learns "
        f"far sooner. [default: from {LEAST_PROJECTED} px, if it can be downloaded]",
        affects_result=False,
    )
    warm_up_steps: int = setting(
        12_000, "With --traits: steps of the generator's warm-up.", least=1
    )
    traits: str | None = setting(
        None,
        "A CSV file of each picture's traits, which gives a GAN a head start.",
        affects_result=False,  # Its content does, and its path does not.
    )
    autoencoder: str | None = setting(
        None,
        f"For ldm: a diffusers autoencoder's folder or repo. [default: {DEFAULT_AUTOENCODER}]",
        affects_result=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size.bit_count() != 1:
            raise ValueError(f"The size must be a power of two, such as 64, not {self.size}.")

    @property
    def architecture_flags(self) -> list[str]:
        """The flags that were given and that describe a new network."""
        names = ("arch", "size", "width", "max_width", "z_dim", "w_dim", "mapping_depth")
        given = self.given(*names, "traits", "autoencoder")
        return ["--" + name.replace("_", "-") for name in given]

    def widths(self, narrowest: int, multiple: int = 1) -> tuple[int, ...]:
        """Return the channels at 4, 8, 16... pixels, rounded up to a multiple."""
        levels = reversed(range(self.size.bit_length() - 2))
        widths = (min(narrowest << level, self.max_width) for level in levels)
        return tuple(math.ceil(width / multiple) * multiple for width in widths)


# The settings as keyword arguments, for editors and type checkers. A test keeps the two alike.
class RunOptions(TypedDict, total=False):
    batch_size: int
    seed: int
    accumulate: int
    precision: str
    cuda_graphs: bool
    checkpoint_every: int
    log_with: Sequence[Any] | None


class TrainOptions(RunOptions, total=False):
    recipe: str
    steps: int | None
    learning_rate: float | None
    include: Sequence[str] | None
    exclude: Sequence[str] | None
    rank: int
    additive: bool
    activation: str
    flip: bool | None
    keep_shapes: bool | None
    mode_weight: float | None
    mode_terms: str | None
    prompt: str | None
    prior_prompt: Sequence[str] | None
    prior_images: int | None
    prior_weight: float | None
    base_precision: str | None
    gradient_checkpointing: bool
    compile: bool


class PretrainOptions(RunOptions, total=False):
    arch: str
    size: int
    width: int
    max_width: int
    z_dim: int
    w_dim: int
    mapping_depth: int
    steps: int
    flip: bool | None
    augment: bool | None
    projected: bool | None
    warm_up_steps: int
    autoencoder: str | None
