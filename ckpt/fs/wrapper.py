"""A filesystem that passes every call on to another, with one hook around them all."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager

from ckpt.fs.contract import FileSystem, FileWriter, Reader, Stat, WriteOptions


class _Wrapper(FileSystem):
    """A wrapper's own members are private, since the public `WatchedFileSystem` inherits them."""

    @property
    @abstractmethod
    def _inner(self) -> FileSystem:
        """The filesystem that does the work."""

    @abstractmethod
    def _around(self, operation: str, path: str, size: int = 0) -> AbstractContextManager[object]:
        """The block in which a call runs. `size` is the bytes that it reads or writes."""

    def _wrap_writer(self, path: str, writer: FileWriter) -> FileWriter:
        return _WrappedWriter(self, path, writer)

    def stat(self, path: str) -> Stat:
        with self._around("stat", path):
            return self._inner.stat(path)

    def children(self, path: str) -> list[str]:
        with self._around("children", path):
            return list(self._inner.children(path))

    def scan(self, path: str) -> dict[str, Stat]:
        with self._around("children", path):
            return dict(self._inner.scan(path))

    def is_link(self, path: str) -> bool:
        with self._around("is_link", path):
            return bool(self._inner.is_link(path))

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        with self._around("read", path, len(buffer)):
            return self._inner.read_into(path, offset, buffer)

    def open_reader(self, path: str) -> Reader:
        return WrappedReader(self, path)

    def create(self, path: str) -> FileWriter:
        return self.begin_write(path, WriteOptions())

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        with self._around("create", path):
            return self._wrap_writer(path, self._inner.begin_write(path, options))

    def begin_append(self, path: str) -> FileWriter:
        with self._around("create", path):
            return self._wrap_writer(path, self._inner.begin_append(path))

    def delete(self, path: str) -> None:
        with self._around("delete", path):
            self._inner.delete(path)

    def delete_dir(self, path: str) -> None:
        with self._around("delete", path):
            self._inner.delete_dir(path)

    def make_dir(self, path: str) -> None:
        with self._around("make_dir", path):
            self._inner.make_dir(path)

    def copy(self, source: str, target: str) -> None:
        with self._around("copy", target):
            self._inner.copy(source, target)

    def rename(self, source: str, target: str) -> None:
        with self._around("rename", target):
            self._inner.rename(source, target)

    def link(self, source: str, target: str) -> None:
        with self._around("link", target):
            self._inner.link(source, target)

    def lock(self, path: str, *, wait: bool = True) -> AbstractContextManager[object]:
        with self._around("lock", path):
            return self._inner.lock(path, wait=wait)

    def copy_permissions(self, source: str, target: str) -> None:
        with self._around("copy_permissions", target):
            self._inner.copy_permissions(source, target)

    def sync(self, path: str) -> None:
        with self._around("sync", path):
            self._inner.sync(path)

    def flush_caches(self) -> None:
        with self._around("flush_caches", ""):
            self._inner.flush_caches()


class WrappedReader(Reader):
    """A reader that does not pass on `map`, whose reads the hook would not see."""

    def __init__(self, wrapper: _Wrapper, path: str) -> None:
        self._wrapper, self._path, self._around = wrapper, path, wrapper._around
        self._open()
        self.pinned = self._reader.pinned

    def _open(self) -> None:
        with self._around("open", self._path):
            self._reader = self._wrapper._inner.open_reader(self._path)

    def stat(self) -> Stat:
        with self._around("stat", self._path):
            return self._reader.stat()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self._around("read", self._path, len(buffer)):
            return self._reader.read_into(offset, buffer)

    def close(self) -> None:
        with self._around("close", self._path):
            self._reader.close()


class _WrappedWriter:
    """A writer without `write_at`, so that the file is written in order."""

    def __init__(self, wrapper: _Wrapper, path: str, writer: FileWriter) -> None:
        self._around, self._path, self._writer = wrapper._around, path, writer

    def write(self, data: bytes | memoryview) -> None:
        with self._around("write", self._path, len(data)):
            self._writer.write(data)

    def commit(self) -> None:
        with self._around("commit", self._path):
            self._writer.commit()

    def abort(self) -> None:
        with self._around("abort", self._path):
            self._writer.abort()
