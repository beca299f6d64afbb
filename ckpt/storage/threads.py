"""How many threads to use on a store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ckpt.fs.location import Location
from ckpt.threads import for_each

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def thread_count(on: Location) -> int:
    """As many as the store rewards, if it can be shared between threads at all."""
    store = on.fs.capabilities
    return store.concurrency if store.thread_safe else 1


def each(job: Callable[[_Item], _Result], items: Sequence[_Item], on: Location) -> list[_Result]:
    """The job's results, in order. After a failure no more are started."""
    results: dict[int, _Result] = {}

    def run(number: int) -> None:
        results[number] = job(items[number])

    for_each(run, range(len(items)), thread_count(on))
    return [results[number] for number in range(len(items))]
