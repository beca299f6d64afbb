"""`memory://`: one process's files. fsspec's own shares a position between a file's readers."""

from __future__ import annotations

import errno
import io
import itertools
import os
import threading
import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from ckpt.errors import AbortedError
from ckpt.fs.contract import Capabilities, FileWriter, Reader, ReaderBacked, Stat, WriteOptions
from ckpt.signals import HeldSignals

_versions = itertools.count(1)


@dataclass
class _Node:
    """A directory if it has `entries`, and else a file, whose bytes never change."""

    data: bytes = b""
    entries: dict[str, _Node] | None = None
    version: int = field(default_factory=lambda: next(_versions))
    mtime_ns: int = field(default_factory=time.time_ns)
    #: The node's lock in each process: a forked child could never free its parent's.
    locks: dict[int, threading.Lock] = field(default_factory=dict)

    def stat(self) -> Stat:
        return Stat(len(self.data), self.entries is not None, self.mtime_ns, str(self.version))


def _failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class MemoryFileSystem(ReaderBacked):
    """Behaves as a POSIX disk does, with links and locks."""

    capabilities = Capabilities(
        directories=True,
        atomic_rename=True,
        conditional_writes=True,
        thread_safe=True,
        concurrency=1,
        read_bytes=512 << 10,
        gap_bytes=0,
    )

    def __init__(self) -> None:
        self._top = _Node(entries={})
        self._mutex = threading.RLock()

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "MEMORY" if self is MEMORY else super().__reduce__()

    def stat(self, path: str) -> Stat:
        return self._node(path).stat()

    def children(self, path: str) -> list[str]:
        with self._mutex:
            return list(self._entries(self._node(path)))

    def open_reader(self, path: str) -> Reader:
        return _MemoryReader(self._file(path))

    def create(self, path: str) -> FileWriter:
        return self.begin_write(path, WriteOptions())

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        self._parent_and_name(path)  # raises if the folder is missing
        return _MemoryWriter(self, path, options)

    def delete(self, path: str) -> None:
        with self._mutex:
            if self._node(path).entries:
                raise _failure(errno.ENOTEMPTY)
            entries, name = self._parent_and_name(path)
            del entries[name]

    def make_dir(self, path: str) -> None:
        self._insert(path, _Node(entries={}), replace=False)

    def rename(self, source: str, target: str) -> None:
        with self._mutex:
            self._insert(target, self._file(source), replace=True)
            if source != target:
                self.delete(source)

    def link(self, source: str, target: str) -> None:
        self._insert(target, self._file(source), replace=False)

    def lock(self, path: str, *, wait: bool = True) -> AbstractContextManager[object]:
        node = self._node(path)
        lock = node.locks.setdefault(os.getpid(), threading.Lock())
        with ExitStack() as held:
            if node.entries is not None:  # as on a disk, a handler that saves finds a folder free
                held.enter_context(HeldSignals())
            if not lock.acquire(blocking=wait):
                raise AbortedError("another writer holds the lock")
            held.callback(lock.release)
            return held.pop_all()

    def _node(self, path: str) -> _Node:
        node: _Node | None = self._top
        with self._mutex:
            for name in filter(None, path.split("/")):
                node = node and self._entries(node).get(name)
        if node is None:
            raise _failure(errno.ENOENT)
        return node

    def _entries(self, node: _Node) -> dict[str, _Node]:
        if node.entries is None:
            raise _failure(errno.ENOTDIR)
        return node.entries

    def _file(self, path: str) -> _Node:
        node = self._node(path)
        if node.entries is not None:
            raise _failure(errno.EISDIR)
        return node

    def _parent_and_name(self, path: str) -> tuple[dict[str, _Node], str]:
        folder, _, name = path.rpartition("/")
        if not name:
            raise _failure(errno.EISDIR)
        return self._entries(self._node(folder)), name

    def _insert(self, path: str, node: _Node, *, replace: bool) -> None:
        with self._mutex:
            entries, name = self._parent_and_name(path)
            if name in entries:
                if not replace:
                    raise _failure(errno.EEXIST)
                self._file(path)  # raises for a directory
            entries[name] = node


MEMORY = MemoryFileSystem()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(MEMORY, "_mutex", threading.RLock()))


class _MemoryReader(Reader):
    pinned = True

    def __init__(self, node: _Node) -> None:
        self._node = node

    def stat(self) -> Stat:
        return self._node.stat()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        data = self.map()[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        return len(data)

    def map(self) -> memoryview:
        return memoryview(self._node.data)


class _MemoryWriter:
    def __init__(self, fs: MemoryFileSystem, path: str, options: WriteOptions) -> None:
        self._fs, self._path, self._options = fs, path, options
        self._data = io.BytesIO()

    def write(self, data: bytes | memoryview) -> None:
        self._data.seek(0, io.SEEK_END)
        self._data.write(data)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        self._data.seek(offset)
        self._data.write(data)

    def commit(self) -> None:
        with self._data, self._fs._mutex:
            self._fs.check_conditions(self._path, self._options)
            self._fs._insert(self._path, _Node(self._data.getvalue()), replace=True)

    def abort(self) -> None:
        self._data.close()
