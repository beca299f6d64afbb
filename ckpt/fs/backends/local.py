"""The local filesystem, on `os` directly: fsspec's never syncs and has no positioned reads."""

from __future__ import annotations

import errno
import mmap
import os
import stat
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from ckpt.errors import AbortedError, FailedPreconditionError, UnimplementedError
from ckpt.fs.contract import (
    Capabilities,
    FileWriter,
    Reader,
    ReaderBacked,
    Stat,
    WriteOptions,
)
from ckpt.fs.location import Location
from ckpt.fs.markers import hold_marker
from ckpt.fs.temp_names import temporary_name

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
_NO_LINKS = _UNSUPPORTED | {errno.EPERM, errno.EXDEV, errno.EMLINK}
_NO_LOCKS = _UNSUPPORTED | {errno.ENOLCK, errno.EBADF}
_WRITEBACK_BYTES = 8 << 20
_MOST_PER_CALL = 1 << 30  # macOS refuses transfers of 2 GiB


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalFileSystem(ReaderBacked):
    capabilities = Capabilities(
        directories=True,
        atomic_rename=True,
        thread_safe=True,
        concurrency=min(_cores(), 16),
        read_bytes=512 << 10,  # still in the CPU's cache when it is checksummed
        gap_bytes=4 << 10,
    )

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "LOCAL" if self is LOCAL else super().__reduce__()

    def stat(self, path: str) -> Stat:
        return _describe(os.stat(path))

    def children(self, path: str) -> list[str]:
        return os.listdir(path)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def open_reader(self, path: str) -> Reader:
        return _LocalReader(path)

    def create(self, path: str) -> FileWriter:
        return self.begin_write(path, WriteOptions())

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        return _LocalWriter(self, path, options)

    def begin_append(self, path: str) -> FileWriter:
        return _LocalAppender(path)

    def delete(self, path: str) -> None:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            os.rmdir(path)
        else:
            os.unlink(path)

    def make_dir(self, path: str) -> None:
        os.mkdir(path)

    def rename(self, source: str, target: str) -> None:
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            super().rename(source, target)  # between two disks

    def link(self, source: str, target: str) -> None:
        if not hasattr(os, "link"):
            return super().link(source, target)
        try:
            return os.link(os.path.realpath(source), target)
        except OSError as error:
            if error.errno in _NO_LINKS:
                raise UnimplementedError(f"cannot make a hard link: {error.strerror}") from error
            raise

    def lock(self, path: str, *, wait: bool = True) -> AbstractContextManager[object]:
        if fcntl is None:
            return super().lock(path, wait=wait)
        with ExitStack() as held:
            descriptor = os.open(path, os.O_RDONLY)
            held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise AbortedError("another process holds the lock") from None
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    raise UnimplementedError(f"cannot lock: {error.strerror}") from error
                raise
            # Closing alone would leave the lock with any child forked meanwhile.
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return held.pop_all()
        return self.lock(path, wait=wait)  # its holder deleted it, and another has made it again

    def sync(self, path: str) -> None:
        if os.name == "nt" and os.path.isdir(path):
            return
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            _fsync(descriptor)
        finally:
            os.close(descriptor)


LOCAL = LocalFileSystem()


def _describe(result: os.stat_result) -> Stat:
    version = f"{result.st_ino}:{result.st_mtime_ns}:{result.st_size}"
    return Stat(result.st_size, stat.S_ISDIR(result.st_mode), result.st_mtime_ns, version)


def _permissions_of(path: str) -> int | None:
    """The permissions of the file about to be replaced, so that a private file stays private."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "a device, a pipe or a socket"
        raise FailedPreconditionError(f"it is {kind}; name a file")
    return mode & 0o777


def _fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


class _LocalReader(Reader):
    pinned = True

    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._seeking = threading.Lock()
        self._close = weakref.finalize(self, self._file.close)
        self._close.atexit = False  # a background save may still be reading
        if not self._file.seekable():  # its size is 0, so it would pass for an empty file
            self._close()
            raise FailedPreconditionError("it is a pipe or a terminal; save its bytes to a file")

    def stat(self) -> Stat:
        return _describe(os.fstat(self._file.fileno()))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        buffer = buffer[:_MOST_PER_CALL]
        if hasattr(os, "preadv"):
            try:
                return os.preadv(self._file.fileno(), [buffer], offset)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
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
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            if error.errno != errno.ENODEV:  # some FUSE mounts cannot be mapped
                raise
            return None

    def close(self) -> None:
        self._close()


class _LocalWriter:
    """Writes beside the target and renames, so that readers and maps of the old file survive."""

    def __init__(self, fs: LocalFileSystem, path: str, options: WriteOptions) -> None:
        self._fs, self._path, self._options = fs, path, options
        self._folder = os.path.dirname(path) or "."
        self._held = ExitStack()
        self._end = self._written_back = 0
        permissions = None if options.scratch else _permissions_of(path)
        self._draft = ""
        try:
            if options.scratch:
                self._open(path)
            else:
                hold_marker(self._new_draft, self._held)
            if permissions is not None:
                with suppress(OSError):  # some mounts have none
                    os.chmod(self._draft, permissions)
            self._preallocate(options.size_hint or 0)
        except BaseException:
            self.abort()
            raise

    def _open(self, draft: str) -> None:
        self._file = open(draft, "xb", buffering=0)  # noqa: SIM115
        self._draft = draft  # set only now, so that `abort` never deletes another's file

    def _new_draft(self) -> Location:
        """The draft is its own marker."""
        if self._draft:  # a sweep took the one before
            self._file.close()
        self._open(os.path.join(self._folder, temporary_name()))
        return Location(self._fs, self._draft)

    def _preallocate(self, size: int) -> None:
        if size >= 1 << 20 and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise

    def write(self, data: bytes | memoryview) -> None:
        self.write_at(self._end, data)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write anywhere in the file. `write` carries on after the furthest byte."""
        rest = memoryview(data)
        self._end = max(self._end, offset + len(rest))
        self._file.seek(offset)
        while rest:
            rest = rest[self._file.write(rest[:_MOST_PER_CALL]) :]
        dirty = self._end - self._written_back
        if self._options.durable and dirty >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on dirty pages without waiting, so the fsync has less to do.
            with suppress(OSError):
                os.posix_fadvise(
                    self._file.fileno(), self._written_back, dirty, os.POSIX_FADV_DONTNEED
                )
            self._written_back = self._end

    def commit(self) -> None:
        if (self._options.size_hint or 0) > self._end:
            self._file.truncate(self._end)
        if self._options.durable:
            _fsync(self._file.fileno())
        self._file.close()
        if not self._options.scratch:
            self._publish()
            if self._options.durable:
                self._fs.sync(self._folder)
        self._held.close()

    def _publish(self) -> None:
        options = self._options
        with ExitStack() as held:
            if options.exclusive or options.if_version is not None:
                with suppress(UnimplementedError):
                    held.enter_context(self._fs.lock(self._folder))
                self._fs.check_conditions(self._path, options)
            os.replace(self._draft, self._path)

    def abort(self) -> None:
        if not self._draft:
            return
        with self._held:
            with suppress(OSError):
                self._file.close()
            with suppress(FileNotFoundError):
                os.unlink(self._draft)


class _LocalAppender:
    """Appends in place, so that several processes can share a log. An abort takes nothing back."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest[:_MOST_PER_CALL]) :]

    def commit(self) -> None:
        with self._file:
            _fsync(self._file.fileno())

    def abort(self) -> None:
        self._file.close()
