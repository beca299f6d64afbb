"""Maps of a file that a program may write to, without changing the file."""

from __future__ import annotations

import errno
import mmap
import os
import sys

#: Linux would otherwise refuse a file larger than memory. Python names the flag only from 3.13 on.
_HAS_USUAL_FLAGS = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 * _HAS_USUAL_FLAGS)


class _PrivatePages(mmap.mmap):
    """A page is copied when it is first written to."""


def map_file(descriptor: int) -> memoryview:
    """A new map of all of the file. It is read-only if the system will not promise the copies."""
    try:
        if _NO_RESERVE:
            return memoryview(_PrivatePages(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE))
        return memoryview(_PrivatePages(descriptor, 0, access=mmap.ACCESS_COPY))
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def is_privately_mapped(memory: object) -> bool:
    """Whether an array or a memoryview lies in such a map."""
    while (base := getattr(memory, "base", None)) is not None:
        memory = base
    return isinstance(memory, memoryview) and isinstance(memory.obj, _PrivatePages)
