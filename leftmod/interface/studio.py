"""The generator that the playground's visitors share, kept in step with a store."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from leftmod.adapters import bare, delete_adapter, list_adapters, shared_copy, unwrap, use_adapter
from leftmod.models.text_to_image import TextToImage
from leftmod.store import AdapterStore
from leftmod.utils.origin import base_name

logger = logging.getLogger("leftmod")


class Studio:
    def __init__(self, generator: nn.Module, store: AdapterStore | None, hidden: set[str]) -> None:
        self.generator, self.store, self.hidden = generator, store, hidden
        self.prompted = isinstance(bare(generator), TextToImage)
        self._lock = threading.Lock()  # A task cannot be replaced while it draws.
        # The checksum of each task that came from the store.
        self._loaded = {task: "" for task in list_adapters(generator) if store and task in store}

    def tasks(self) -> list[str]:
        """Return the tasks on offer, after taking up what has changed in the store."""
        with self._lock:
            if self.store:
                self._follow(self.store)
            return sorted(list_adapters(self.generator))

    def _follow(self, store: AdapterStore) -> None:
        for task in sorted({*store.tasks(), *self._loaded} - self.hidden):
            try:
                config = store.config(task) if task in store else None
                if config and config.checksum == self._loaded.get(task):
                    continue
                if known := self._loaded.pop(task, None) is not None:
                    delete_adapter(self.generator, task)
                if config and (known or config.base == base_name(self.generator)):
                    store.load(self.generator, task)
                    self._loaded[task] = config.checksum
            except (ValueError, OSError) as error:
                logger.warning("Leaving out %r: %s", task, error)

    def base(self) -> nn.Module:
        """Return the base alone, on the same weights, for long work that holds up no one else."""
        with self._lock:
            return unwrap(shared_copy(self.generator))

    @contextmanager
    def blending(self, weights: Mapping[str, float]) -> Iterator[nn.Module]:
        with self._lock, use_adapter(self.generator, weights):
            yield self.generator
