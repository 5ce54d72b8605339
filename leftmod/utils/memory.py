"""Reusing freed memory during a job.

glibc hands every large block back to the system, which must then map and clear each page again
for the next tensor. On a CPU that takes up to a third of a job's time. Settings that the user has
made in the environment are left alone.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
# Where glibc's own adjustment of the thresholds ends, in a process that has run a network.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_TUNED = any(
    name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ
)
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not _TUNED else None
_outermost = threading.Lock()


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory inside the block, and hand it back at the end."""
    if _LIBC is None or not _outermost.acquire(blocking=False):
        yield
        return
    try:
        for option, value in _KEEPING.items():
            _LIBC.mallopt(option, value)
        yield
    finally:
        for option, value in _USUAL.items():
            _LIBC.mallopt(option, value)
        _LIBC.malloc_trim(0)
        _outermost.release()
