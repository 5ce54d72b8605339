"""The adapters in a repo on the Hub: one at its top, and any number in subfolders."""

from functools import cached_property, partial
from pathlib import PurePosixPath

from leftmod import hub
from leftmod.store.adapter import Adapter
from leftmod.store.config import CONFIG_NAME, WEIGHTS_NAME, AdapterConfig, ForeignAdapterError


class AdapterRepo(hub.Snapshot):
    @cached_property
    def configs(self) -> dict[str, AdapterConfig | None]:
        """The config in each subfolder, or None if it cannot be read. The top is "."."""
        paths = sorted(path for path in map(PurePosixPath, self.files) if path.name == CONFIG_NAME)
        self.open([*map(str, paths)], lambda: None)  # All at once, which is faster.
        configs: dict[str, AdapterConfig | None] = {}
        for path in paths:
            read = partial(AdapterConfig.read_json, self.folder / path.parent)
            try:
                configs[str(path.parent)] = self.open([str(path)], read)
            except ForeignAdapterError:
                continue
            except ValueError:  # It is explained if it is asked for.
                configs[str(path.parent)] = None
        return configs

    def folders_of(self, task: str | None) -> list[str]:
        named = (
            folder for folder, config in self.configs.items() if config and config.task == task
        )
        return sorted(named, key=lambda folder: folder != ".")

    def folder_for(self, task: str | None) -> str:
        """Return where `task` is. If it is only a local name, the repo must leave no doubt."""
        if folders := self.folders_of(task):
            return folders[0]
        if len(self.configs) == 1 or (task is None and "." in self.configs):
            return "." if "." in self.configs else next(iter(self.configs))
        raise self._missing("one task" if task is None else f"the task {task!r}")

    def read(self, subfolder: str) -> Adapter:
        folder = PurePosixPath(subfolder)
        names = [str(folder / name) for name in (CONFIG_NAME, WEIGHTS_NAME)]
        if names[0] not in self.files:
            raise self._missing(f"the subfolder {subfolder!r}")
        return self.open(names, lambda: Adapter.read(self.folder / folder), keep=True)

    def _missing(self, wanted: str) -> Exception:
        if self.outage:
            return self.outage
        if not self.configs:
            return ValueError(
                f"{self.repo_id} holds no leftmod adapter. "
                "If it is a base, open it with load_generator, or with --base."
            )
        listed = ", ".join(
            f"{repr(config.task) if config else 'an unreadable one'} (in {folder!r})"
            for folder, config in self.configs.items()
        )
        return ValueError(f"Cannot pick {wanted} from {self.repo_id}. It holds {listed}.")
