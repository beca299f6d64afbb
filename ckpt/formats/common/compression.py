"""Decompressing a zarr chunk in bounded memory, as it may be a whole array.

zstd is left to `zstandard`: cramjam cannot give a frame's output a part at a time.

Reading part of a chunk decompresses all that comes before it, and a stream takes up to 6 MB for
each chunk that one of the array's rows crosses.
"""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import zstandard

from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.parsing import require_room
from ckpt.storage.reading.extents import StoredBytes

_STEP = 1 << 20
_LARGEST_WINDOW = 128 << 20  # the most that zstd allocates for a frame
#: Only by their words do gzip and zstd tell bytes after a sound stream from damage within it.
_NO_FURTHER_STREAM = ("Not a gzipped file", "Unknown frame descriptor")


class Compression(NamedTuple):
    #: Wraps an object that has `read`.
    open: Callable[[Any], Any]
    #: No sound stream expands by more, which bounds what a small file can claim.
    most_ratio: int
    has_checksum: bool


def _open_zstd(stream: Any) -> Any:
    return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)


ZSTD = Compression(_open_zstd, 1 << 15, False)
GZIP = Compression(lambda stream: gzip.GzipFile(fileobj=stream, mode="rb"), 1032, True)
BY_NAME = {"zstd": ZSTD, "gzip": GZIP}


@contextmanager
def damage_as_value_error() -> Iterator[None]:
    try:
        yield
    except (zstandard.ZstdError, zlib.error, gzip.BadGzipFile, EOFError) as error:
        require_room(_LARGEST_WINDOW)
        raise ValueError(str(error)) from None


def from_zstd(data: bytes, most: int) -> bytes:
    """All of a small stream. Raises ValueError."""
    stream, result = _open_zstd(io.BytesIO(data)), bytearray()
    with damage_as_value_error():
        while part := stream.read(_STEP):
            result += part
            if len(result) > most:
                raise ValueError(f"it decompresses to over the limit of {most} bytes")
    return bytes(result)


class Ahead:
    """A piece as a stream. It reads far ahead, since each read may be a request."""

    def __init__(self, stored: StoredBytes) -> None:
        self._stored, self._at, self._held = stored, 0, memoryview(b"")

    def read(self, size: int) -> bytes:
        if not self._held:
            # Reads grow with the position: little for a glance, and few for a whole array.
            count = min(max(_STEP // 4, min(self._at // 8, 4 * _STEP)), self._left)
            self._held = np.empty(count, np.uint8).data
            if count:
                self._stored.read_into(self._at, self._held)
            self._at += count
        part, self._held = self._held[:size], self._held[size:]
        return bytes(part)

    @property
    def _left(self) -> int:
        return self._stored.size - self._at


class Decompressed:
    """The `Elements` of a compressed stream that holds `size` bytes."""

    def __init__(
        self,
        stream: Any,
        size: int,
        itemsize: int,
        checked: bool,
        note_trailing: Callable[[], None],
    ) -> None:
        self._stream, self._left, self._itemsize, self._checked = stream, size, itemsize, checked
        self._note_trailing = note_trailing

    def read_into(self, out: Array) -> None:
        buffer = bytes_of(out)
        self._left -= len(buffer)
        with damage_as_value_error():
            while buffer:
                if not (count := self._stream.readinto(buffer[: 4 * _STEP])):
                    raise ValueError("it decompresses to fewer bytes than its shape needs")
                buffer = buffer[count:]

    def skip(self, count: int) -> None:
        size = count * self._itemsize
        scratch = np.empty(min(size, _STEP), np.uint8)
        for at in range(0, size, _STEP):
            self.read_into(scratch[: size - at])

    def finish(self) -> None:
        if self._checked:
            self.skip(self._left // self._itemsize)
        try:
            with damage_as_value_error():
                if not self._left and self._stream.read(1):
                    raise ValueError("it decompresses to more bytes than its shape needs")
        except ValueError as error:
            if not any(words in str(error) for words in _NO_FURTHER_STREAM):
                raise
            self._note_trailing()
