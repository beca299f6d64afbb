"""`Pages`: many small reads of a file for the cost of a few large ones."""

from __future__ import annotations

from functools import lru_cache

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.storage.ranges import Read
from ckpt.storage.versioned_files import VersionedFile

LOCAL_PAGE_BYTES, REMOTE_PAGE_BYTES = 16 << 10, 256 << 10
_KEPT = 64


class Pages:
    """A file's pages start at multiples of `page_bytes`, and the recent ones are kept.

    A `forward` parser never turns back, so its pages start at the first byte that it wants, and
    only the latest is kept. `head` is the start of the file, if that has been read already.
    """

    def __init__(
        self, fetch: Read, size: int, page_bytes: int, *, forward: bool = False, head: bytes = b""
    ) -> None:
        def page(start: int) -> bytes:
            return fetch(start, min(page_bytes, size - start))

        self.size, self.page_bytes, self._fetch = size, page_bytes, fetch
        self._page, self._alignment = (page, 1) if forward else (lru_cache(_KEPT)(page), page_bytes)
        self._latest = 0, head

    @classmethod
    def of_file(cls, file: VersionedFile) -> Pages:
        page_bytes = LOCAL_PAGE_BYTES if file.file.pinned else REMOTE_PAGE_BYTES
        return cls(file.file.read, file.size, page_bytes)

    def peek(self, offset: int, size: int) -> bytes:
        """Fewer bytes at the end of the file."""
        start, held = self._latest
        if offset < start or offset + size > start + len(held):
            start, held = self.holding(offset, size)
        return held[offset - start : offset - start + size]

    def holding(self, offset: int, size: int) -> tuple[int, bytes]:
        """Bytes that include as much of the range as the file has, and where they start."""
        if (size := min(size, self.size - offset)) <= 0:
            return offset, b""
        start, held = self._latest
        if not start <= offset < start + len(held):
            start = offset if size > self.page_bytes else offset - offset % self._alignment
            held = self._at_least(start, size)
        if (lack := offset + size - start - len(held)) > 0:
            start, held = (
                offset,
                held[offset - start :] + self._at_least(start + len(held), lack),
            )
        self._latest = start, held
        return start, held

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or offset + size > self.size:
            raise ValueError(f"it refers to more than its {self.size} bytes")

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes. Raises ValueError."""
        self.require(offset, size)
        if size > MAX_HEADER_BYTES:
            raise ValueError(f"a value of {size} bytes is over the limit of {MAX_HEADER_BYTES}")
        if len(data := self.peek(offset, size)) < size:
            raise ValueError("it became shorter while it was being read")
        return data

    def text(self, offset: int, size: int) -> str:
        return self.read(offset, size).decode(errors="surrogateescape")

    def _at_least(self, start: int, size: int) -> bytes:
        return self._page(start) if size <= self.page_bytes else self._fetch(start, size)
