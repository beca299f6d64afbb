"""Writing to a file object, from its position on."""

from __future__ import annotations

import io
from typing import Any

from ckpt.errors import InvalidArgumentError, UnimplementedError
from ckpt.fs.backends.lent_files import ONE_FILE, LentFile, is_on_disk, name_of, span_of
from ckpt.fs.backends.local import system
from ckpt.fs.contract import COPY_BYTES, FileWriter, Stat, WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.private_pages import is_mapped
from ckpt.fs.translate_errors import Translated


def to_write(file: object) -> Location:
    """The place that a file object's position stands for. Making it changes nothing."""
    with Translated(name_of(file)):
        return _WrittenFile(file).location


class _WrittenFile(LentFile):
    def __init__(self, file: Any) -> None:
        super().__init__(file, "writable")
        start, end = span_of(file) or (0, 0)
        self._old_bytes = max(end - start, 0)
        if self._old_bytes and (start or not hasattr(file, "truncate")):
            raise InvalidArgumentError(
                f"the file object has {self._old_bytes} bytes after its position, which a reader "
                "would take for part of the checkpoint; seek to its end, or truncate() it"
            )
        if not start and is_mapped(file):
            raise InvalidArgumentError(
                "tensors that were loaded with mmap=True still lie in this file, and writing into "
                "it would destroy them; give its path, so that it is replaced"
            )

    def stat(self, path: str) -> Stat:
        return (
            Stat(self._old_bytes) if path == self.name and self._old_bytes else super().stat(path)
        )

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        raise UnimplementedError("the file object is being written, and is not read")

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        if path != self.name or options.scratch:
            raise InvalidArgumentError(ONE_FILE)
        self.check_conditions(path, options)
        if type(self.file) is io.BytesIO:
            return _MemoryWriter(self.file)
        return _StreamWriter(self.file, options.durable)


class _MemoryWriter:
    """A BytesIO can be written in any order, which saves a pass, and be put back as it was."""

    def __init__(self, file: io.BytesIO) -> None:
        self._file, self._start, self._old = file, file.tell(), file.read()
        file.seek(self._start)
        file.truncate()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        self._file.seek(self._start + offset)
        self._file.write(data)
        self._file.seek(0, io.SEEK_END)

    def commit(self) -> None:
        pass

    def abort(self) -> None:
        self._file.truncate(self._start)
        self.write_at(0, self._old)
        self._file.seek(self._start)


class _StreamWriter:
    """Writes from front to back, as any object allows. What was sent may not be taken back.

    So the last byte waits for the commit, and a failure leaves a file that is plainly cut short.
    """

    def __init__(self, file: Any, durable: bool) -> None:
        self._file, self._span, self._last = file, span_of(file), b""
        self._syncs = durable and is_on_disk(file)
        #: Another object may keep what it is given, and the caller reuses that memory.
        self._takes_views = is_on_disk(file)

    def write(self, data: bytes | memoryview) -> None:
        if data:
            self._send(self._last)
            self._last = bytes(data[-1:])
            self._send(memoryview(data)[:-1])

    def commit(self) -> None:
        self._send(self._last)
        if hasattr(self._file, "flush"):
            self._file.flush()
        if self._span and self._span[0] < self._span[1]:
            self._file.truncate()
        if self._syncs:
            system.fsync(self._file.fileno())

    def abort(self) -> None:
        if not (self._span and self._last):
            return
        start, end = self._span
        if start >= end:
            self._file.seek(start)
        # Where old bytes were overwritten, the rest of them would make the file seem whole.
        self._file.flush()
        self._file.truncate()

    def _send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            piece = rest if self._takes_views else bytes(rest[:COPY_BYTES])
            count = self._file.write(piece)
            if count is None and not isinstance(self._file, io.RawIOBase):
                count = len(piece)  # only a raw stream has to count
            if not count or count < 0:
                raise InvalidArgumentError(
                    "the file object takes no more bytes; if it is non-blocking, make it blocking"
                )
            rest = rest[min(count, len(piece)) :]
