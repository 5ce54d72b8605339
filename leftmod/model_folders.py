"""The folder that a run writes its model to, on the main process's machine."""

from collections.abc import Callable
from pathlib import Path

from leftmod.base_repos import MARKS
from leftmod.training.processes import from_main


def require_no_model(out: Path, overwrite: bool) -> None:
    if not overwrite and from_main(lambda: any((out / name).exists() for name in MARKS)):
        raise FileExistsError(f"{out} holds a model. Choose another --out, or pass --overwrite.")


def replace_model(out: Path, save: Callable[[], None]) -> None:
    def job() -> None:
        for name in MARKS:  # So that a crash cannot pass off a mix of two models as one.
            (out / name).unlink(missing_ok=True)
        save()

    from_main(job)
