"""A large bundle as a few shards, written at once: the kernel lets one writer into a file.

The shards depend on the tensors' sizes alone, so a save is the same on every machine.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from itertools import accumulate
from typing import TypeVar

from ckpt.threads import cores, on_all_cores

#: A shard of this size is halved, up to three times over.
_LARGE_BYTES = 128 << 20
_HALVINGS = 3

_Item = TypeVar("_Item")


def dealt(sizes: Sequence[int], halvings: int = _HALVINGS) -> list[int]:
    """How many of the tensors each shard takes. None is cut, since slices cannot be mapped."""
    if halvings and (total := sum(sizes)) >= _LARGE_BYTES:
        ends = list(accumulate(sizes))
        middle = bisect_left(ends, total / 2)
        cut = middle + (ends[middle] - sizes[middle] / 2 <= total / 2)
        halves = sizes[:cut], sizes[cut:]
        if min(map(sum, halves)) >= _LARGE_BYTES / 16:  # or the smaller is not worth a file
            return [count for half in halves for count in dealt(half, halvings - 1)]
    return [len(sizes)]


class _Halted(Exception):
    """Another job has failed, and its error is the one to raise."""


class Crew:
    """Runs long jobs side by side. After a failure or Ctrl-C, each stops at its next item."""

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

    def run(self, jobs: Sequence[Callable[[], object]]) -> None:
        """Each job has the caller's context, so that abandoning a save stops them all."""
        context, running = copy_context(), [threading.RLock() for _ in jobs]
        self._unfinished.update(range(len(jobs)))

        def run_one(number: int) -> None:
            with running[number], suppress(_Halted):
                try:
                    context.copy().run(jobs[number])
                except BaseException:
                    self._is_halted = True
                    raise
                self._unfinished.remove(number)

        try:
            on_all_cores(run_one, range(len(jobs)), cores())
        finally:  # Ctrl-C may end the wait for the threads, whose files are about to be closed
            self._is_halted = True
            for lock in running:
                with lock:
                    pass
