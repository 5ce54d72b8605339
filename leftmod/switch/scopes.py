"""Which tasks apply in this thread or asyncio task, or in a forward pass that is recomputed.

A switch has an active choice, which all threads share. A scope overrides it in one context.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

from torch import Tensor, UntypedStorage, nn

from leftmod.modulators import Modulator
from leftmod.utils import private
from leftmod.utils.modes import LOCK

Kept = weakref.WeakKeyDictionary[UntypedStorage, tuple[Tensor, Any]]


@dataclass(eq=False, slots=True)
class Choice:
    """What one switch applies. `strengths` is None for one task at full strength.

    In a scope, `kept` has the last result. That goes with the base's memory, as when a layer is
    offloaded, and is given up once the factors are seen to train.
    """

    blend: Mapping[str, float] = field(default_factory=dict)
    modulators: tuple[Modulator, ...] = ()
    strengths: Tensor | None = None
    kept: Kept | None = None


class Scope:
    """A model's choices, for as long as the scope is open. They apply wherever it is entered."""

    def __init__(self, model: nn.Module, choices: dict[Any, Choice]) -> None:
        self.layers, self.choices = set(model.modules()), choices
        self.regions = [*chain(*private.checkpointed_regions())]  # Those that it lies inside.
        OPEN.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with LOCK:
            OPEN.discard(self)

    @contextmanager
    def entered(self) -> Iterator[None]:
        _scopes.set((self, *(before := _scopes.get())))
        try:
            yield
        finally:
            _scopes.set(before)

    def is_inside(self, region: private.Notes) -> bool:
        return any(each is region for each in self.regions)


OPEN: set[Scope] = set()
_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("leftmod_scopes", default=())


def scope_of(switch: nn.Module) -> Scope | None:
    """Return the innermost scope that has a choice for a switch."""
    return next((scope for scope in _scopes.get() if switch in scope.choices), None)


def resolve(switch: nn.Module, active: Callable[[], Choice]) -> Choice:
    """Return a switch's choice here, and note it for any recomputation of this forward pass.

    A scope that is opened inside a checkpointed region is opened again when that is recomputed.
    """
    scope, (running, recomputing) = scope_of(switch), private.checkpointed_regions()
    for region in recomputing:
        if scope and scope.is_inside(region):
            break
        if choice := region.get(switch):
            for each in running:
                each.setdefault(switch, choice)
            return choice
    choice = scope.choices[switch] if scope else active()
    for region in running:
        if not (scope and scope.is_inside(region)):
            region.setdefault(switch, choice)
    return choice
