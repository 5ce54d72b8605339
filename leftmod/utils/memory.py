"""Reusing freed memory, in a process that is leftmod's own.

glibc hands every large block back to the system, which must then map and clear each page again
for the next tensor. On a CPU that takes up to a third of a job's time.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # From malloc.h.


def keep_freed_memory() -> None:
    """Set the allocator for good, unless the user has set it in the environment."""
    tuned = any(n.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for n in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, -1)
        mallopt(_MMAP_MAX, 0)
