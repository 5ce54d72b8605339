"""`leftmod playground`."""

from pathlib import Path

import click

from leftmod.cli import common, tasks
from leftmod.store import AdapterStore


@click.command(cls=common.Command)
@click.option("--task", "names", multiple=True, help="A task to offer. [default: every task]")
@tasks.base_option
@click.option("--port", type=click.IntRange(1, 65535), help="[default: the first free from 7860]")
@common.store_option
def playground(names: tuple[str, ...], base: str | None, port: int | None, store: Path) -> None:
    """Blend tasks, restyle a picture and translate, on a page that only this machine can open.

    Example: leftmod playground
    """
    from leftmod import interface

    interface.gradio()  # A missing extra shows before the base is opened.
    adapters = AdapterStore(store)
    generator = tasks.generator_for(names or tasks.drawing_tasks(adapters), base, adapters)
    interface.serve(interface.playground(generator), port)
