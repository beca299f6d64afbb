"""A large bundle as a few shards, written at once: the kernel lets one writer into a file.

The shards depend on the tensors' sizes alone, so a save is the same on every machine.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from itertools import accumulate, pairwise
from typing import TypeVar

from ckpt.threads import cores, for_each

#: The count of shards doubles as long as each still gets this much.
_SHARD_BYTES = 64 << 20
_MOST_SHARDS = 8

_Item = TypeVar("_Item")


def dealt(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each shard's range of the tensors. None is cut, since slices cannot be mapped."""
    total, count = sum(sizes), 1
    while count < _MOST_SHARDS and total >= 2 * count * _SHARD_BYTES:
        count *= 2
    starts, cuts = [0, *accumulate(sizes)] if count > 1 else [], [0]
    for left in range(count, 1, -1):
        start = starts[cuts[-1]]
        goal = min(total, start + max((total - start) // left, _SHARD_BYTES))
        cut = bisect_left(starts, goal)
        near = sorted([cut - 1, cut], key=lambda at: abs(starts[at] - goal))
        # A few small tensors beside a huge one are not worth a file.
        cuts += [at for at in near if _is_worth_a_file(starts[at] - start, total - starts[at])][:1]
    return pairwise([*cuts, len(sizes)])


def _is_worth_a_file(*sizes: int) -> bool:
    return min(sizes) > _SHARD_BYTES // 8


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
            for_each(run_one, range(len(jobs)), cores())
        finally:  # Ctrl-C may end the wait for the threads, whose files are about to be closed
            self._is_halted = True
            for lock in running:
                with lock:
                    pass
