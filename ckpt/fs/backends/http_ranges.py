"""Ranged reads over HTTP, which every object store speaks: one request each, of one version."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from ckpt.errors import AbortedError
from ckpt.fs.contract import Reader, Stat


@dataclass(frozen=True)
class Fetched:
    """How many bytes a request brought, and what its answer said of the file."""

    count: int = 0
    version: str = ""
    size: int | None = None


def range_header(offset: int, count: int) -> str:
    return f"bytes={offset}-{offset + count - 1}"


def content_range(headers: Mapping[str, str]) -> tuple[int, int | None]:
    """Where the body starts in the file, and the size of the file."""
    if match := re.match(r"bytes (\d+|\*)[^/]*/(\d+)?", headers.get("content-range", "")):
        return int(match[1].strip("*") or 0), int(match[2]) if match[2] else None
    length = headers.get("content-length")
    return 0, None if length is None else int(length)


async def receive(read: Callable[[int], Awaitable[bytes]], skip: int, buffer: memoryview) -> int:
    """Copy a body into `buffer` as it arrives. `skip` allows for servers that ignore the range."""
    if skip < 0:
        raise OSError("the server answered with another range than was asked for")
    while skip and (data := await read(min(skip, 1 << 20))):
        skip -= len(data)
    done = 0
    try:
        while done < len(buffer) and (data := await read(len(buffer) - done)):
            buffer[done : done + len(data)] = data
            done += len(data)
    except Exception:
        if not done:  # after some bytes, the caller asks for the rest on a new connection
            raise
    return done


class VersionedReader(Reader):
    """Raises rather than mix the bytes of two versions of a file."""

    def __init__(
        self, stat: Callable[[], Stat], fetch: Callable[[int, memoryview], Fetched]
    ) -> None:
        self._stat, self._fetch = stat, fetch
        self._version = ""
        self._size: int | None = None

    def stat(self) -> Stat:
        found = self._stat()
        self._require_same(found.version, found.size)
        return found

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if self._size is not None:
            buffer = buffer[: max(self._size - offset, 0)]
        if not buffer:
            return 0
        fetched = self._fetch(offset, buffer)
        self._require_same(fetched.version, fetched.size)
        if not fetched.count and offset < (self._size or 0):
            raise AbortedError("the file became shorter while it was being read; open it again")
        return fetched.count

    def _require_same(self, version: str, size: int | None) -> None:
        self._version = self._version or version
        self._size = size if self._size is None else self._size
        if version not in ("", self._version) or size not in (None, self._size):
            raise AbortedError("the file was replaced while it was being read; open it again")
