"""A checkpoint's data files: opened on first use, few at a time, and only if they are its own.

No commit alters a file that the live manifest names. So a file that was opened, or bytes that were
read, belong to a manifest if that is still in place afterwards.
"""

from __future__ import annotations

import copy
import itertools
import math
import os
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ckpt.caching import cached_property
from ckpt.core.parsing import malformed_as
from ckpt.errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    PathNotFoundError,
    ResourceExhaustedError,
)
from ckpt.fs.contract import Stat
from ckpt.fs.file_objects import ReadStream
from ckpt.fs.location import Location
from ckpt.fs.private_pages import count_maps
from ckpt.storage.threads import each, thread_count

#: A data file, or several that are read as one, joined end to end.
DataFile = Location | tuple[Location, ...]

_MAX_OPEN = 64
_HEAD_BYTES = 64 << 10


def spare_maps() -> int:
    """Each map holds a descriptor while it is in use."""
    return max(_file_limit() // 4 - count_maps(), 0)


def _file_limit() -> int:
    """How many files the process may have open."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else 1024


def confirm_unchanged(location: Location, version: str) -> None:
    stat = location.find()
    if stat is None or stat.version != version:
        fate = "deleted" if stat is None else "replaced"
        raise AbortedError(f"{location} was {fate} while it was being read; open it again")


class VersionedFile:
    """An open file, as it was when it was opened.

    If `lazy`, a remote file is not asked for its size and version until they are needed.
    """

    def __init__(self, location: Location, *, lazy: bool = False) -> None:
        self.location, self.file = location, location.open()
        self._stat = None if lazy and not self.file.pinned else self.file.stat()
        self._closed = False

    @property
    def size(self) -> int:
        return self._as_opened().size

    @property
    def version(self) -> str:
        return self._as_opened().version

    def _as_opened(self) -> Stat:
        if self._stat is None:
            self._stat = self.file.stat()
        return self._stat

    def confirm(self, version: str | None = None) -> None:
        """Raise `AbortedError` if reads may have seen another version: its own, by default."""
        version = self.version if version is None else version
        if not self.file.pinned:
            confirm_unchanged(self.location, version)
        elif self.file.stat().version != version:  # `cp` and `np.savez` overwrite in place
            raise AbortedError(
                f"{self.location} was changed while it was being read; open it again"
            )

    @cached_property
    def head(self) -> bytes:
        """The first bytes, read once for all who want to know what the file is."""
        return self.file.read(0, min(self.size, _HEAD_BYTES))

    def close(self) -> None:
        self._closed = True
        self.file.close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around reads: raises `AbortedError` if the file was replaced, even if they failed."""
        if self._closed:
            raise FailedPreconditionError(f"{self.location} was closed; open it again to read")
        try:
            yield
        except (ValueError, FileNotFoundError):
            self.confirm()
            raise
        except MemoryError:
            raise ResourceExhaustedError(f"{self.location}: out of memory") from None
        self.confirm()

    @contextmanager
    def parsing(self, what: str) -> Iterator[None]:
        """`reading`, where a ValueError means damage. `what` finishes "the file is ..."."""
        with self.reading(), malformed_as(partial(self._damaged, what)):
            yield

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
                raise self._damaged(what, error) from error

    def _damaged(self, what: str, cause: Exception) -> DataLossError:
        return DataLossError(
            f"{self.location} is {what} that is damaged or cut short ({str(cause)[:300]}); "
            "copy or download it again"
        )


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
        """The file stays open, as it is only lent."""

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.failure = error
            raise


class FileNumbers:
    """Numbers a checkpoint's files as a reader comes across them. The manifest is 0."""

    def __init__(self, manifest: Location) -> None:
        self.locations, self._numbers, self._lock = [manifest], {manifest.path: 0}, threading.Lock()

    def number_of(self, file: Location) -> int:
        with self._lock:
            if file.path not in self._numbers:
                self._numbers[file.path] = len(self.locations)
                self.locations.append(file)
            return self._numbers[file.path]


class FileSet:
    """A manifest, which the set takes over, and its data files by number.

    By default the manifest is the only data file. A function in place of the list saves naming
    files that are never read. Give `versions` if the files' own headers were read: other tools
    overwrite such files and leave the manifest as it is.
    """

    def __init__(
        self,
        manifest: VersionedFile,
        data_files: Sequence[DataFile] | Callable[[int], Location] | None = None,
        versions: Sequence[str] | None = None,
    ) -> None:
        self.location, self.version = manifest.location, manifest.version
        self.pinned = manifest.file.pinned
        files = [self.location] if data_files is None else data_files
        self._locate: Callable[[int], DataFile] = files if callable(files) else files.__getitem__
        self.has_joins = not callable(files) and any(isinstance(file, tuple) for file in files)
        self._versions = versions
        # Held open, the manifest's inode cannot be reused, which keeps its version unique.
        self._manifest: VersionedFile | None = _closed_when_dropped(copy.copy(manifest))
        #: By a file's number, and the place in it of a part.
        self._open: dict[tuple[int, int], VersionedFile] = {}
        self._starts: dict[int, list[int]] = {}
        # Several checkpoints may be open at once, beside the program's own files.
        self._most_open = min(max(_file_limit() // 16, 2), _MAX_OPEN)

    def parts(self, number: int) -> tuple[Location, ...]:
        file = self._locate(number)
        return file if isinstance(file, tuple) else (file,)

    def thread_count(self, large: bool) -> int:
        """Threads pay on a local disk only if there is much to read."""
        return thread_count(self.location) if large or not self.pinned else 1

    def size(self, number: int) -> int:
        """Raises `PathNotFoundError` if the file, or a part of it, is missing."""
        if self.has_joins:
            return self._starts_of(number)[-1]
        file = self._opened(number, 0)
        return file.file.stat().size

    def read_into(self, number: int, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` and return the count, which is short if the file ends or is missing."""
        try:
            if self.has_joins:
                return self._read_joined(number, offset, buffer)
            file = self._opened(number, 0)
            return file.file.read_into(offset, buffer)
        except PathNotFoundError:
            return 0

    def read(self, number: int, offset: int, size: int) -> bytes:
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.read_into(number, offset, buffer)])

    def map(self, number: int) -> memoryview | None:
        """A new map of the file, if one can be had."""
        if len(self.parts(number)) == 1:
            with suppress(PathNotFoundError):
                file = self._opened(number, 0)
                return file.file.map()
        return None

    def require_open(self) -> VersionedFile:
        """The manifest, which stays open for as long as the caller holds it."""
        if (manifest := self._manifest) is None:
            raise FailedPreconditionError(f"{self.location} was closed; open it again to read")
        return manifest

    def confirm(self, number: int | None = None) -> None:
        """Raise `AbortedError` if the checkpoint has been replaced since it was opened, or that
        data file since its own header was read."""
        confirm_unchanged(self.location, self.version)
        if number is not None and self._versions:
            self.confirm_reads([number])

    def confirm_reads(self, numbers: Collection[int]) -> None:
        """Raise `AbortedError` if unchecksummed reads of these files may be of another save."""
        if numbers and not self.pinned:
            self.confirm()
        for number in numbers:
            if self._versions and (self.pinned or self._locate(number) != self.location):
                with suppress(PathNotFoundError):
                    self._opened(number, 0).confirm(self._versions[number])
            elif self.pinned:
                for place in range(len(self.parts(number)) if self.has_joins else 1):
                    if file := self._open.get((number, place)):
                        file.confirm()

    def close(self) -> None:
        self._manifest = None
        self._open.clear()

    def _opened(self, number: int, place: int) -> VersionedFile:
        """Hold the result while reading: the set may drop it at any time."""
        manifest = self.require_open()
        if (file := self._open.get((number, place))) is None:
            location = self.parts(number)[place]
            if location == self.location:
                file = manifest
            else:
                file = _closed_when_dropped(VersionedFile(location, lazy=True))
                if self.pinned:
                    self.confirm()
            for oldest in list(self._open)[: 1 - self._most_open]:
                self._open.pop(oldest, None)
            self._open[number, place] = file
        return file

    def _starts_of(self, number: int) -> list[int]:
        """Where each part of a joined file starts, and where the last one ends."""
        if number not in self._starts:
            places = range(len(self.parts(number)))
            sizes = each(lambda place: self._opened(number, place).size, places, self.location)
            self._starts[number] = [0, *itertools.accumulate(sizes)]
        return self._starts[number]

    def _read_joined(self, number: int, offset: int, buffer: memoryview) -> int:
        starts, done = self._starts_of(number), 0
        while done < len(buffer) and (at := offset + done) < starts[-1]:
            place = bisect_right(starts, at) - 1
            file, part = self._opened(number, place), buffer[done : starts[place + 1] - offset]
            count = file.file.read_into(at - starts[place], part)
            done += count
            if count < len(part):
                break
        return done


def _closed_when_dropped(file: VersionedFile) -> VersionedFile:
    """A set never closes a file itself, since a thread may still be reading it."""
    weakref.finalize(file, file.file.close).atexit = False
    return file
