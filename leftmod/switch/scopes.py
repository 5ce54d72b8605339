"""Which tasks apply in this thread or asyncio task, now and when a backward pass's graph was made.

A switch has an active choice, which all threads share. A scope overrides it in one context.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor, UntypedStorage, nn

from leftmod.modulators import Modulator
from leftmod.utils import private
from leftmod.utils.modes import LOCK

MAX_CHANGES = 256  # Between a forward pass and its recomputation.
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
        self.in_backward = private.running_node_number() is not None
        OPEN.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with LOCK:
            OPEN.discard(self)

    @contextmanager
    def entered(self) -> Iterator[None]:
        before = _scopes.get()
        note_change(list(self.choices))
        _scopes.set((self, *before))
        try:
            yield
        finally:
            note_change(list(self.choices))
            _scopes.set(before)


class _Change(NamedTuple):
    thread: int
    node: int  # The number of the first autograd node that was made after it.
    before: dict[weakref.ref[Any], Mapping[str, float]]


OPEN: set[Scope] = set()
_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("leftmod_scopes", default=())
_changes: ContextVar[tuple[_Change, ...]] = ContextVar("leftmod_changes", default=())


def scoped(switch: nn.Module, scopes: Iterable[Scope] | None = None) -> Choice | None:
    """Return the innermost scope's choice for a switch."""
    for scope in _scopes.get() if scopes is None else scopes:
        if choice := scope.choices.get(switch):
            return choice
    return None


def note_change(switches: Iterable[Any]) -> None:
    """Record the switches' blends, which are about to change."""
    if private.running_node_number() is None:
        before = {weakref.ref(each): (scoped(each) or each).blend for each in switches}
        change = _Change(threading.get_ident(), private.next_node_number(), before)
        _changes.set((*own_changes(), change)[-MAX_CHANGES:])


def own_changes() -> tuple[_Change, ...]:
    """Drop the changes that came with another thread's context, since its nodes count apart."""
    if (changes := _changes.get()) and changes[0].thread != threading.get_ident():
        _changes.set(changes := ())
    return changes


def recomputed(switch: nn.Module, node: int) -> Choice | Mapping[str, float] | None:
    """Return the choice or the blend under which a node was made, or None for the active one."""
    if own := scoped(switch, (scope for scope in _scopes.get() if scope.in_backward)):
        return own
    context = private.context_of_backward()
    changes, key = context.get(_changes, ()), weakref.ref(switch)
    if len(changes) == MAX_CHANGES and changes[0].node > node:
        raise RuntimeError(
            f"Tasks were switched over {MAX_CHANGES} times since this checkpointed forward pass, "
            "so its task is no longer known. Call backward sooner."
        )
    since = (each.before[key] for each in changes if each.node > node and key in each.before)
    return next(since, scoped(switch, context.get(_scopes, ())))
