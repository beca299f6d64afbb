"""`Pages`: many small reads of a file for the cost of a few large ones."""

from __future__ import annotations

from functools import lru_cache

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.storage.ranges import Read
from ckpt.storage.reading.extents import StoredBytes
from ckpt.storage.versioned_files import VersionedFile

_LOCAL_BYTES, _REMOTE_BYTES = 16 << 10, 256 << 10
_KEPT = 64


class Pages:
    """Reading outside the file raises ValueError."""

    def __init__(self, fetch: Read, size: int, page_bytes: int) -> None:
        self.size, self._fetch, self._page_bytes = size, fetch, page_bytes

        @lru_cache(_KEPT)
        def page(number: int) -> bytes:
            start = number * page_bytes
            return fetch(start, min(page_bytes, size - start))

        self._page = page

    @classmethod
    def of_file(cls, file: VersionedFile) -> Pages:
        return cls(file.file.read, file.size, _LOCAL_BYTES if file.file.pinned else _REMOTE_BYTES)

    @classmethod
    def of_piece(cls, stored: StoredBytes) -> Pages:
        return cls(stored.read, stored.size, _REMOTE_BYTES)

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or offset + size > self.size:
            raise ValueError(f"it refers to more than its {self.size} bytes")

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        if size > MAX_HEADER_BYTES:
            raise ValueError(f"a value of {size} bytes is over the limit of {MAX_HEADER_BYTES}")
        number, start = divmod(offset, self._page_bytes)
        if not size:
            return b""
        if size > self._page_bytes:
            data = self._fetch(offset, size)
        else:
            data = self._page(number)[start : start + size]
            if start + size > self._page_bytes:
                data += self._page(number + 1)[: size - len(data)]
        if len(data) < size:
            raise ValueError("it became shorter while it was being read")
        return data

    def text(self, offset: int, size: int) -> str:
        return self.read(offset, size).decode(errors="surrogateescape")
