"""A path on a filesystem: how the rest of ckpt reaches storage, and gets only ckpt's errors."""

from __future__ import annotations

import atexit
import os
import posixpath
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt import errors
from ckpt.fs.abandoning import until_abandoned
from ckpt.fs.contract import (
    COPY_BYTES,
    NOT_RENAMED,
    FileSystem,
    FileWriter,
    Reader,
    Stat,
    WriteOptions,
)
from ckpt.fs.redact import redact_url
from ckpt.fs.translate_errors import Translated, status_of
from ckpt.fs.withheld import PickledAs, Reduced, Unreachable, withhold

_DEFAULT = WriteOptions()
_READ_ATTEMPTS = 5
_GATHER_BYTES = 512 << 10  # copying fewer bytes costs less than a call to the backend


@dataclass(frozen=True, repr=False)
class Location:
    fs: FileSystem
    path: str
    #: What stands before the path in a URL, such as `s3://`.
    root: str = field(default="", compare=False)
    #: What stands after it: a query, or the rest of a chained URL.
    tail: str = field(default="", compare=False)

    def __str__(self) -> str:
        """For messages: never holds a credential."""
        if not self.root:
            return self.path
        return redact_url(self.root + self.path + ("" if self.tail[:1] == "?" else self.tail))

    def __repr__(self) -> str:
        return f"<Location {self}>"

    def __reduce__(self) -> Reduced:
        if self.root and redact_url(self.url) != self.url:
            fs = Unreachable("its URL's login or query was left out")
            shown = fs, redact_url(self.path), redact_url(self.root)
            return withhold((self.fs, self.url), self, (Location, shown))
        return Location, (self.fs, self.path, self.root, self.tail)

    def entrusted(self) -> Any:
        """What pickles as this place with its credentials. Only for the program's own workers."""
        return PickledAs((Location, (self.fs._entrusted(), self.path, self.root, self.tail)))

    @property
    def url(self) -> str:
        """What `resolve` takes to get here again, given the same storage options."""
        return self.root + self.path + self.tail

    @property
    def identity(self) -> str:
        """The place, told apart from the same URL on another server or account. No secret.

        It takes no request, and stays the same when credentials are renewed.
        """
        return f"{self} at {self.fs._endpoint}" if self.fs._endpoint else str(self)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return Location(self.fs, posixpath.dirname(self.path), self.root, self.tail)

    def __truediv__(self, name: str) -> Location:
        return Location(self.fs, _join(self.path, name), self.root, self.tail)

    def with_ending(self, ending: str) -> Location:
        return Location(self.fs, self.path + ending, self.root, self.tail)

    def same_store(self, other: Location) -> bool:
        """Whether `rename`, `link` and a server-side copy can reach `other`."""
        return self.fs is other.fs

    def stat(self) -> Stat:
        with Translated(self):
            return self.fs.stat(self.path)

    def find(self) -> Stat | None:
        """`stat`, or None if nothing is here. Any other failure is raised."""
        try:
            with Translated(self):
                try:
                    return self.fs.stat(self.path)
                except FileNotFoundError as error:
                    if status_of(error) is None:  # wording an error costs more than the look
                        return None
                    raise
        except (errors.PathNotFoundError, errors.FailedPreconditionError):
            return None

    def exists(self) -> bool:
        return self.find() is not None

    def children(self) -> list[str]:
        with Translated(self):
            return self.fs.children(self.path)

    def scan(self) -> dict[str, Stat]:
        """`children` with their kinds, sizes and times: one request on an object store."""
        with Translated(self):
            return self.fs.scan(self.path)

    def is_link(self) -> bool:
        with Translated(self):
            return self.fs.is_link(self.path)

    def open(self) -> OpenFile:
        with Translated(self):
            return OpenFile(self, self.fs.open_reader(self.path))

    def read_bytes(self, most: int = sys.maxsize) -> bytes:
        """Up to `most` bytes of one version of the file, even if it is being replaced."""
        for _ in range(_READ_ATTEMPTS - 1):
            with suppress(errors.AbortedError):
                return self._read_once(most)
        return self._read_once(most)

    def _read_once(self, most: int) -> bytes:
        with self.open() as file:
            return file.read(0, min(file.stat().size, most))

    def create(self, options: WriteOptions = _DEFAULT, *, gather: bool = False) -> NewFile:
        with Translated(self):
            return NewFile(self, self.fs.begin_write(self.path, options), gather=gather)

    def append(self) -> NewFile:
        with Translated(self):
            return NewFile(self, self.fs.begin_append(self.path))

    def write_bytes(self, data: bytes, options: WriteOptions = _DEFAULT) -> None:
        with self.create(replace(options, size_hint=len(data))) as file:
            file.write(data)

    def delete(self, *, missing_ok: bool = False) -> None:
        try:
            with Translated(self):
                self.fs.delete(self.path)
        except errors.PathNotFoundError:
            if not missing_ok:
                raise

    def delete_dir(self) -> None:
        with Translated(self):
            self.fs.delete_dir(self.path)

    def require_no_file(self) -> None:
        """Raise if this would-be folder, or one above it, is a file. Object stores allow that."""
        place = self
        with suppress(errors.PermissionDeniedError):  # access may start below the top
            while (found := place.find()) is None and place.parent.path.strip("/"):
                place = place.parent
            if found and not found.is_dir:
                raise errors.FailedPreconditionError(f"{place} is a file, not a folder")

    def make_dirs(self, *, durable: bool = False) -> None:
        """Create this folder and its missing parents."""
        if not self.fs.capabilities.directories:
            self.require_no_file()
            return
        found = self.find()
        if found is None and self.parent != self:
            self.parent.make_dirs(durable=durable)
            with suppress(errors.AlreadyExistsError), Translated(self):
                self.fs.make_dir(self.path)
            if durable:
                self.parent.sync()
        if not (found or self.stat()).is_dir:
            raise errors.FailedPreconditionError(f"{self} is a file, not a folder")

    def rename(self, target: Location) -> None:
        with Translated(self):
            self.fs.rename(self.path, target.path)
        # HDFS, for one, declines without an error. Two links to one file both stay, as in POSIX.
        left = self.find() if self.root and self != target else None
        if left and not (left.version and left == target.find()):
            raise errors.FailedPreconditionError(f"{target}: {NOT_RENAMED}")

    def link(self, target: Location) -> None:
        with Translated(self):
            self.fs.link(self.path, target.path)

    def copy_within(self, target: Location) -> None:
        """Have the store copy this file, or raise `UnimplementedError`."""
        with Translated(self):
            self.fs.copy(self.path, target.path)

    def copy(self, target: Location, *, exclusive: bool = False) -> None:
        """Copy this file, to any store."""
        if self.same_store(target) and not exclusive:
            with suppress(errors.UnimplementedError):  # then the bytes pass through this process
                return self.copy_within(target)
        with self.open() as source:
            size = source.stat().size
            buffer = memoryview(bytearray(min(size, COPY_BYTES)))
            with target.create(WriteOptions(size_hint=size, exclusive=exclusive)) as copy:
                for offset in range(0, size, COPY_BYTES):
                    piece = buffer[: size - offset]
                    if source.read_into(offset, piece) < len(piece):
                        raise errors.AbortedError(f"{self}: the file shrank while being copied")
                    copy.write(piece)
        return None

    def lock(self, *, wait: bool = True) -> AbstractContextManager[object]:
        with Translated(self):
            return self.fs.lock(self.path, wait=wait)

    def copy_permissions(self, target: Location) -> None:
        with Translated(self):
            self.fs.copy_permissions(self.path, target.path)

    def sync(self) -> None:
        with Translated(self):
            self.fs.sync(self.path)


def _join(folder: str, name: str) -> str:
    path = posixpath.join(folder, name)
    if "/" not in name and name not in ("", ".", ".."):
        return path
    path = posixpath.normpath(path)  # object stores would take `..` for a name
    return "" if path == "." else path


class OpenFile:
    """A file open for ranged reads, which threads may share."""

    def __init__(self, location: Location, reader: Reader) -> None:
        self.location = location
        self.pinned = reader.pinned
        self._reader = reader

    def __enter__(self) -> OpenFile:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stat(self) -> Stat:
        with Translated(self.location):
            return self._reader.stat()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` and return the count, which is short only at the end of the file."""
        done, buffer = 0, _flat(buffer)
        with Translated(self.location):
            while done < len(buffer):
                count = self._reader.read_into(offset + done, buffer[done:])
                if not count:
                    break
                done += count
        return done

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes: fewer only at the end of the file."""
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.read_into(offset, buffer)])

    def map(self) -> memoryview | None:
        with Translated(self.location):
            return self._reader.map()

    def close(self) -> None:
        with suppress(Exception):  # nothing is lost when a reader fails to close
            self._reader.close()


def _flat(data: bytes | memoryview) -> memoryview:
    """Backends count in bytes, whatever the shape and type of the caller's buffer."""
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


class NewFile:
    """A file being written. As a context manager it commits on a clean exit, and else aborts.

    It also aborts when it is dropped, or is still open when the interpreter exits.

    With `gather`, small writes are held back and passed on together. Their failure then shows at a
    later write, or at `flush` or `commit`. That is for tensors' data, which can also be abandoned.
    """

    _pid: int | None = None  # until `__init__` has ended, which Ctrl-C may prevent

    def __init__(self, location: Location, writer: FileWriter, *, gather: bool = False) -> None:
        self.location = location
        self.seekable = hasattr(writer, "write_at")
        self._writer = writer
        self._gather = gather
        self._gathered: list[bytes] = []
        self._gathered_size = 0
        self._done = self._torn = False
        self._pid = os.getpid()
        self._thread = threading.current_thread()
        _unfinished[id(self)] = self

    def __enter__(self) -> NewFile:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is not None:
            self.abort()
        elif not self._done:
            self.commit()

    def __del__(self) -> None:
        if not sys.is_finalizing():  # by then the clients' threads are gone, and a call would hang
            self.abort()

    def write(self, data: bytes | memoryview) -> None:
        data = data if type(data) is bytes else _flat(data)
        if self._gather and len(data) < _GATHER_BYTES and not (self._done or self._torn):
            self._gathered.append(bytes(data))
            self._gathered_size += len(data)
            if self._gathered_size >= _GATHER_BYTES:
                self.flush()
        else:
            self.flush()
            view = memoryview(data)
            for piece in until_abandoned(view) if self._gather else [view]:
                self._step(self._writer.write, piece)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write anywhere in a `seekable` file. `write` carries on after the furthest byte."""
        self.flush()
        self._step(self._writer.write_at, offset, _flat(data))  # type: ignore[attr-defined]

    def flush(self) -> None:
        """Hand what was gathered to the backend."""
        if self._gathered:
            data = b"".join(self._gathered)
            self._gathered, self._gathered_size = [], 0
            self._step(self._writer.write, memoryview(data))

    def commit(self) -> None:
        try:
            self.flush()
            self._step(self._writer.commit)
            self._done = True
        finally:
            self.abort()

    def abort(self) -> None:
        """Drop the file, unless it was committed. Never raises."""
        if self._pid == os.getpid() and not self._done:
            self._done = True
            with suppress(Exception):
                self._writer.abort()

    def _step(self, method: Callable[..., object], *arguments: object) -> None:
        if self._done or self._torn:
            state = "is closed" if self._done else "lacks bytes, since a write to it failed"
            raise errors.FailedPreconditionError(f"{self.location}: the file {state}")
        if self._pid != os.getpid():
            raise errors.FailedPreconditionError(
                f"{self.location}: the file was opened before a fork; open it in this process"
            )
        self._thread = threading.current_thread()
        try:
            with Translated(self.location):
                method(*arguments)
        except BaseException:
            self._torn = True
            raise


_unfinished: weakref.WeakValueDictionary[int, NewFile] = weakref.WeakValueDictionary()


def _abort_unfinished() -> None:
    for reference in _unfinished.valuerefs():
        file = reference()
        # Another exit handler may be about to wait for a thread that is still writing.
        if file and (file._thread is threading.main_thread() or not file._thread.is_alive()):
            file.abort()


# Exit handlers run last to first, and the clients close their sessions in that of `weakref`.
weakref.finalize(_unfinished, int)
atexit.register(_abort_unfinished)
