"""A checkpoint's data files: opened on first use, few at a time, and only if they are its own.

No commit alters a file that the live index names. So a file that was opened, or bytes that were
read, belong to an index if that index is still in place afterwards.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ckpt.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from ckpt.fs.file_objects import ReadStream
from ckpt.fs.location import Location, OpenFile

_MAX_OPEN = 64
_HEAD_BYTES = 64 << 10


def _file_limit() -> int:
    """How many files the process may have open."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else 1024


def confirm_unchanged(location: Location, version: str) -> None:
    stat = location.find()
    if stat is None or stat.version != version:
        fate = "deleted" if stat is None else "replaced"
        raise AbortedError(f"{location} was {fate} while it was being read; open it again")


def confirm(file: OpenFile, version: str) -> None:
    """Raise `AbortedError` if reads of the file may have seen another version."""
    if not file.pinned:
        confirm_unchanged(file.location, version)
    elif file.stat().version != version:  # `cp` and `np.savez` overwrite in place
        raise AbortedError(f"{file.location} was changed while it was being read; open it again")


class VersionedFile:
    """An open file, as it was when it was opened."""

    def __init__(self, location: Location) -> None:
        self.location, self.file = location, location.open()
        stat = self.file.stat()
        self.size, self.version = stat.size, stat.version
        self._closed = False

    @cached_property
    def head(self) -> bytes:
        """The first bytes, read once for all who want to know what the file is."""
        return self.file.read(0, min(self.size, _HEAD_BYTES))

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


class Lease:
    """Keeps a file open while anyone holds it, so the pool never closes one under a reader."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        self.version = file.stat().version if file.pinned else None
        weakref.finalize(self, file.close).atexit = False


class FilePool:
    """`anchor` is the open index or header file, which the pool takes over; `version` is its."""

    def __init__(self, anchor: OpenFile, version: str, locate: Callable[[int], Location]) -> None:
        self.anchor, self.version, self.locate = anchor.location, version, locate
        self.pinned = anchor.pinned
        # Held open, the anchor's inode cannot be reused, which keeps its version unique.
        self._anchor: Lease | None = Lease(anchor)
        self._open: dict[int, Lease] = {}
        self._maps: dict[int, memoryview | None] = {}
        # Several checkpoints may be open at once, beside the program's own files.
        self._most_open = min(max(_file_limit() // 16, 2), _MAX_OPEN)

    def lease(self, number: int) -> Lease:
        anchor = self._anchor
        if anchor is None:
            raise FailedPreconditionError(f"{self.anchor} was closed; open it again to read")
        if (lease := self._open.get(number)) is None:
            location = self.locate(number)
            if location == self.anchor:
                return anchor
            lease = Lease(location.open())
            if self.pinned:
                self.confirm()
            for oldest in list(self._open)[: 1 - self._most_open]:
                self._open.pop(oldest, None)
            self._open[number] = lease
        return lease

    def map(self, number: int) -> memoryview | None:
        """The file as memory, if it can be had: each map holds a descriptor while it is in use."""
        if number not in self._maps:
            if len(self._maps) >= _file_limit() // 4:
                return None
            lease = self.lease(number)
            self._maps[number] = lease.file.map()
        return self._maps.get(number)

    def confirm(self) -> None:
        """Raise `AbortedError` if the checkpoint has been replaced since it was opened."""
        confirm_unchanged(self.anchor, self.version)

    def confirm_reads(self, numbers: Iterable[int]) -> None:
        """For bytes from these files that no checksum has vouched for."""
        if not self.pinned:
            return self.confirm()
        for lease in map(self._open.get, numbers):
            if lease and lease.version and lease.file.stat().version != lease.version:  # by `cp`
                raise AbortedError(
                    f"{lease.file.location} was changed while it was being read; open it again"
                )
        return None

    def close(self) -> None:
        self._anchor = None
        self._open.clear()
        self._maps.clear()
