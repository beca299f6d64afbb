"""Ranged reads of a file object, by any thread. They leave its position as it was."""

from __future__ import annotations

import io
import os
import threading
import weakref
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.fs.backends.lent_files import (
    ONE_FILE,
    LentFile,
    is_on_disk,
    is_packed,
    layers,
    name_of,
    span_of,
)
from ckpt.fs.backends.local import LOCAL, system
from ckpt.fs.contract import COPY_BYTES, Capabilities, Reader, Stat
from ckpt.fs.location import Location
from ckpt.fs.private_pages import map_file
from ckpt.fs.translate_errors import Translated

_MOST_IN_MEMORY = 64 << 20
_SPOOL_STEP = 1 << 20
_AT_ONCE = replace(LOCAL.capabilities, directories=False, atomic_rename=False)
_IN_TURN = Capabilities(thread_safe=True, concurrency=1, gap_bytes=64 << 10)

#: By the id of an object with a position, which the members of one tar file share.
_positions: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_finding_position = threading.Lock()


def to_read(file: object) -> Location:
    """The place of a file object's bytes. A stream is read to its end now, so call this once."""
    with Translated(name_of(file)):
        return _ReadFile(file).location


class _ReadFile(LentFile):
    def __init__(self, file: Any) -> None:
        super().__init__(file, "readable")
        with (turn := _turn_at(file)):
            start, end = span_of(file) or (None, 0)
        self._reader: Reader
        if start is None:
            self._reader = _spooled(file)
        elif start and start >= end:
            raise InvalidArgumentError("the file object is at its end; call seek(0) on it first")
        elif type(file) is io.BytesIO:
            self._reader = _InMemory(memoryview(file.getvalue())[start:])
        elif is_on_disk(file) and hasattr(os, "preadv"):
            self._reader = _OnDisk(file, start)
        else:
            self._reader = _Seeking(file, start, end, turn)
        self.capabilities = _IN_TURN if isinstance(self._reader, _Seeking) else _AT_ONCE

    def stat(self, path: str) -> Stat:
        return self._reader.stat() if path == self.name else super().stat(path)

    def open_reader(self, path: str) -> Reader:
        if path != self.name:
            raise InvalidArgumentError(ONE_FILE)
        return self._reader

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        return self.open_reader(path).read_into(offset, buffer)


class _InMemory(Reader):
    """A BytesIO shares its value without a copy, until it is next written to."""

    pinned = True

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def stat(self) -> Stat:
        return Stat(len(self._data))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        data = np.asarray(self._data[offset : offset + len(buffer)])
        np.asarray(buffer)[: len(data)] = data  # NumPy lets other threads run meanwhile
        return len(data)

    def map(self) -> memoryview:
        return self._data


class _OnDisk(Reader):
    """Reads that name their offset need no turns, even between a process and its forks."""

    pinned = True

    def __init__(self, file: Any, start: int) -> None:
        file.flush()
        self._file, self._start = file, start

    def stat(self) -> Stat:
        whole = system.describe(os.fstat(_still_open(self._file).fileno()))
        return replace(whole, size=max(whole.size - self._start, 0))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        descriptor = _still_open(self._file).fileno()
        return os.preadv(descriptor, [buffer[: system.MOST_PER_CALL]], self._start + offset)

    def map(self) -> memoryview | None:
        with suppress(OSError):  # some FUSE mounts cannot be mapped
            return map_file(_still_open(self._file).fileno())[self._start :]
        return None


class _Seeking(Reader):
    pinned = True

    def __init__(self, file: Any, start: int, end: int, turn: threading.RLock) -> None:
        self._file, self._start, self._size, self._turn = file, start, end - start, turn
        self._pid = os.getpid()

    def stat(self) -> Stat:
        return Stat(self._size)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if self._pid != os.getpid():
            raise FailedPreconditionError(
                "the file object was opened before a fork, and may share its position with the "
                "parent; open it in this process"
            )
        if (size := min(len(buffer), self._size - offset, COPY_BYTES)) <= 0:
            return 0
        with self._turn:
            position = _still_open(self._file).tell()
            try:
                self._file.seek(self._start + offset)
                data = _read(self._file, size)
            finally:
                self._file.seek(position)
        buffer[: len(data)] = data
        return len(data)


def _turn_at(file: object) -> threading.RLock:
    *_, bottom = layers(file)
    with _finding_position:
        return _positions.setdefault(id(bottom), threading.RLock())


def _spooled(stream: Any) -> Reader:
    """A copy of the rest of a stream, in memory or else in a temporary file."""
    import tempfile

    from ckpt.fs.backends.archive import reporting_damage

    copy, start = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY), None  # noqa: SIM115
    try:
        if is_packed(stream):
            start = stream.tell()
        with nullcontext() if start is None else reporting_damage("it cannot be unpacked"):
            while data := _read(stream, _SPOOL_STEP):
                copy.write(data)
    except BaseException:
        copy.close()
        raise
    if start is not None:
        with suppress(AttributeError, OSError):  # it may unpack a pipe
            stream.seek(start)
    reader = _Seeking(copy, 0, copy.tell(), threading.RLock())
    weakref.finalize(reader, copy.close).atexit = False  # a background save may still be reading
    return reader


def _read(file: Any, size: int) -> bytes:
    """Every object has `read`, whereas an inherited `readinto` may go round it."""
    data: bytes | str | None = file.read(size)
    if data is None:
        raise InvalidArgumentError("the file object does not wait for its bytes; make it blocking")
    if isinstance(data, str):
        raise InvalidArgumentError("the file object gives text; open it in binary mode")
    return data


def _still_open(file: Any) -> Any:
    if getattr(file, "closed", False) is True:
        raise FailedPreconditionError("the file object was closed; keep it open while it is read")
    return file
