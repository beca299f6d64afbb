"""Reading one version of a file, or failing: never a mixture of two."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ckpt.core.threads import for_each
from ckpt.fs.location import Location, OpenFile

#: Where a range of bytes starts and stops.
Span = tuple[int, int]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_THREADS = 8


class ReadAhead:
    """Serves one thread's many small reads with few requests, given the ranges it will want."""

    def __init__(self, file: OpenFile, spans: Iterable[Span] = (), most_gap: int = 1 << 20) -> None:
        capabilities = file.location.fs.capabilities
        gap = min(most_gap, capabilities.gap_bytes)
        self.file, self.step = file, capabilities.read_bytes
        self._windows: list[Span] = []
        for start, stop in sorted(spans):
            first, last = self._windows[-1] if self._windows else (start, stop)
            if self._windows and start - last <= gap and stop - first <= self.step:
                self._windows[-1] = first, max(last, stop)
            else:
                self._windows.append((start, min(stop, start + self.step)))
        self._at, self._held = 0, memoryview(b"")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer. Raises ValueError at the end of the file."""
        if not 0 <= offset - self._at < len(self._held):
            number = bisect_right(self._windows, offset, key=lambda window: window[0]) - 1
            if number >= 0 and offset + len(buffer) < self._windows[number][1]:
                held = memoryview(bytearray(self._windows[number][1] - offset))
                self._at, self._held = offset, held[: self.file.read_into(offset, held)]
        ready = self._held[offset - self._at :][: len(buffer)] if offset >= self._at else b""
        buffer[: len(ready)] = ready
        rest = buffer[len(ready) :]
        if rest and self.file.read_into(offset + len(ready), rest) < len(rest):
            raise ValueError("the file is cut short")

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)


def each(job: Callable[[_Item], _Result], items: Sequence[_Item], on: Location) -> list[_Result]:
    """The job's results, in order, from as many threads as suit the storage."""
    results: dict[int, _Result] = {}

    def run(number: int) -> None:
        results[number] = job(items[number])

    store = on.fs.capabilities
    threads = min(store.concurrency, _MOST_THREADS) if store.thread_safe else 1
    for_each(run, range(len(items)), threads)
    return [results[number] for number in range(len(items))]
