"""From `--task`, `--base` and `--store` to a generator that has those tasks."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, Any, get_args

import click

import leftmod
from leftmod.backbones import backbones
from leftmod.builtin import DEFAULT_BASE
from leftmod.settings import SAMPLING_STEPS, Sampler
from leftmod.store import AdapterStore

if TYPE_CHECKING:
    import torch
    from torch import nn

Callback = Callable[..., Any]
base_option = click.option(
    "--base", help=f"The base. [default: the tasks' own, or {DEFAULT_BASE} with no task]"
)
_seed_option = click.option("--seed", default=0, help="The first image's seed.")
_truncation_option = click.option(
    "--truncation", default=1.0, help="Truncation psi. Below 1, it trades variety for quality."
)
_steps_option = click.option(
    "--steps",
    type=click.IntRange(1),
    help=f"Sampling steps of a diffusion base. [default: {SAMPLING_STEPS}]",
)
_sampler_option = click.option(
    "--sampler",
    type=click.Choice(get_args(Sampler)),
    help="For diffusion on pixels, spectral needs fewer steps. [default: base]",
)
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _dtype(_context: click.Context, _option: click.Parameter, name: str) -> "torch.dtype | None":
    if name == "auto":
        return None

    import torch

    return getattr(torch, _DTYPES[name])


_precision_option = click.option(
    "--precision",
    "dtype",
    type=click.Choice(["auto", *_DTYPES]),
    default="auto",
    callback=_dtype,
    help="What the generator computes in. auto is bf16 where that is faster, and else fp32.",
)


def prompt_options(command: Callback) -> Callback:
    """Add the flags of a text-to-image base."""
    for option in (
        click.option("--guidance", type=float, help="Guidance scale. [default: the pipeline's]"),
        click.option("--negative-prompt", help="What a text-to-image base should not draw."),
        click.option("--prompt", help="What a text-to-image base draws. [default: the task's own]"),
    ):
        command = option(command)
    return command


def sampling_options(command: Callback, noise: str = "stored") -> Callback:
    """Add `--seed`, and the flags that go to `generate`. `noise` is the default of `--noise`."""
    noise_option = click.option(
        "--noise",
        type=click.Choice(["stored", "random"]),
        default=noise,
        help="StyleGAN2's noise maps: the base's own, or new ones that follow from each seed.",
    )
    command = _sampler_option(noise_option(_precision_option(prompt_options(command))))
    return _seed_option(_truncation_option(_steps_option(command)))


def task_option(help: str) -> Callable[[Callback], Callback]:
    metavar = "TASK[:WEIGHT][@FROM-TO]"
    return click.option("--task", "arguments", multiple=True, metavar=metavar, help=help)


blend_option = task_option(
    "A stored task, perhaps only in the layers of FROM to TO pixels. "
    "Repeat it for a blend, or leave it out for the base alone."
)


@dataclass
class Choice:
    """The arguments of `set_adapter`, or else the task that is a whole `model`."""

    weights: dict[str, float] = field(default_factory=dict)
    resolutions: dict[str, tuple[int, int]] = field(default_factory=dict)
    model: str | None = None

    def base(self, given: str | None, store: AdapterStore) -> str | None:
        if self.model:
            return str(store.model_folder(self.model))
        return given or next(map(store.base_of, self.weights), None)

    def activate(self, generator: "nn.Module") -> None:
        leftmod.set_adapter(generator, self.weights, resolutions=self.resolutions)


def choice_of(arguments: Iterable[str], store: AdapterStore) -> Choice:
    """Parse `TASK[:WEIGHT][@FROM-TO]` arguments. A stored task's whole name always wins."""
    choice = Choice()
    for argument in arguments:
        task, weight, span = argument, 1.0, None
        if task not in store and (match := re.fullmatch(r"(.+)@(\d+)-(\d+)", task, re.DOTALL)):
            task, span = match[1], (int(match[2]), int(match[3]))
        if task not in store and ":" in task:
            task, _, number = task.rpartition(":")
            try:
                weight = float(number)
            except ValueError:
                raise ValueError(
                    f"{argument!r} is not a task in {store.path}, and {number!r} is not a weight. "
                    "Write TASK or TASK:WEIGHT, as in sketches:0.5 or sketches:0.5@32-64."
                ) from None
        if task in choice.weights and choice.resolutions.get(task) != span:
            raise ValueError(f"The task {task!r} is given two ranges of layers. Give it one.")
        choice.weights[task] = choice.weights.get(task, 0) + weight
        choice.resolutions |= {task: span} if span else {}
    return choice


def generator_with(tasks: Iterable[str], base: str | None, store: AdapterStore) -> "nn.Module":
    """Open the base on the best device, with the tasks loaded."""
    bases = {task: store.base_of(task) for task in tasks}
    for task, command in _for_other_commands(bases, store).items():
        raise ValueError(f"{task!r} is not a generator's task. Pass it to {command} --task.")
    generator = leftmod.load_generator(base or next(iter(bases.values()), DEFAULT_BASE))

    from leftmod.utils.devices import best_device

    return store.load_all(generator, bases).to(best_device())


def result_of(arguments: Sequence[str], store: AdapterStore) -> Choice:
    """As `choice_of`, but one argument alone may name a baseline's whole model."""
    if len(arguments) == 1 and store.has_model(arguments[0]):
        return Choice(model=arguments[0])
    return choice_of(arguments, store)


def blended_generator(
    arguments: Sequence[str], base: str | None, store: AdapterStore
) -> "nn.Module":
    choice = result_of(arguments, store)
    generator = generator_with(choice.weights, choice.base(base, store), store)
    choice.activate(generator)
    return generator


def each_alone(
    arguments: Iterable[str], base: str | None, store: AdapterStore
) -> tuple["nn.Module", dict[str, Choice]]:
    """Return a generator and a choice for each argument, or with none, for each stored task."""
    choices = {each: choice_of([each], store) for each in arguments or drawing_tasks(store)}
    if not choices:
        raise ValueError(
            f"{store.path} holds no tasks. Run leftmod-train, or pass another --store."
        )
    chosen = [task for each in choices.values() for task in each.weights]
    return generator_for(chosen, base, store), choices


def generator_for(tasks: Iterable[str], base: str | None, store: AdapterStore) -> "nn.Module":
    """As `generator_with`, for tasks that the user may not have picked one by one."""
    bases = {task: store.base_of(task) for task in tasks}
    if base is None and len(set(bases.values())) > 1:
        listed = ", ".join(f"{task} ({source})" for task, source in bases.items())
        raise ValueError(f"These tasks have different bases: {listed}. Choose some with --task.")
    return generator_with(bases, base, store)


def generators_for(
    choices: Mapping[str, Choice], base: str | None, store: AdapterStore
) -> dict[str, "nn.Module"]:
    """Return a generator for each choice. Those of one base share it."""
    groups: dict[str | None, list[str]] = {}
    for name, choice in choices.items():
        groups.setdefault(choice.base(base, store), []).append(name)
    generators: dict[str, nn.Module] = {}
    for source, names in groups.items():
        chosen = [task for name in names for task in choices[name].weights]
        generators |= dict.fromkeys(names, generator_with(chosen, source, store))
    return generators


def drawing_tasks(store: AdapterStore) -> list[str]:
    others = _for_other_commands(tasks := store.tasks(), store)
    return [task for task in tasks if task not in others]


def _for_other_commands(tasks: Iterable[str], store: AdapterStore) -> dict[str, str]:
    """Return the tasks that a plug-in keeps for a command of its own, each with that command."""
    pairs = product({task: store.config(task) for task in tasks}.items(), backbones())
    return {task: name for (task, config), each in pairs if (name := each.command_for(config))}
