"""The options that choose a translator."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import funit
from funit.builtin import DEFAULT_MODEL
from leftmod.store import DEFAULT_STORE, AdapterStore

if TYPE_CHECKING:
    from funit.networks import Translator

model_option = click.option(
    "--model",
    help="An official gen_*.pt file, a folder from `funit train`, or a repo on the Hub. "
    f"[default: {DEFAULT_MODEL}, or a task's own]",
)
task_option = click.option("--task", help="A class that `funit sharpen` has stored.")


def translator_with(
    model: str | None, task: str | None = None, store: str | Path = DEFAULT_STORE
) -> "Translator":
    if task is None:
        return funit.load(model or DEFAULT_MODEL)
    adapters = AdapterStore(store)
    return adapters.load(funit.load(model or adapters.base_of(task)), task)


def on_best_device(translator: "Translator") -> "Translator":
    from leftmod.utils.devices import best_device

    return translator.to(best_device())
