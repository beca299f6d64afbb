"""`Cursor`: parsing bytes from front to back, and hopping over those that are not needed."""

from __future__ import annotations

import struct
from typing import Any, TypeVar

from ckpt.storage.pages import Pages
from ckpt.storage.ranges import Read, reader_in
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.varint import decode_varint

_Kind = TypeVar("_Kind", bound="Cursor")
_MAX_VARINT_BYTES = 10
_AHEAD_BYTES = 64 << 10
_TOO_SOON = "it ends too soon"


class Cursor:
    """Running past `stop` raises ValueError. Each fetch brings at least `ahead` bytes."""

    def __init__(
        self, fetch: Read, start: int, stop: int, ahead: int = _AHEAD_BYTES, head: bytes = b""
    ) -> None:
        self.at, self.stop = start, stop
        self._peek = Pages(fetch, stop, ahead, forward=True, head=head).peek

    @classmethod
    def of_bytes(cls: type[_Kind], data: bytes) -> _Kind:
        return cls(reader_in(data), 0, len(data), head=data)

    @classmethod
    def of_file(cls, file: VersionedFile, ahead: int) -> Cursor:
        return cls(file.file.read, 0, file.size, ahead, file.head)

    @property
    def left(self) -> int:
        return self.stop - self.at

    def peek(self, size: int) -> bytes:
        """Fewer bytes at the end of the range."""
        return self._peek(self.at, min(size, self.stop - self.at))

    def skip(self, size: int) -> None:
        if size > self.left:
            raise ValueError(_TOO_SOON)
        self.at += size

    def read(self, size: int) -> bytes:
        if size > self.stop - self.at or len(data := self._peek(self.at, size)) < size:
            raise ValueError(_TOO_SOON)
        self.at += size
        return data

    def unpack(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(form, self.read(struct.calcsize(form)))

    def varint(self) -> int:
        value, size = decode_varint(self._peek(self.at, _MAX_VARINT_BYTES), 0)
        if size > self.stop - self.at:
            raise ValueError(_TOO_SOON)
        self.at += size
        return value
