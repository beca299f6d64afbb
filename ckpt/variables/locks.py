"""The variables' locks. A fork waits for them all, so a child never finds an update half made."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack

Lock = AbstractContextManager[object]

_making = threading.RLock()
#: Locks are taken in one order, or two threads could deadlock: outer ones first, and then by `id`.
_outer: weakref.WeakSet[Lock] = weakref.WeakSet()
_inner: weakref.WeakSet[Lock] = weakref.WeakSet()
_held_for_fork = ExitStack()


def new_lock(*, outer: bool = False) -> Lock:
    """The holder of an `outer` lock may go on to take the others."""
    lock = threading.RLock()
    with _making:
        (_outer if outer else _inner).add(lock)
    return lock


def _take_all() -> None:
    _held_for_fork.enter_context(_making)
    for lock in [*sorted(_outer, key=id), *sorted(_inner, key=id)]:
        _held_for_fork.enter_context(lock)


def _free_all() -> None:
    _held_for_fork.pop_all().close()  # emptied first, since another thread may be about to fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_free_all, after_in_child=_free_all)
