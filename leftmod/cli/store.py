"""`leftmod list`, `info` and `remove`. None of them imports torch."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from leftmod.cli import common
from leftmod.store import AdapterStore
from leftmod.store.config import WEIGHTS_NAME


@click.command("list", cls=common.Command)
@common.store_option
@common.json_option
def list_tasks(store: Path, as_json: bool) -> None:
    """Show the tasks in the store.

    Example: leftmod list
    """
    adapters, entries = AdapterStore(store), []
    rows = [["TASK", "BASE", "RANK", "SIZE"]]
    for task in adapters.tasks():
        try:
            entry = _facts(adapters, task)
            rows.append([task, entry["base"], entry["rank"], f"{entry['bytes'] / 1e6:.2f} MB"])
        except (ValueError, OSError) as error:  # One bad task must not hide the others.
            entry = {"task": task, "error": str(error)}
            rows.append([task, "unreadable: see `leftmod info`", "", ""])
        entries.append(entry)
    common.report(
        as_json, {"tasks": entries}, common.table(rows) if entries else f"No tasks in {store}."
    )


@click.command(cls=common.Command)
@click.argument("task")
@common.store_option
@common.json_option
def info(task: str, store: Path, as_json: bool) -> None:
    """Show a task's base, design and training.

    Example: leftmod info sketches
    """
    adapters = AdapterStore(store)
    facts: dict[str, Any] = _facts(adapters, task) | {"base_source": adapters.base_of(task)}
    rows = [[name, value] for name, value in facts.items() if name != "training"]
    rows += [[f"training.{name}", value] for name, value in facts["training"].items()]
    common.report(as_json, facts, common.table(rows))


@click.command(cls=common.Command)
@click.argument("tasks", nargs=-1, required=True)
@common.store_option
@common.json_option
def remove(tasks: tuple[str, ...], store: Path, as_json: bool) -> None:
    """Delete tasks from the store, with their logs and checkpoints.

    Example: leftmod remove sketches
    """
    adapters, names = AdapterStore(store), list(dict.fromkeys(tasks))
    # A mistyped name comes first, so its error leaves the others in place.
    for task in sorted(
        names, key=lambda each: each in adapters or adapters.run_folder(each).exists()
    ):
        adapters.delete(task)
    common.report(as_json, {"removed": names}, f"Removed {', '.join(map(repr, names))}.")


def _facts(store: AdapterStore, task: str) -> dict[str, Any]:
    facts, folder = asdict(store.config(task)), store.folder(task)
    del facts["fingerprint"]
    return facts | {"task": task, "folder": folder, "bytes": (folder / WEIGHTS_NAME).stat().st_size}
