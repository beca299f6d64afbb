"""Ordinary Python file objects over `OpenFile` and `NewFile`."""

from __future__ import annotations

import io
from typing import Any

from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.fs.location import OpenFile


class ClosedFileError(FailedPreconditionError, ValueError):
    """Use after close: also the `ValueError` that Python's own files raise."""


class ReadStream(io.RawIOBase):
    """A seekable binary file. Every read is a request, so buffer it. Closing closes `file`."""

    mode = "rb"

    def __init__(self, file: OpenFile, size: int | None = None) -> None:
        self.name = str(file.location)
        self._file = file
        self._size = size
        self._position = 0

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self._file.stat().size
        return self._size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        self._check_open()
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._check_open()
        if whence not in (io.SEEK_SET, io.SEEK_CUR, io.SEEK_END):
            raise InvalidArgumentError(f"{self.name}: whence must be 0, 1 or 2, not {whence}")
        offset += self.size if whence == io.SEEK_END else self._position if whence else 0
        if offset < 0:  # zipfile probes short files this way, and expects an OSError
            raise FailedPreconditionError(f"{self.name}: cannot seek before the start of the file")
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        self._check_open()
        count = self._file.read_into(self._position, memoryview(buffer))
        self._position += count
        return count

    def read(self, size: int | None = -1) -> bytes:
        self._check_open()
        rest = max(self.size - self._position, 0)
        size = rest if size is None or size < 0 else min(size, rest)
        data = self._file.read(self._position, size)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def close(self) -> None:
        if not self.closed:
            self._file.close()
        super().close()

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedFileError(f"{self.name}: the file is closed")
