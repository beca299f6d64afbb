"""A path on a filesystem: how the rest of ckpt reaches storage, and gets only ckpt's errors."""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace

from ckpt import errors
from ckpt.fs.base import FileSystem, FileWriter, Reader, Stat, WriteOptions

_DEFAULT = WriteOptions()


@dataclass(frozen=True)
class Location:
    fs: FileSystem
    path: str
    #: What stands before the path in a URL, such as `s3://`.
    root: str = ""

    def __str__(self) -> str:
        """For messages: never holds a credential."""
        return self.root + self.path

    @property
    def url(self) -> str:
        """What `resolve` takes to get here again, given the same storage options."""
        return self.root + self.path

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return replace(self, path=posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=posixpath.join(self.path, name))

    def with_ending(self, ending: str) -> Location:
        return replace(self, path=self.path + ending)

    def same_store(self, other: Location) -> bool:
        """Whether `rename`, `link` and a server-side copy can reach `other`."""
        return self.fs is other.fs

    def stat(self) -> Stat:
        with _translated(self):
            return self.fs.stat(self.path)

    def find(self) -> Stat | None:
        """`stat`, or None if nothing is here. Any other failure is raised."""
        try:
            return self.stat()
        except (errors.PathNotFoundError, errors.FailedPreconditionError):
            return None

    def exists(self) -> bool:
        return self.find() is not None

    def children(self) -> list[str]:
        with _translated(self):
            return self.fs.children(self.path)

    def open(self) -> OpenFile:
        with _translated(self):
            return OpenFile(self, self.fs.open_reader(self.path))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read(0, file.stat().size)

    def create(self, options: WriteOptions = _DEFAULT) -> NewFile:
        with _translated(self):
            return NewFile(self, self.fs.begin_write(self.path, options))

    def write_bytes(self, data: bytes, options: WriteOptions = _DEFAULT) -> None:
        with self.create(replace(options, size_hint=len(data))) as file:
            file.write(data)

    def delete(self, *, missing_ok: bool = False) -> None:
        try:
            with _translated(self):
                self.fs.delete(self.path)
        except errors.PathNotFoundError:
            if not missing_ok:
                raise

    def make_dirs(self, *, durable: bool = False) -> None:
        """Create this folder and its missing parents."""
        if not self.fs.capabilities.directories:
            return
        if not self.exists():
            self.parent.make_dirs(durable=durable)
            with suppress(errors.AlreadyExistsError), _translated(self):
                self.fs.make_dir(self.path)
            if durable:
                self.parent.sync()
        if not self.stat().is_dir:
            raise errors.FailedPreconditionError(f"{self} is a file, not a folder")

    def rename(self, target: Location) -> None:
        with _translated(self):
            self.fs.rename(self.path, target.path)

    def link(self, target: Location) -> None:
        with _translated(self):
            self.fs.link(self.path, target.path)

    def copy(self, target: Location) -> None:
        """Copy this file, to any store."""
        if self.same_store(target):
            with _translated(self):
                return self.fs.copy(self.path, target.path)
        with self.open() as source:
            size, step = source.stat().size, 8 << 20
            with target.create(WriteOptions(size_hint=size)) as copy:
                for offset in range(0, size, step):
                    copy.write(source.read(offset, min(step, size - offset)))
        return None

    def lock(self, *, wait: bool = True) -> AbstractContextManager[object]:
        with _translated(self):
            return self.fs.lock(self.path, wait=wait)

    def sync(self) -> None:
        with _translated(self):
            self.fs.sync(self.path)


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
        with _translated(self.location):
            return self._reader.stat()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` and return the count, which is short only at the end of the file."""
        done = 0
        with _translated(self.location):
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
        with _translated(self.location):
            return self._reader.map()

    def close(self) -> None:
        self._reader.close()


class NewFile:
    """A file being written. As a context manager it commits on a clean exit, and else aborts."""

    def __init__(self, location: Location, writer: FileWriter) -> None:
        self.location = location
        self.seekable = hasattr(writer, "write_at")
        self._writer = writer
        self._done = False

    def __enter__(self) -> NewFile:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self.commit()
        else:
            self.abort()

    def write(self, data: bytes | memoryview) -> None:
        with _translated(self.location):
            self._writer.write(data)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write anywhere in a `seekable` file. `write` carries on after the furthest byte."""
        with _translated(self.location):
            self._writer.write_at(offset, data)  # type: ignore[attr-defined]

    def commit(self) -> None:
        try:
            with _translated(self.location):
                self._writer.commit()
            self._done = True
        finally:
            self.abort()

    def abort(self) -> None:
        """Drop the file, unless it was committed. Never raises."""
        if not self._done:
            self._done = True
            with suppress(Exception):
                self._writer.abort()


_BY_ERRNO: dict[int | None, type[errors.Error]] = {
    errno.ENOENT: errors.PathNotFoundError,
    errno.EEXIST: errors.AlreadyExistsError,
    errno.ENAMETOOLONG: errors.InvalidArgumentError,
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], errors.PermissionDeniedError),
    **dict.fromkeys([errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY], errors.FailedPreconditionError),
    **dict.fromkeys(
        [errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE], errors.ResourceExhaustedError
    ),
}


@contextmanager
def _translated(location: Location) -> Iterator[None]:
    try:
        yield
    except errors.Error as error:
        raise type(error)(f"{location}: {error}") from error
    except OSError as error:
        kind = _BY_ERRNO.get(error.errno, errors.UnavailableError)
        raise kind(f"{location}: {error.strerror or error}") from error
