"""Reading local files."""

from __future__ import annotations

import errno
import os
import threading
import weakref
from contextlib import closing

from ckpt.errors import AbortedError, FailedPreconditionError
from ckpt.fs.backends.local import system
from ckpt.fs.contract import Reader, Stat
from ckpt.fs.private_pages import map_file

_REPLACED = "the file was replaced or deleted while it was being read"


class LocalReader(Reader):
    pinned = True

    def __init__(self, path: str) -> None:
        try:
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            _raise_if_stale(error)
            raise
        self._seeking = threading.Lock()
        self._close = weakref.finalize(self, self._file.close)
        self._close.atexit = False  # a background save may still be reading
        if not self._file.seekable():  # a pipe's size is 0, so it would pass for an empty file
            self._close()
            raise FailedPreconditionError("it is a pipe or a terminal; save its bytes to a file")

    def stat(self) -> Stat:
        try:
            return system.describe(os.fstat(self._file.fileno()))
        except OSError as error:
            _raise_if_stale(error)
            raise

    def read_into(self, offset: int, buffer: memoryview) -> int:
        try:
            return self._read_into(offset, buffer[: system.MOST_PER_CALL])
        except OSError as error:
            _raise_if_stale(error)
            raise

    def _read_into(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            try:
                return os.preadv(self._file.fileno(), [buffer], offset)
            except OSError as error:
                if error.errno not in system.UNSUPPORTED:
                    raise
        if hasattr(os, "pread"):  # unlike a seek, safe in a forked child
            data = os.pread(self._file.fileno(), len(buffer), offset)
            buffer[: len(data)] = data
            return len(data)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def map(self) -> memoryview | None:
        if not self.stat().size:
            return memoryview(b"")
        try:
            return map_file(self._file.fileno())
        except OSError as error:
            _raise_if_stale(error)
            if error.errno != errno.ENODEV:  # some FUSE mounts cannot be mapped
                raise
            return None

    def close(self) -> None:
        self._close()


def _raise_if_stale(error: OSError) -> None:
    """On NFS, an open file goes stale when another machine replaces or deletes it."""
    if error.errno == errno.ESTALE:
        raise AbortedError(f"{_REPLACED} ({error.strerror})") from error


class ReopeningReader(Reader):
    """Opens the file for each read, where keeping it open would stop a save from replacing it."""

    def __init__(self, path: str) -> None:
        self._path = path
        with closing(LocalReader(path)) as file:
            self._stat = file.stat()

    def stat(self) -> Stat:
        return self._stat

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with closing(self._reopen()) as file:
            return file.read_into(offset, buffer)

    def map(self) -> memoryview | None:
        with closing(self._reopen()) as file:
            return file.map()

    def _reopen(self) -> LocalReader:
        try:
            file = LocalReader(self._path)
        except FileNotFoundError:
            raise AbortedError(_REPLACED) from None
        if file.stat().version != self._stat.version:
            file.close()
            raise AbortedError(_REPLACED)
        return file
