"""Making new memory ready before a download.

One thread copies every download into its place. It would spend a fifth of its time on page faults,
which the threads that wait for it can take instead.
"""

from __future__ import annotations

import ctypes
import mmap
import sys

_POPULATE_WRITE = 23  # Linux 5.14 and later; an older one refuses it, which does no harm
_LEAST_BYTES = 1 << 20


def fault_in(buffer: memoryview) -> None:
    """Its content stays as it is."""
    if sys.platform == "linux" and len(buffer) >= _LEAST_BYTES:
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        before = address % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address - before), ctypes.c_size_t(before + len(buffer))
        ctypes.CDLL(None).madvise(start, size, _POPULATE_WRITE)
