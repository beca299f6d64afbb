"""Reading one version of a file, or failing: never a mixture of two."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ckpt.core.threads import for_each
from ckpt.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from ckpt.fs.file_objects import ReadStream
from ckpt.fs.location import Location, OpenFile
from ckpt.storage.versioned_files import confirm_unchanged

#: Where a range of bytes starts and stops.
Span = tuple[int, int]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_THREADS = 8


def confirm(file: OpenFile, version: str) -> None:
    """Raise `AbortedError` if reads of the file may have seen another version."""
    if not file.pinned:
        confirm_unchanged(file.location, version)
    elif file.stat().version != version:  # `cp` and `np.savez` overwrite in place
        raise AbortedError(f"{file.location} was changed while it was being read; open it again")


class Snapshot:
    """An open file, as it was when it was opened."""

    def __init__(self, location: Location) -> None:
        self.location, self.file = location, location.open()
        stat = self.file.stat()
        self.size, self.version = stat.size, stat.version
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self.file.close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """What is read inside is of this version, and damage is not just a sign of another."""
        if self._closed:
            raise FailedPreconditionError(f"{self.location} was closed; open it again to read")
        try:
            yield
        except (ValueError, FileNotFoundError):
            confirm(self.file, self.version)
            raise
        except MemoryError:
            raise ResourceExhaustedError(f"{self.location}: out of memory") from None
        confirm(self.file, self.version)

    @contextmanager
    def lend(self, what: str, most_at_once: float = math.inf) -> Iterator[ReadStream]:
        """The file as a stream for another library's parser, whose errors become ckpt's."""
        stream = _LentStream(self.file, self.size)
        stream.most_at_once = most_at_once
        with self.reading():
            try:
                yield stream
            except Exception as error:
                if stream.failure:  # parsers report a failure of the storage as a bad file
                    raise stream.failure from None
                if isinstance(error, Error) and not isinstance(error, FailedPreconditionError):
                    raise
                if isinstance(error, MemoryError):
                    raise
                raise DataLossError(
                    f"{self.location} is {what} that is damaged or cut short ({str(error)[:200]}); "
                    "copy or download it again"
                ) from error


class _LentStream(ReadStream):
    failure: Error | None = None
    most_at_once = math.inf

    def readinto(self, buffer: Any) -> int:
        with self._noting_failure():
            return super().readinto(memoryview(buffer)[: max(0, self.size - self.tell())])

    def read(self, size: int | None = -1) -> bytes:
        if size and size > self.most_at_once:
            raise ValueError(f"a part of {size} bytes is over the limit of {self.most_at_once}")
        with self._noting_failure():
            return super().read(size)

    def close(self) -> None:
        """The file stays the snapshot's."""

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.failure = error
            raise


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
