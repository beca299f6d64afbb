"""Running I/O on several threads.

Threads start per call. A standing pool would be dead in a forked child, and refuses work once the
interpreter starts to exit, which is when a last background save still needs it.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Latch:
    """An event that is set once. Ctrl-C can leave a `threading.Event` locked for good."""

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, 1)):  # Ctrl-C may leave the gate held
                self._gate.release()
        return self.is_set


def cores() -> int:
    """The number of cores that this process may use: in a container, maybe not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(work: Callable[[_Item], object], items: Sequence[_Item], threads: int) -> None:
    """Call `work` on every item. After a failure no more are started, and none is left running."""
    if threads < 2 or len(items) < 2:
        for item in items:
            work(item)
        return
    waiting = deque(items)
    failures: list[BaseException] = []

    def drain() -> None:
        while not failures:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                failures.append(error)

    helpers = []
    try:
        with suppress(RuntimeError):  # no new threads to be had: do with fewer
            for _ in range(min(threads, len(items)) - 1):
                helper = threading.Thread(target=drain, name="ckpt-io", daemon=True)
                helper.start()
                helpers.append(helper)
        drain()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # or a reference cycle would keep the arrays alive


@contextmanager
def ahead(
    work: Callable[[_Item], _Result], items: Sequence[_Item], lead: int
) -> Iterator[Iterator[_Result]]:
    """`map`, on one other thread while the caller uses the earlier results.

    Work on an item starts once the caller is done with the result `lead` places before it, so
    that many buffers can be used in turn.
    """
    finished: SimpleQueue[list[_Result] | BaseException] = SimpleQueue()
    turns: SimpleQueue[bool] = SimpleQueue()

    def produce() -> None:
        try:
            for number, item in enumerate(items):
                if number >= lead and not turns.get():
                    return
                finished.put([work(item)])
        except BaseException as error:
            finished.put(error)

    def results() -> Iterator[_Result]:
        for _ in items:
            if isinstance(outcome := finished.get(), BaseException):
                raise outcome
            yield outcome[0]
            turns.put(True)

    helper = threading.Thread(target=produce, name="ckpt-ahead", daemon=True)
    try:
        if len(items) > 2 and cores() > 1:
            with suppress(RuntimeError):  # no new threads to be had
                helper.start()
        yield results() if helper.ident else map(work, items)
    finally:
        turns.put(False)
        if helper.ident:
            helper.join()
