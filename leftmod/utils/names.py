"""Lists of names in messages."""

from collections.abc import Sequence

SHOWN = 20


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - SHOWN:,} more" if len(names) > SHOWN else ""
    return ", ".join(names[:SHOWN]) + more
