"""`leftmod playground`."""

import signal
import statistics
from pathlib import Path

import click

from leftmod.cli import common, tasks
from leftmod.store import AdapterStore
from leftmod.utils.origin import shared_name


@click.command(cls=common.Command)
@click.option("--task", "names", multiple=True, help="A task to offer. [default: all of one base]")
@tasks.base_option
@click.option("--port", type=click.IntRange(1, 65535), help="[default: the first free from 7860]")
@common.store_option
def playground(names: tuple[str, ...], base: str | None, port: int | None, store: Path) -> None:
    """Train and blend tasks, restyle a picture and translate, on a page for this machine alone.

    Example: leftmod playground
    """
    from leftmod import interface

    interface.gradio()  # A missing extra shows before the base is opened.
    adapters = AdapterStore(store)
    if not adapters.path.exists():
        click.echo(f"The store {store} does not exist yet. Training a task makes it.", err=True)
    generator = tasks.generator_for(names or _of_one_base(adapters, base), base, adapters)
    hidden = {*adapters.tasks()} - {*names} if names else ()
    for each in signal.Signals:
        if each.name in ("SIGTERM", "SIGHUP") and signal.getsignal(each) != signal.SIG_IGN:
            signal.signal(each, _exit)
    try:
        interface.serve(interface.playground(generator, adapters, hidden=hidden), port)
    except OSError as error:
        if "empty port" not in str(error):
            raise
        raise OSError(f"The port {port or 7860} is in use. Pass another --port.") from error


def _exit(*_: object) -> None:
    """Leave in order, so that uploads are deleted."""
    raise SystemExit


def _of_one_base(store: AdapterStore, base: str | None) -> list[str]:
    """Return the tasks of `base`, or else those of the base that has the most."""
    bases = {task: store.config(task).base for task in tasks.drawing_tasks(store)}
    if base is None:
        wanted = statistics.mode(bases.values()) if bases else None
    else:
        wanted = shared_name(str(Path(base).resolve()) if Path(base).exists() else base)
    if others := [task for task in bases if bases[task] != wanted]:
        click.echo(f"Leaving out {others}, of other bases. Choose them with --task.", err=True)
    return [task for task in bases if bases[task] == wanted]
