"""Makes any backend safe to share: between threads, across a fork and through a pickle."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ckpt.fs.contract import Capabilities, FileSystem, FileWriter, Reader, Stat, WriteOptions
from ckpt.fs.duck_typed import original_of

# Collecting a parent's client in a child would close connections that the parent still uses.
_inherited: list[object] = []


class Shield(FileSystem):
    """Calls one at a time unless the backend is thread-safe, and builds a new one after a fork."""

    def __init__(
        self,
        build: Callable[[], FileSystem],
        url: str,
        options: dict[str, Any],
        find: Callable[..., FileSystem],
    ) -> None:
        """`find(url, options)` gives the same storage in any process."""
        self.url = url
        self._build, self._recipe = build, (find, (url, options))
        self._adopt(build())

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    def _adopt(self, backend: FileSystem) -> None:
        self._backend = backend
        self._mutex = nullcontext() if backend.capabilities.thread_safe else threading.RLock()
        self._pid = os.getpid()

    def wraps_the_same(self, other: Shield) -> bool:
        return original_of(self._backend) is original_of(other._backend)

    @property
    def backend(self) -> FileSystem:
        if self._pid != os.getpid():
            old, new = self._backend, self._build()
            _inherited.append(old)
            for name in old.option_help:
                setattr(new, name, getattr(old, name))
            self._adopt(new)
        return self._backend

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        declared = self._backend.capabilities
        return declared if declared.thread_safe else replace(declared, concurrency=1)

    def _call(self, target: object, method: str, *arguments: object) -> Any:
        with self._mutex:
            return getattr(target, method)(*arguments)

    def path_of(self, url: str) -> str:
        return self._backend.path_of(url)

    def stat(self, path: str) -> Stat:
        result = self._call(self.backend, "stat", path)
        if not isinstance(result, Stat):
            raise TypeError(f"the plugin's stat must return a ckpt.fs.Stat, not {type(result)}")
        return result

    def children(self, path: str) -> list[str]:
        backend = self.backend
        with self._mutex:
            return list(backend.children(path))

    def scan(self, path: str) -> dict[str, Stat]:
        return dict(self._call(self.backend, "scan", path))

    def is_link(self, path: str) -> bool:
        return bool(self._call(self.backend, "is_link", path))

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        return _count(self._call(self.backend, "read_into", path, offset, buffer))

    def open_reader(self, path: str) -> Reader:
        return _ShieldedReader(self, path)

    def create(self, path: str) -> FileWriter:
        return self._guard(self._call(self.backend, "create", path))

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        return self._guard(self._call(self.backend, "begin_write", path, options))

    def begin_append(self, path: str) -> FileWriter:
        return self._guard(self._call(self.backend, "begin_append", path))

    def _guard(self, writer: FileWriter) -> FileWriter:
        return writer if self._backend.capabilities.thread_safe else _ShieldedWriter(self, writer)

    def delete(self, path: str) -> None:
        self._call(self.backend, "delete", path)

    def make_dir(self, path: str) -> None:
        self._call(self.backend, "make_dir", path)

    def delete_dir(self, path: str) -> None:
        self._call(self.backend, "delete_dir", path)

    def copy(self, source: str, target: str) -> None:
        self._call(self.backend, "copy", source, target)

    def rename(self, source: str, target: str) -> None:
        self._call(self.backend, "rename", source, target)

    def link(self, source: str, target: str) -> None:
        self._call(self.backend, "link", source, target)

    def lock(self, path: str, *, wait: bool = True) -> AbstractContextManager[object]:
        if not callable(self.backend.lock):  # a plugin's natural name for a mutex of its own
            return super().lock(path, wait=wait)
        return self.backend.lock(path, wait=wait)  # waiting under the mutex would stop the holder

    def sync(self, path: str) -> None:
        self._call(self.backend, "sync", path)

    def flush_caches(self) -> None:
        self._call(self.backend, "flush_caches")


def _count(result: Any) -> int:
    if result is None:
        raise TypeError("the plugin's read_into must return the number of bytes it read")
    return int(result)


class _ShieldedReader(Reader):
    def __init__(self, shield: Shield, path: str) -> None:
        self._shield, self._path = shield, path
        self._open()
        self.pinned = self._reader.pinned

    def _open(self) -> None:
        self._reader: Reader = self._shield._call(self._shield.backend, "open_reader", self._path)
        self._pid = os.getpid()

    def _call(self, method: str, *arguments: object) -> Any:
        if self._pid != os.getpid() and not self.pinned:
            _inherited.append(self._reader)
            self._open()
        return self._shield._call(self._reader, method, *arguments)

    def stat(self) -> Stat:
        result: Stat = self._call("stat")
        return result

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return _count(self._call("read_into", offset, buffer))

    def map(self) -> memoryview | None:
        result: memoryview | None = self._call("map")
        return result

    def close(self) -> None:
        if self._pid == os.getpid():
            self._call("close")
        else:
            _inherited.append(self._reader)


class _ShieldedWriter:
    def __init__(self, shield: Shield, writer: FileWriter) -> None:
        self._shield, self._writer = shield, writer

    def write(self, data: bytes | memoryview) -> None:
        self._shield._call(self._writer, "write", data)

    def commit(self) -> None:
        self._shield._call(self._writer, "commit")

    def abort(self) -> None:
        self._shield._call(self._writer, "abort")
