"""A filesystem that wraps another, to count its requests and to make them slow or fail."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ckpt import fs
from ckpt.errors import InvalidArgumentError
from ckpt.fs import FileSystem, FileWriter, Reader, Stat, WriteOptions
from ckpt.fs.resolve import PathLike, StorageOptions, resolve

_OPERATIONS = (
    *("stat", "children", "open", "read", "create", "write", "commit", "abort", "delete"),
    *("make_dir", "copy", "rename", "link", "lock", "sync"),
)
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Request:
    """One call. `size` is the bytes that a read asked for or a write gave."""

    operation: str
    path: str
    size: int = 0


@dataclass
class _Fault:
    operation: str
    path: str
    error: BaseException
    skip: int
    times: float


class WatchedFileSystem(FileSystem):
    """Inside a `with` block, `url` leads to the same place as `path`, by way of this object."""

    def __init__(
        self, path: PathLike, *, latency: float = 0.0, storage_options: StorageOptions = None
    ) -> None:
        place = resolve(path, storage_options)
        self._inner, self._scheme = place.fs, f"watched{next(_numbers)}"
        self._lead = "/" if place.path.startswith("/") else ""
        self._faults: list[_Fault] = []
        self._mutex = threading.Lock()
        self.capabilities = place.fs.capabilities
        self.url = f"{self._scheme}://top/{place.path.lstrip('/')}"
        #: Seconds that every request waits.
        self.latency = latency
        self.requests: list[Request] = []

    def __enter__(self) -> WatchedFileSystem:
        fs.register(self._scheme, self)
        return self

    def __exit__(self, *exception: object) -> None:
        fs.unregister(self._scheme)

    @property
    def counts(self) -> Counter[str]:
        """The number of requests so far, by operation."""
        return Counter(request.operation for request in self.requests)

    def fail(
        self,
        operation: str = "*",
        error: BaseException | None = None,
        *,
        path: str = "*",
        skip: int = 0,
        times: int | None = None,
    ) -> None:
        """Raise `error` in place of matching requests: after `skip` of them, `times` times."""
        if operation not in ("*", *_OPERATIONS):
            known = ", ".join(_OPERATIONS)
            raise InvalidArgumentError(f"no operation is called {operation!r}; choose from {known}")
        error = error or ConnectionError("an injected fault")
        self._faults.append(
            _Fault(operation, path, error, skip, float("inf") if times is None else times)
        )

    def reset(self) -> None:
        """Forget the requests so far, and every fault."""
        self.requests.clear()
        self._faults.clear()

    def _note(self, operation: str, path: str, size: int = 0) -> FileSystem:
        time.sleep(self.latency)
        with self._mutex:
            self.requests.append(Request(operation, path, size))
            for fault in self._faults:
                if fault.operation in ("*", operation) and fnmatchcase(path, fault.path):
                    fault.skip -= 1
                    if -fault.times <= fault.skip < 0:
                        raise fault.error
        return self._inner

    def path_of(self, url: str) -> str:
        return self._lead + url.partition("://")[2].partition("/")[2]

    def stat(self, path: str) -> Stat:
        return self._note("stat", path).stat(path)

    def children(self, path: str) -> list[str]:
        return self._note("children", path).children(path)

    def scan(self, path: str) -> dict[str, Stat]:
        return self._note("children", path).scan(path)

    def is_link(self, path: str) -> bool:
        return self._inner.is_link(path)

    def read_into(self, path: str, offset: int, buffer: memoryview) -> int:
        return self._note("read", path, len(buffer)).read_into(path, offset, buffer)

    def open_reader(self, path: str) -> Reader:
        return _WatchedReader(self, path, self._note("open", path).open_reader(path))

    def create(self, path: str) -> FileWriter:
        return self.begin_write(path, WriteOptions())

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        return _WatchedWriter(self, path, self._note("create", path).begin_write(path, options))

    def begin_append(self, path: str) -> FileWriter:
        return _WatchedWriter(self, path, self._note("create", path).begin_append(path))

    def delete(self, path: str) -> None:
        self._note("delete", path).delete(path)

    def delete_dir(self, path: str) -> None:
        self._note("delete", path).delete_dir(path)

    def make_dir(self, path: str) -> None:
        self._note("make_dir", path).make_dir(path)

    def copy(self, source: str, target: str) -> None:
        self._note("copy", target).copy(source, target)

    def rename(self, source: str, target: str) -> None:
        self._note("rename", target).rename(source, target)

    def link(self, source: str, target: str) -> None:
        self._note("link", target).link(source, target)

    def lock(self, path: str, *, wait: bool = True) -> AbstractContextManager[object]:
        return self._note("lock", path).lock(path, wait=wait)

    def sync(self, path: str) -> None:
        self._note("sync", path).sync(path)

    def flush_caches(self) -> None:
        self._inner.flush_caches()


class _WatchedReader(Reader):
    def __init__(self, watcher: WatchedFileSystem, path: str, reader: Reader) -> None:
        self._note, self._path, self._reader = watcher._note, path, reader
        self.pinned = reader.pinned

    def stat(self) -> Stat:
        self._note("stat", self._path)
        return self._reader.stat()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        self._note("read", self._path, len(buffer))
        return self._reader.read_into(offset, buffer)

    def close(self) -> None:
        self._reader.close()


class _WatchedWriter:
    def __init__(self, watcher: WatchedFileSystem, path: str, writer: FileWriter) -> None:
        self._note, self._path, self._writer = watcher._note, path, writer

    def write(self, data: bytes | memoryview) -> None:
        self._note("write", self._path, len(data))
        self._writer.write(data)

    def commit(self) -> None:
        self._note("commit", self._path)
        self._writer.commit()

    def abort(self) -> None:
        self._note("abort", self._path)
        self._writer.abort()
