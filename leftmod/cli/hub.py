"""`leftmod push` and `pull`. The token is the one of `hf auth login`, or HF_TOKEN."""

from pathlib import Path
from typing import Any

import click

import leftmod
from leftmod.builtin import BASES
from leftmod.cli import common, tasks
from leftmod.store import AdapterStore


def push_options(command: tasks.Callback) -> tasks.Callback:
    for option in reversed(
        [
            click.option(
                "--subfolder", help="Where in the repo. [default: the top, if that is free]"
            ),
            click.option("--revision", help="The branch. [default: main]"),
            click.option("--private/--public", default=True, help="Whether the repo is private."),
            click.option("--license", help="One of the Hub's identifiers, such as cc-by-4.0."),
            click.option(
                "--picture", type=common.PATH, help="A picture for the card, in place of samples."
            ),
            click.option("--overwrite", is_flag=True, help="Replace another model that is there."),
            common.store_option,
            common.json_option,
        ]
    ):
        command = option(command)
    return command


@click.command(cls=common.Command)
@click.argument("task")
@click.argument("repo")
@tasks.base_option
@tasks.prompt_options
@push_options
def push(
    task: str, repo: str, base: str | None, store: Path, as_json: bool, **options: Any
) -> None:
    """Upload a task, or a base, to the Hugging Face Hub with a model card.

    \b
    Examples:
      leftmod push sketches USER/sketches
      leftmod push ./my-base USER/my-base
    """
    from leftmod.jobs.load import holds_a_model

    adapters = AdapterStore(store)
    model: Any
    if task not in adapters and (task in BASES or holds_a_model(Path(task).expanduser())):
        model = leftmod.load_generator(task)
    else:
        model = tasks.generator_with([task], base, adapters)
    commit = leftmod.push_to_hub(model, repo, **options)
    common.report(as_json, {"repo": repo, "commit": commit}, f"Pushed: {commit}")


@click.command(cls=common.Command)
@click.argument("repo")
@click.option("--task", help="The task to take, or a name for the repo's only one. [default: all]")
@click.option("--subfolder", help="Pull only the adapter in this folder of the repo.")
@click.option("--revision", help="A branch, tag or commit. [default: main]")
@common.store_option
@common.overwrite_option
@common.json_option
def pull(repo: str, as_json: bool, **options: Any) -> None:
    """Download a repo's tasks from the Hugging Face Hub into the store.

    Example: leftmod pull USER/sketches
    """
    names, commit = leftmod.pull(repo, **options)
    text = f"Pulled {', '.join(map(repr, names))} from {repo} at {commit}."
    common.report(as_json, {"tasks": names, "revision": commit}, text)
