"""Ordinary Python file objects over `OpenFile` and `NewFile`."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any, TypeVar

from ckpt.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from ckpt.fs.location import NewFile, OpenFile

_WRITE_BYTES = 256 << 10

_Class = TypeVar("_Class", bound=type)


class ClosedFileError(FailedPreconditionError, ValueError):
    """Use after close: also the `ValueError` that Python's own files raise."""


class SeekBeforeStartError(FailedPreconditionError):
    """An `OSError`, as from a real file: `zipfile` finds out this way that a file is short."""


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
        if offset < 0:
            raise SeekBeforeStartError(f"{self.name}: cannot seek before the start of the file")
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


def _refusing_when_closed(*names: str) -> Callable[[_Class], _Class]:
    """Make inherited methods raise `ClosedFileError` in place of a bare `ValueError`."""

    def guard(inherited: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, *arguments: Any) -> Any:
            if self.closed:
                raise ClosedFileError(f"{self.name}: the file is closed")
            return inherited(self, *arguments)

        return method

    def decorate(kind: _Class) -> _Class:
        for name in names:
            setattr(kind, name, guard(getattr(kind, name)))
        return kind

    return decorate


@_refusing_when_closed("read", "read1", "readinto", "readline", "peek", "seek", "tell")
class BinaryReader(io.BufferedReader):
    pass


@_refusing_when_closed("read", "readline", "seek", "tell")
class TextReader(io.TextIOWrapper):
    pass


@_refusing_when_closed("write", "tell", "flush", "sync")
class BinaryWriter(io.BufferedIOBase):
    """Publishes on a clean `close`. An exception in its `with` block, or dropping it, does not."""

    def __init__(self, file: NewFile, mode: str, position: int = 0) -> None:
        self.name, self.mode = str(file.location), mode
        self._location = file.location
        self._file: NewFile | None = file
        self._position = position
        self._pending = bytearray()
        self._closed = False

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __del__(self) -> None:
        """Do nothing, so that the `NewFile` aborts. The inherited method would publish."""

    @property
    def closed(self) -> bool:
        return self._closed

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if view.nbytes >= _WRITE_BYTES and view.c_contiguous:
            self._write_pending(view)
        else:
            self._pending += view.tobytes()
            if len(self._pending) >= _WRITE_BYTES:
                self._write_pending()
        self._position += view.nbytes
        return view.nbytes

    def flush(self) -> None:
        """Hand the bytes so far to the backend, which may not have stored them yet."""
        self._write_pending()

    def sync(self) -> None:
        """In mode `a`, store the bytes so far and show them to readers. Otherwise `flush`."""
        self._write_pending(commit="a" in self.mode)

    def close(self) -> None:
        if not self._closed:
            self._write_pending(commit=True)
            self._closed = True

    def abort(self) -> None:
        """Close the file without publishing it."""
        self._closed = True
        if self._file:
            self._file.abort()

    def _write_pending(self, more: memoryview | None = None, *, commit: bool = False) -> None:
        try:
            pending, self._pending = self._pending, bytearray()
            for data in filter(None, [memoryview(pending), more]):
                self._file = self._file or self._location.append()
                self._file.write(data)
            if commit and self._file:
                self._file.commit()
                self._file = None
        except BaseException:
            self.abort()
            raise


@_refusing_when_closed("write", "flush")
class TextWriter(io.TextIOWrapper):
    """A `BinaryWriter` for text."""

    def __init__(self, binary: BinaryWriter, *text_options: Any) -> None:
        self._binary = binary
        self.mode = binary.mode.replace("b", "")  # type: ignore[misc]
        super().__init__(binary, *text_options, write_through=True)  # type: ignore[misc]
        # The base class cannot tell whether an unseekable file is empty, and so needs a byte order
        # mark. Have it write any mark now, drop that, and write one only at the start of a file.
        start = binary.tell()
        self.write("")
        binary._position = start
        binary._pending.clear()
        if not start:
            binary.write("".encode(self.encoding))

    def __exit__(self, kind: object, *exception: object) -> None:
        self._binary.__exit__(kind)

    def __del__(self) -> None:
        """As in `BinaryWriter`."""

    def tell(self) -> int:
        return self._binary.tell()

    def sync(self) -> None:
        self._binary.sync()

    def abort(self) -> None:
        self._binary.abort()


class RandomAccessFile:
    """A file that threads may share, since each read names its own offset."""

    def __init__(self, file: OpenFile, size: int) -> None:
        self.name = str(file.location)
        self.size = size
        self._file: OpenFile | None = file

    def __enter__(self) -> RandomAccessFile:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes, or an `OutOfRangeError` whose `data` is the bytes that exist."""
        if self._file is None:
            raise ClosedFileError(f"{self.name}: the file is closed")
        if offset < 0 or size < 0:
            raise InvalidArgumentError(f"{self.name}: cannot read {size} bytes at {offset}")
        data = self._file.read(offset, max(min(size, self.size - offset), 0))
        if len(data) < size:
            error = OutOfRangeError(
                f"{self.name}: cannot read {size} bytes at {offset} in a file of {self.size}"
            )
            error.data = data
            raise error
        return data

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
