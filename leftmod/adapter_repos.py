"""The adapters in a repo on the Hub: one at its top, and any number in subfolders."""

from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath

from leftmod import hub
from leftmod.adapter_config import CONFIG_NAME, WEIGHTS_NAME, AdapterConfig, ForeignAdapterError
from leftmod.adapter_files import Adapter


class AdapterRepo(hub.Snapshot):
    @cached_property
    def tasks(self) -> dict[str, str]:
        """The name of the task in each subfolder. The top is "."."""
        configs = [path for path in map(PurePosixPath, self.files) if path.name == CONFIG_NAME]

        def read() -> dict[str, str]:
            tasks = {}
            for folder in sorted(path.parent for path in configs):
                with suppress(ForeignAdapterError):
                    tasks[str(folder)] = AdapterConfig.read_json(self.folder / folder).task
            return tasks

        return self.open([*map(str, configs)], read)

    def folders_of(self, task: str | None) -> list[str]:
        return sorted((f for f, name in self.tasks.items() if name == task), key=lambda f: f != ".")

    def folder_for(self, task: str | None) -> str:
        """Return where `task` is. If it is only a local name, the repo must leave no doubt."""
        if folders := self.folders_of(task):
            return folders[0]
        if len(self.tasks) == 1 or (task is None and "." in self.tasks):
            return "." if "." in self.tasks else next(iter(self.tasks))
        raise self._missing("one task" if task is None else f"the task {task!r}")

    def read(self, subfolder: str) -> Adapter:
        folder = PurePosixPath(subfolder)
        if str(folder) not in self.tasks:
            raise self._missing(f"the subfolder {subfolder!r}")
        names = [str(folder / name) for name in (CONFIG_NAME, WEIGHTS_NAME)]
        return self.open(names, lambda: Adapter.read(self.folder / folder))

    def _missing(self, wanted: str) -> Exception:
        if self.outage:
            return self.outage
        if not self.tasks:
            return ValueError(
                f"{self.repo_id} holds no leftmod adapter. "
                "If it is a base, open it with load_generator, or with --base."
            )
        listed = ", ".join(f"{task!r} (in {folder!r})" for folder, task in self.tasks.items())
        return ValueError(f"Cannot pick {wanted} from {self.repo_id}. Name one of: {listed}.")
