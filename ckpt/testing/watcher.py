"""A filesystem that wraps another, to count its requests and to make them slow or fail."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ckpt import fs
from ckpt.errors import InvalidArgumentError
from ckpt.fs import FileSystem
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.fs.wrapper import _Wrapper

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
    matched: int = 0

    def strikes(self, request: Request) -> bool:
        """Count the request if it matches, and say whether it is one of those that fail."""
        if self.operation not in ("*", request.operation):
            return False
        if not fnmatchcase(request.path, self.path):
            return False
        self.matched += 1
        return self.skip < self.matched <= self.skip + self.times


class WatchedFileSystem(_Wrapper, FileSystem):
    """Inside a `with` block, `url` leads to the same place as `path`, by way of this object."""

    def __init__(
        self, path: PathLike, *, latency: float = 0.0, storage_options: StorageOptions = None
    ) -> None:
        place = resolve(path, storage_options)
        self._watched, self._scheme = place.fs, f"watched{next(_numbers)}"
        self._leading_slash = "/" if place.path.startswith("/") else ""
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
        """Raise `error` in place of matching requests: after `skip` of them, `times` times.

        The operations are stat, children, open, read, create, write, commit, abort, delete,
        make_dir, copy, rename, link, lock and sync. `path` is a glob.
        """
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

    @property
    def _inner(self) -> FileSystem:
        return self._watched

    def _around(self, operation: str, path: str, size: int = 0) -> AbstractContextManager[object]:
        if operation in _OPERATIONS:
            time.sleep(self.latency)
            self._record(Request(operation, path, size))
        return nullcontext()

    def _record(self, request: Request) -> None:
        with self._mutex:
            self.requests.append(request)
            for fault in self._faults:
                if fault.strikes(request):
                    raise fault.error

    def path_of(self, url: str) -> str:
        return self._leading_slash + url.partition("://")[2].partition("/")[2]
