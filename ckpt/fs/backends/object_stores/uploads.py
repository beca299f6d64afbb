"""Writing an object in parts, several at a time and in bounded memory."""

from __future__ import annotations

import asyncio
import io
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

from ckpt.errors import (
    AbortedError,
    AlreadyExistsError,
    Error,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
)
from ckpt.fs.abandoning import is_abandoned, stop_if_abandoned
from ckpt.fs.backends.fsspec import FsspecFileSystem
from ckpt.fs.backends.request import Request
from ckpt.fs.contract import WriteOptions
from ckpt.fs.translate_errors import status_of

MIB = 1 << 20
_ABORT_SECONDS = 5
_POLL_SECONDS = 0.02
_MOST_PARTS = 10_000
_EQUAL_PART_BYTES = 32 * MIB  # for a file of unknown size, which may then reach 335 GB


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
    #: All parts but the last must have one size.
    equal_parts: bool

    async def put(self, data: bytes) -> None:
        """Write the whole object at once."""

    async def begin(self) -> None: ...

    async def send(self, number: int, offset: int, part: io.BytesIO, last: bool) -> Any:
        """Send part `number`, counted from 1, and return its receipt."""

    async def finish(self, receipts: list[Any]) -> None: ...

    async def cancel(self) -> None: ...


class UploadingStore(FsspecFileSystem):
    """A store whose files a `PartWriter` writes, with the options that size the parts."""

    part_bytes = 8 * MIB
    upload_bytes = 64 * MIB


def conflict(options: WriteOptions) -> Exception:
    if options.exclusive:
        return AlreadyExistsError("the file already exists")
    return AbortedError("another writer replaced the file")


def _is_running_on(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:  # this thread runs no loop
        return False


class PartWriter:
    """Fills one part while others are on their way. A file of one part takes one request."""

    def __init__(
        self, store: UploadingStore, path: str, upload: Upload, options: WriteOptions
    ) -> None:
        # Some S3-like services ignore the conditions that they get, so they are also checked here.
        self._check_conditions = partial(store.check_conditions, path, options)
        self._store, self._upload, self._options = store, upload, options
        self._part = io.BytesIO()
        self._sent = 0
        self._least = store.part_bytes
        self._in_flight: deque[Request[Any]] = deque()
        self._receipts: list[Any] = []
        self._begun: Request[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            size = self._part_size()
            if self._part.tell() >= size:  # more bytes follow, so this part is not the last
                self._explaining_failure(self._send, False)
            else:
                rest = rest[self._part.write(rest[: size - self._part.tell()]) :]

    def commit(self) -> None:
        self._explaining_failure(self._finish)

    def add_part(self, request: Callable[[int], Coroutine[Any, Any, Any]], in_flight: int) -> None:
        """Start the request for the next part, given its number, with `in_flight` at most."""
        if self._begun is None:
            self._begun = self._store.start(self._upload.begin())
        self._begun.result()
        self._collect_receipts(in_flight - 1)
        number = len(self._receipts) + len(self._in_flight) + 1
        if number > _MOST_PARTS and self._upload.equal_parts:
            raise ResourceExhaustedError(
                f"this store takes {_MOST_PARTS} parts of one size; raise the option part_bytes"
            )
        self._in_flight.append(self._store.start(request(number)))

    def receipts(self) -> list[Any]:
        """Wait for every part."""
        self._collect_receipts(0)
        return self._receipts

    def abort(self) -> None:
        self._part = io.BytesIO()
        while is_abandoned() and self._in_flight:  # free the bandwidth for the next save
            self._in_flight.pop().cancel()
        if self._begun is not None:
            cancelled = self._store.start(self._cancel(self._begun))
            # The collector may call this on the client's own thread, which cannot wait for itself.
            if not _is_running_on(self._store.client.loop):
                cancelled.ended.wait(_ABORT_SECONDS)

    async def _cancel(self, begun: Request[None]) -> None:
        in_flight = [request.task for request in self._in_flight]
        if in_flight:  # a part that arrives after the cancellation may be kept, and billed
            await asyncio.wait(in_flight, timeout=_ABORT_SECONDS / 2)
        for task in in_flight:
            task.cancel()
        await begun.task
        await self._upload.cancel()

    def _part_size(self) -> int:
        hint = self._options.size_hint
        if self._upload.equal_parts:
            return part_size(max(self._least, _EQUAL_PART_BYTES * (hint is None)), hint, 0)
        return part_size(self._least, hint, self._sent)

    def _send(self, last: bool) -> None:
        if self._begun is None or last:
            self._check_conditions()
        part, size, self._part = self._part, self._part.tell(), io.BytesIO()
        room = self._store.upload_bytes // max(size, self._least) - 1
        self.add_part(
            lambda number: self._upload.send(number, self._sent, part, last),
            max(room, 1) if self._upload.parallel else 1,
        )
        self._sent += size

    def _collect_receipts(self, keep: int) -> None:
        """Take the receipts of finished parts, and wait until at most `keep` are in flight."""
        parts = self._in_flight
        while len(parts) > keep or (parts and parts[0].ended.is_set):
            # Only a part's request may be abandoned: a part that arrives after all shows nowhere.
            while not parts[0].ended.wait(_POLL_SECONDS):
                stop_if_abandoned()
            self._receipts.append(parts[0].result())
            parts.popleft()

    def _finish(self) -> None:
        if self._begun is None:
            self._check_conditions()
            self._store.run(self._upload.put(self._part.getvalue()))
        else:
            self._send(True)
            self._store.run(self._upload.finish(self.receipts()))
        self._part = io.BytesIO()

    def _explaining_failure(self, step: Any, *arguments: object) -> None:
        options = self._options
        try:
            step(*arguments)
        except Error:
            raise
        except Exception as error:
            status = status_of(error)
            missing = status == 404 or isinstance(error, FileNotFoundError)
            refused = status in (409, 412) or isinstance(error, FileExistsError)
            if (options.exclusive and refused) or (options.if_version and (refused or missing)):
                raise conflict(options) from error
            if missing and self._sent:
                raise AbortedError("the store cancelled the upload; write it again") from error
            if missing:
                raise InvalidArgumentError("the bucket does not exist; create it first") from error
            if status == 403 and not options.exclusive:
                raise PermissionDeniedError(
                    f"{error} (HTTP 403); check the permissions and credentials. Bundles, shards "
                    "and managers replace files of their own, so a role that may only create "
                    "can save only a single file, such as m.safetensors"
                ) from error
            raise
