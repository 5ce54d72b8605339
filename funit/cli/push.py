"""`funit push`. The token is the one of `hf auth login`, or HF_TOKEN."""

from pathlib import Path
from typing import Any

import click

import funit
from funit.cli import models
from leftmod.cli import common, hub


@click.command(cls=common.Command)
@click.argument("model")
@click.argument("repo")
@click.option("--task", help="Push this sharpened class of MODEL, and not MODEL itself.")
@hub.push_options
def push(
    model: str, repo: str, task: str | None, store: Path, as_json: bool, **options: Any
) -> None:
    """Upload a translator to the Hugging Face Hub, with a model card.

    Example: funit push ./my-translator USER/my-translator
    """
    commit = funit.push_to_hub(models.translator_with(model, task, store), repo, **options)
    common.report(as_json, {"repo": repo, "commit": commit}, f"Pushed: {commit}")
