"""Gives the memory of freed CPU gradients back to the system.

glibc keeps a freed block of under 32 MiB, and often can't use it for the next gradient, since small allocations have
come to lie around it. Left alone, the process would grow by as much as if it had kept the gradients.
"""

from __future__ import annotations

import ctypes
import sys

_BETWEEN_TRIMS = 2**25

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    def __init__(self) -> None:
        self._freed = 0

    def will_free(self, size: int) -> None:
        """The sizes given before have been freed by now."""
        if _trim and self._freed >= _BETWEEN_TRIMS:
            _trim(ctypes.c_size_t(0))
            self._freed = 0
        self._freed += size
