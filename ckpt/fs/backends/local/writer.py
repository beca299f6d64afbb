"""Writing local files."""

from __future__ import annotations

import os
import stat
from contextlib import ExitStack, suppress

from ckpt.errors import FailedPreconditionError, UnimplementedError
from ckpt.fs.backends.local import system
from ckpt.fs.contract import FileSystem, WriteOptions
from ckpt.fs.location import Location
from ckpt.fs.markers import hold_marker
from ckpt.fs.temp_names import staged_name, temporary_name

_RESERVE_BYTES = 1 << 20
_WRITEBACK_BYTES = 8 << 20


def _is_file(path: str) -> bool:
    """Whether a regular file is there. A folder or a device raises: it must not be replaced."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "a device, a pipe or a socket"
        raise FailedPreconditionError(f"it is {kind}; name a file")
    return True


class LocalWriter:
    """Writes beside the target and renames, so that readers and maps of the old file survive."""

    def __init__(self, fs: FileSystem, path: str, options: WriteOptions) -> None:
        self._fs, self._path, self._options = fs, path, options
        self._folder = os.path.dirname(path) or "."
        self._held = ExitStack()
        self._end = self._at = self._written_back = 0
        replaces = not options.scratch and _is_file(path)
        self._draft = self._marker = ""
        try:
            if not options.scratch:
                self._held.callback(self._delete_marker)
                hold_marker(self._new_marker, self._held)
            self._open(path if options.scratch else staged_name(self._marker, 0))
            if replaces:
                with suppress(FileNotFoundError):
                    system.copy_permissions(path, self._draft)
            if (options.size_hint or 0) >= _RESERVE_BYTES:
                system.reserve(self._file.fileno(), options.size_hint or 0)
        except BaseException:
            self.abort()
            raise

    def _open(self, draft: str) -> None:
        self._file = open(draft, "xb", buffering=0)  # noqa: SIM115
        self._draft = draft  # set only now, so that `abort` never deletes another's file

    def _new_marker(self) -> Location:
        """The draft cannot be its own marker: on SMB, a lock keeps readers out too."""
        marker = os.path.join(self._folder, temporary_name())
        with open(marker, "xb", buffering=0):
            self._marker = marker
        return Location(self._fs, marker)

    def _delete_marker(self) -> None:
        if self._marker:
            with suppress(OSError):  # left to a sweep
                os.unlink(self._marker)

    def write(self, data: bytes | memoryview) -> None:
        self.write_at(self._end, data)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write anywhere in the file. `write` carries on after the furthest byte."""
        rest = memoryview(data)
        self._end = max(self._end, offset + len(rest))
        if offset != self._at:  # each system call hands the GIL to another writer
            self._file.seek(offset)
        self._at = offset + len(rest)
        while rest:
            rest = rest[self._file.write(rest[: system.MOST_PER_CALL]) :]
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
            system.fsync(self._file.fileno())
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
            system.replace(self._draft, self._path)

    def abort(self) -> None:
        with self._held:
            if self._draft:
                with suppress(OSError):
                    self._file.close()
                with suppress(FileNotFoundError):
                    os.unlink(self._draft)


class LocalAppender:
    """Appends in place, so that several processes can share a log. An abort takes nothing back."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest[: system.MOST_PER_CALL]) :]

    def commit(self) -> None:
        with self._file:
            system.fsync(self._file.fileno())

    def abort(self) -> None:
        self._file.close()
