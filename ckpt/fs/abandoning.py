"""Giving up a write from another thread, without waiting for its data to be sent.

A write notices while it sends data, and for the last time before its commit. So one that does
commit had read all its values before it was abandoned, and their memory may be reused at once.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckpt.errors import AbortedError

_PIECE_BYTES = 1 << 20
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


@contextmanager
def abandoned_by(event: threading.Event) -> Iterator[None]:
    """This thread's writes in the block fail once `event` is set."""
    token = _abandoned.set(event)
    try:
        yield
    finally:
        _abandoned.reset(token)


def is_abandoned() -> bool:
    event = _abandoned.get()
    return event is not None and event.is_set()


def stop_if_abandoned() -> None:
    if is_abandoned():
        raise AbortedError("the write was abandoned")


def until_abandoned(data: memoryview) -> Iterator[memoryview]:
    """`data` in pieces that even a slow link sends soon, if the write can be abandoned."""
    if _abandoned.get() is None:
        yield data
        return
    for start in range(0, len(data), _PIECE_BYTES):
        stop_if_abandoned()
        yield data[start : start + _PIECE_BYTES]
