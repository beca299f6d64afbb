"""The file in memory in which h5py lays out an HDF5 file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ckpt.formats.hdf5 import fletcher32

_PAGE_BYTES = 4 << 10
#: The largest HDF5 chunk that ckpt writes.
CHUNK_BYTES = 1 << 20
#: What h5py writes in place of a chunk and its checksum.
ZEROS = bytes(CHUNK_BYTES + fletcher32.SIZE)


class Image:
    """A sparse file in memory, for h5py to write. Zeros added to its end are not kept."""

    def __init__(self) -> None:
        self.size = 0
        self._at = 0
        self._pages: dict[int, bytearray] = {}

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (self.size if whence == os.SEEK_END else 0)
        return self._at

    def tell(self) -> int:
        return self._at

    def truncate(self, size: int) -> None:
        self.size = size

    def flush(self) -> None:
        return

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        if self._at < self.size or not ZEROS.startswith(data):
            for number, within, done, count in _spans(self._at, len(data)):
                if number not in self._pages:
                    self._pages[number] = bytearray(_PAGE_BYTES)
                self._pages[number][within : within + count] = data[done : done + count]
        self._at += len(data)
        self.size = max(self.size, self._at)
        return len(data)

    def read(self, size: int) -> bytes:
        data = bytearray(size)
        for number, within, done, count in _spans(self._at, size):
            if page := self._pages.get(number):
                data[done : done + count] = page[within : within + count]
        self._at += size
        return bytes(data)


def _spans(offset: int, size: int) -> Iterator[tuple[int, int, int, int]]:
    """Each page's share of a range: (page number, offset in page, offset in range, size)."""
    done = 0
    while done < size:
        number, within = divmod(offset + done, _PAGE_BYTES)
        count = min(size - done, _PAGE_BYTES - within)
        yield number, within, done, count
        done += count
