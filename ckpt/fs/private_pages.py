"""Maps of a file that a program may write to, without changing the file."""

from __future__ import annotations

import errno
import mmap
import os
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

#: Linux would otherwise refuse a file larger than memory. Python names the flag only from 3.13 on.
_HAS_USUAL_FLAGS = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 * _HAS_USUAL_FLAGS)


class _PrivatePages(mmap.mmap):
    """A page is copied when it is first written to."""


#: The maps in use, each with the status of its file.
_live: WeakKeyDictionary[mmap.mmap, os.stat_result] = WeakKeyDictionary()


def map_file(descriptor: int) -> memoryview:
    """A new map of all of the file. It is read-only if the system will not promise the copies."""
    pages: mmap.mmap
    try:
        if _NO_RESERVE:
            pages = _PrivatePages(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        else:
            pages = _PrivatePages(descriptor, 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    _live[pages] = os.fstat(descriptor)
    return memoryview(pages)


def count_maps() -> int:
    return len(_live)


def is_mapped(file: Any) -> bool:
    """Whether writing into a file object would change arrays that the program still holds."""
    with suppress(AttributeError, OSError, TypeError, ValueError):  # it has no descriptor
        maps = [_live.get(pages) for each in _live.keyrefs() if (pages := each()) is not None]
        return any(os.path.samestat(each, os.fstat(file.fileno())) for each in maps if each)
    return False


def is_privately_mapped(memory: object) -> bool:
    """Whether an array or a memoryview lies in such a map."""
    while (base := getattr(memory, "base", None)) is not None:
        memory = base
    return isinstance(memory, memoryview) and isinstance(memory.obj, _PrivatePages)
