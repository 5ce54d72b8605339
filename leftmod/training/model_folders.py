"""The folder that a run writes its model or adapter to, on the main process's machine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from leftmod.formats.base_repos import MARKS
from leftmod.store import AdapterStore
from leftmod.training.checkpoint import FILE_NAME as CHECKPOINT_NAME
from leftmod.training.processes import from_main, held_by_main
from leftmod.utils.files import exclusively, remove_scratch, replacing


def require_no_model(out: Path, overwrite: bool) -> None:
    if not overwrite and from_main(lambda: any((out / name).exists() for name in MARKS)):
        raise FileExistsError(f"{out} holds a model. Choose another --out, or pass --overwrite.")


@contextmanager
def training_into(out: Path, overwrite: bool) -> Iterator[None]:
    """Keep the folder to this run."""
    with held_by_main(exclusively(out / ".lock", f"Another process is training into {out}")):
        require_no_model(out, overwrite)  # One may have finished since this run began.
        yield


@contextmanager
def training_task(
    store: AdapterStore, task: str, overwrite: bool, save: Callable[[], None]
) -> Iterator[None]:
    """Keep a task to this run. If the block succeeds, `save` it, and drop the checkpoint."""
    with held_by_main(store.training(task, overwrite)):
        yield
        from_main(save)
        from_main(lambda: (store.run_folder(task) / CHECKPOINT_NAME).unlink(missing_ok=True))


def replace_model(out: Path, save: Callable[[Path], None]) -> None:
    """An old model stays until the new one is whole on disk."""

    def job() -> None:
        remove_scratch(out)
        # The old marks go first, so that a crash cannot pass off a mix of two models as one.
        with replacing(out, outdated=[out / name for name in MARKS]) as scratch:
            save(scratch)

    from_main(job)
