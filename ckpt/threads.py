"""Running work on several threads.

Threads start per call. A standing pool would be dead in a forked child, and refuses work once the
interpreter starts to exit, which is when a last background save still needs it.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _ThisThread(threading.local):
    #: In a `Crew`, how many threads share the cores.
    among = 1
    #: Under `one_ahead`, takes work for the caller to do while it waits.
    idler: SimpleQueue[Callable[[], None] | None] | None = None


_this = _ThisThread()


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


def _try_to_start(thread: threading.Thread) -> None:
    """Where no new threads are to be had, the work is done with fewer."""
    handled = sys.exc_info()[1]
    try:
        thread.start()
    except RuntimeError as error:
        # A signal's exception can break a lock in `start`, which then raises this in its place.
        if error.__context__ and error.__context__ is not handled:
            raise error.__context__ from None


def for_each(work: Callable[[_Item], object], items: Sequence[_Item], threads: int) -> None:
    """Call `work` on every item. After a failure no more are started, and none is left running."""
    if threads <= _this.among or len(items) < 2:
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

    def drain_as_guest() -> None:
        with visit:
            drain()

    helpers, visit = [], threading.RLock()
    try:
        if _this.idler:
            _this.idler.put(drain_as_guest)
        for _ in range(min(threads - bool(_this.idler), len(items)) - 1):
            helpers.append(threading.Thread(target=drain, name="ckpt-io", daemon=True))
            _try_to_start(helpers[-1])
        drain()
    finally:
        waiting.clear()
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
        with visit:
            pass
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # or a reference cycle would keep the arrays alive


class _Halted(Exception):
    """Another job has failed, and its error is the one to raise."""


class Crew:
    """Runs jobs that each keep a core busy, so what they call starts no threads to no gain.

    After a failure or Ctrl-C, each stops at its next item.
    """

    def __init__(self) -> None:
        self._is_halted = False
        self._unfinished: set[int] = set()

    def has_spare_core(self) -> bool:
        """Whether each job could have a second thread, as the last and the largest may."""
        return 2 * len(self._unfinished) <= cores()

    def taking(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """The items of a job, for as long as it is wanted."""
        for item in items:
            if self._is_halted:
                raise _Halted
            yield item

    def run(self, jobs: Sequence[Callable[[], object]], threads: int) -> None:
        """Each job has the caller's context, so that abandoning a save stops them all."""
        context, running = copy_context(), [threading.RLock() for _ in jobs]
        self._unfinished.update(range(len(jobs)))
        among = max(_this.among, min(threads, len(jobs)))

        def run_one(number: int) -> None:
            with running[number], suppress(_Halted):
                before, _this.among = _this.among, among
                try:
                    context.copy().run(jobs[number])
                except BaseException:
                    self._is_halted = True
                    raise
                finally:
                    _this.among = before
                self._unfinished.remove(number)

        try:
            for_each(run_one, range(len(jobs)), threads)
        finally:  # Ctrl-C may end the wait for the threads, whose files and arrays are the caller's
            self._is_halted = True
            for lock in running:
                with lock:
                    pass


def one_ahead(items: Iterator[_Item]) -> Iterator[_Item]:
    """The items, each made on another thread while the caller uses the one before.

    The caller then helps, as one of the threads of any `for_each` in the making: a further thread
    would leave cores idle while the system moves it about. Each item has a thread of its own, so
    none is left waiting for a caller that stopped early.
    """
    chores: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
    made, failures = list(islice(items, 1)), list[BaseException]()

    def make() -> None:
        _this.idler = chores
        try:
            made.extend(islice(items, 1))
        except BaseException as error:
            failures.append(error)
        chores.put(None)

    while made:
        item, helper = [made.pop()], threading.Thread(target=make, name="ckpt-ahead", daemon=True)
        try:
            if _this.among == 1:
                _try_to_start(helper)
            yield item.pop()
            if not helper.ident:
                made.extend(islice(items, 1))
            while helper.ident and (chore := chores.get()):
                chore()
        finally:
            if helper.ident:
                helper.join()
        if failures:
            raise failures.pop()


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
            _try_to_start(helper)
        yield results() if helper.ident else map(work, items)
    finally:
        turns.put(False)
        if helper.ident:
            helper.join()
