"""The local filesystem, on `os` directly: fsspec's never syncs and has no positioned reads."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import AbstractContextManager
from typing import Any

from ckpt.errors import UnimplementedError
from ckpt.fs.backends.local import locks, system
from ckpt.fs.backends.local.reader import LocalReader, ReopeningReader
from ckpt.fs.backends.local.writer import LocalAppender, LocalWriter
from ckpt.fs.contract import Capabilities, FileWriter, Reader, ReaderBacked, Stat, WriteOptions
from ckpt.threads import cores

_NO_LINKS = system.UNSUPPORTED | {errno.EPERM, errno.EXDEV, errno.EMLINK}


class LocalFileSystem(ReaderBacked):
    capabilities = Capabilities(
        directories=True,
        atomic_rename=True,
        thread_safe=True,
        concurrency=min(cores(), 16),
        read_bytes=512 << 10,  # still in the CPU's cache when it is checksummed
        gap_bytes=4 << 10,
    )

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "LOCAL" if self is LOCAL else super().__reduce__()

    def stat(self, path: str) -> Stat:
        return system.describe(os.stat(path))

    def children(self, path: str) -> list[str]:
        return os.listdir(path)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def open_reader(self, path: str) -> Reader:
        return ReopeningReader(path) if system.OPEN_FILES_STAY else LocalReader(path)

    def create(self, path: str) -> FileWriter:
        return self.begin_write(path, WriteOptions())

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        return LocalWriter(self, path, options)

    def begin_append(self, path: str) -> FileWriter:
        return LocalAppender(path)

    def delete(self, path: str) -> None:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            os.rmdir(path)
        else:
            system.unlink(path)

    def make_dir(self, path: str) -> None:
        os.mkdir(path)

    def rename(self, source: str, target: str) -> None:
        try:
            system.replace(source, target)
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
        return locks.lock(path, wait=wait)

    def copy_permissions(self, source: str, target: str) -> None:
        system.copy_permissions(source, target)

    def sync(self, path: str) -> None:
        if os.name == "nt" and os.path.isdir(path):
            return
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            system.fsync(descriptor)
        finally:
            os.close(descriptor)


LOCAL = LocalFileSystem()
