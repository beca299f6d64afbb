"""What S3, GCS and Azure share: flat keys, implied folders, and uploads in parts.

ckpt makes the requests itself, on the connections of fsspec's clients. Their file objects cannot
write on a condition, send parts side by side in bounded memory, or say which version they read.
"""

from __future__ import annotations

import asyncio
import io
from abc import abstractmethod
from collections import deque
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from ckpt.errors import AbortedError, AlreadyExistsError, InvalidArgumentError
from ckpt.fs.abandoning import is_abandoned, stop_if_abandoned
from ckpt.fs.backends.fsspec import FsspecFileSystem, wait
from ckpt.fs.backends.http_ranges import Fetched, VersionedReader
from ckpt.fs.contract import (
    Capabilities,
    FileSystem,
    FileWriter,
    Reader,
    ReaderBacked,
    Stat,
    WriteOptions,
)
from ckpt.fs.translate_errors import status_of

MIB = 1 << 20
_ABORT_SECONDS = 5
_GLANCE_SECONDS = 0.02


def part_size(least: int, size_hint: int | None, written: int) -> int:
    """The size of the next part, in whole MiB, such that S3's 10,000 parts are enough.

    With no size to go by, parts grow with the file, so that 10,000 of them hold 1.8 TB.
    """
    known = size_hint is not None and written <= size_hint
    wanted = (size_hint or 0) // 9000 if known else max(written // 1700, (size_hint or 0) // 9000)
    return -(-max(least, 5 * MIB, wanted) // MIB) * MIB


class Upload(Protocol):
    """The requests that write one object. `put` and `finish` carry the conditions."""

    #: Parts may be sent side by side.
    parallel: bool

    async def put(self, data: bytes) -> None:
        """Write the whole object at once."""

    async def begin(self) -> None: ...

    async def send(self, number: int, offset: int, part: io.BytesIO, last: bool) -> Any:
        """Send part `number`, counted from 1, and return its receipt."""

    async def finish(self, receipts: list[Any]) -> None: ...

    async def cancel(self) -> None: ...


class ObjectStore(ReaderBacked, FsspecFileSystem):
    option_help = {  # noqa: RUF012
        "concurrency": "How many reads are in flight at once",
        "read_bytes": "The size of one read",
        "part_bytes": "The least size of one part of an upload",
        "upload_bytes": "The memory that the parts of one upload may take",
    }
    concurrency = 16
    read_bytes = 8 * MIB
    part_bytes = 8 * MIB
    upload_bytes = 64 * MIB

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.option_help and value < 1:
            raise InvalidArgumentError(f"the option {name} must be at least 1")
        super().__setattr__(name, value)

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return Capabilities(
            conditional_writes=True,
            thread_safe=True,
            concurrency=self.concurrency,
            read_bytes=self.read_bytes,
            server_side_copy=type(self).copy is not FileSystem.copy,
        )

    @abstractmethod
    async def _head(self, bucket: str, key: str) -> Stat: ...

    @abstractmethod
    async def _list(self, bucket: str, prefix: str, *, everything: bool) -> dict[str, Stat]:
        """The keys, cut after the next `/`, that start with `prefix`: all, or at least one."""

    @abstractmethod
    async def _get(self, bucket: str, key: str, offset: int, buffer: memoryview) -> Fetched: ...

    @abstractmethod
    async def _remove(self, bucket: str, key: str) -> None: ...

    @abstractmethod
    def _upload(self, bucket: str, key: str, options: WriteOptions) -> Upload: ...

    def path_of(self, url: str) -> str:
        return FileSystem.path_of(self, url)

    def _split(self, path: str) -> tuple[str, str]:
        bucket, _, key = path.partition("/")
        return bucket, key

    def _object(self, path: str) -> tuple[str, str]:
        bucket, key = self._split(path)
        if not key:
            raise IsADirectoryError("this names a bucket; add the name of a file inside it")
        return bucket, key

    def _stat_file(self, path: str) -> Stat:
        try:
            return self.run(self._head(*self._object(path)))
        except Exception as error:
            if status_of(error) == 404:
                raise FileNotFoundError(path) from error
            raise

    def stat(self, path: str) -> Stat:
        bucket, key = self._split(path)
        if key:
            with suppress(FileNotFoundError):
                return self._stat_file(path)
        if bucket:
            self._names(path, everything=False)
        return Stat(is_dir=True)

    def children(self, path: str) -> list[str]:
        if not self._split(path)[0]:
            return super().children(path)
        return list(self.scan(path))

    def scan(self, path: str) -> dict[str, Stat]:
        if not self._split(path)[0]:
            return dict.fromkeys(self.children(path), Stat(is_dir=True))
        return self._names(path, everything=True)

    def is_link(self, path: str) -> bool:
        return False

    def _names(self, path: str, *, everything: bool) -> dict[str, Stat]:
        bucket, key = self._split(path)
        prefix = key and key + "/"
        try:
            keys = self.run(self._list(bucket, prefix, everything=everything))
        except Exception as error:
            if status_of(error) == 404:
                raise FileNotFoundError(path) from error
            raise
        if key and not keys:
            raise FileNotFoundError(path)
        # Where one name is both, the file wins, as it does in `stat`.
        names = {name[len(prefix) :]: keys[name] for name in sorted(keys, reverse=True)}
        return {
            name.rstrip("/"): Stat(is_dir=True) if name.endswith("/") else found
            for name, found in names.items()
            if name.rstrip("/") not in ("", ".", "..")
        }

    def open_reader(self, path: str) -> Reader:
        return VersionedReader(partial(self._stat_file, path), partial(self._fetch, path))

    def _fetch(self, path: str, offset: int, buffer: memoryview) -> Fetched:
        try:
            return self.run(self._get(*self._object(path), offset, buffer))
        except Exception as error:
            if status_of(error) == 416:
                return Fetched()
            raise

    def begin_write(self, path: str, options: WriteOptions) -> FileWriter:
        upload = self._upload(*self._object(path), options)
        return _PartWriter(self, path, upload, options)

    def check_conditions(self, path: str, options: WriteOptions) -> None:
        if options.exclusive or options.if_version is not None:
            try:
                version = self._stat_file(path).version
            except FileNotFoundError:
                version = None
            if version != options.if_version:
                raise _conflict(options)

    def delete(self, path: str) -> None:
        self.run(self._remove(*self._object(path)))

    def delete_dir(self, path: str) -> None:
        """Consoles and other tools mark a folder with an empty object."""
        bucket, key = self._split(path)
        if key:
            try:
                self.run(self._remove(bucket, key + "/"))
            except Exception as error:
                if status_of(error) != 404 and not isinstance(error, FileNotFoundError):
                    raise

    def rename(self, source: str, target: str) -> None:
        FileSystem.rename(self, source, target)


def _conflict(options: WriteOptions) -> Exception:
    if options.exclusive:
        return AlreadyExistsError("the file already exists")
    return AbortedError("another writer replaced the file")


def _is_running_on(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:  # this thread runs no loop
        return False


class _PartWriter:
    """Fills one part while others are on their way. A file of one part takes one request."""

    def __init__(
        self, store: ObjectStore, path: str, upload: Upload, options: WriteOptions
    ) -> None:
        # Some S3-like services ignore the conditions that they get, so they are also checked here.
        self._check_conditions = partial(store.check_conditions, path, options)
        self._store, self._upload, self._options = store, upload, options
        self._part = io.BytesIO()
        self._sent = 0
        self._in_flight: deque[Future[Any]] = deque()
        self._receipts: list[Any] = []
        self._begun: Future[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            size = part_size(self._store.part_bytes, self._options.size_hint, self._sent)
            if self._part.tell() >= size:  # more bytes follow, so this part is not the last
                self._explaining_failure(self._send, False)
            else:
                rest = rest[self._part.write(rest[: size - self._part.tell()]) :]

    def commit(self) -> None:
        self._explaining_failure(self._finish)

    def abort(self) -> None:
        self._part = io.BytesIO()
        while is_abandoned() and self._in_flight:  # the next save needs the link
            self._in_flight.pop().cancel()
        if self._begun is not None:
            cancelled = self._store.start(self._cancel(self._begun))
            # The collector may call this on the client's own thread, which cannot wait for itself.
            if not _is_running_on(self._store.client.loop):
                cancelled.result(_ABORT_SECONDS)

    async def _cancel(self, begun: Future[None]) -> None:
        in_flight = [asyncio.wrap_future(future) for future in self._in_flight]
        if in_flight:  # a part that arrives after the cancellation may be kept, and billed
            await asyncio.wait(in_flight, timeout=_ABORT_SECONDS / 2)
        for future in in_flight:
            if not future.cancel() and not future.cancelled():
                future.exception()  # or asyncio would log it as never retrieved
        await asyncio.wrap_future(begun)
        await self._upload.cancel()

    def _send(self, last: bool) -> None:
        if self._begun is None or last:
            self._check_conditions()
        if self._begun is None:
            self._begun = self._store.start(self._upload.begin())
        self._begun.result()
        part, size, self._part = self._part, self._part.tell(), io.BytesIO()
        room = self._store.upload_bytes // max(size, self._store.part_bytes) - 1
        self._collect_receipts(max(room, 1) - 1 if self._upload.parallel else 0)
        number = len(self._receipts) + len(self._in_flight) + 1
        self._in_flight.append(self._store.start(self._upload.send(number, self._sent, part, last)))
        self._sent += size

    def _collect_receipts(self, keep: int) -> None:
        """Take the receipts of finished parts, and wait until at most `keep` are in flight."""
        while len(self._in_flight) > keep or (self._in_flight and self._in_flight[0].done()):
            # Only parts are given up half way: they show nowhere if they arrive after all.
            while not futures.wait([self._in_flight[0]], _GLANCE_SECONDS).done:
                stop_if_abandoned()
            self._receipts.append(wait(self._in_flight[0]))
            self._in_flight.popleft()

    def _finish(self) -> None:
        if self._begun is None:
            self._check_conditions()
            self._store.run(self._upload.put(self._part.getvalue()))
        else:
            self._send(True)
            self._collect_receipts(0)
            self._store.run(self._upload.finish(self._receipts))
        self._part = io.BytesIO()

    def _explaining_failure(self, step: Any, *arguments: object) -> None:
        options = self._options
        try:
            step(*arguments)
        except Exception as error:
            status = status_of(error)
            missing = status == 404 or isinstance(error, FileNotFoundError)
            refused = status in (409, 412) or isinstance(error, FileExistsError)
            if (options.exclusive and refused) or (options.if_version and (refused or missing)):
                raise _conflict(options) from error
            if missing and self._sent:
                raise AbortedError("the store cancelled the upload; write it again") from error
            if missing:
                raise InvalidArgumentError("the bucket does not exist; create it first") from error
            raise
