"""Finding the members of a zip file that has lost its directory, from their own headers.

A writer that streams, as PyTorch's does, gives a member's size only after its data. So this reads
the whole file. The layout is drawn in zip_writer.py.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from zipfile import ZipInfo

from ckpt.fs.zip_members import Member
from ckpt.storage.versioned_files import VersionedFile

_HEADER = struct.Struct("<6xHH4xIIIHH")
_DEFERRED = 0x8
_IN_EXTRA = 0xFFFFFFFF
_WINDOW_BYTES = 4 << 20


def recover_members(file: VersionedFile) -> list[Member]:
    """Those that are whole, in the order of the file."""
    window, members, at = _Window(file), [], 0
    while (start := next(window.places_of(b"PK\x03\x04", at), None)) is not None:
        member = _member_at(window, start)
        members += [member] if member else []
        at = member.stop if member else start + 1
    return members


def _member_at(window: _Window, start: int) -> Member | None:
    if len(header := window.read(start, _HEADER.size)) < _HEADER.size:
        return None
    flags, method, crc, stored_size, size, name_size, extra_size = _HEADER.unpack(header)
    rest = window.read(start + _HEADER.size, name_size + extra_size)
    offset = start + _HEADER.size + name_size + extra_size
    if flags & _DEFERRED:
        if (found := _descriptor(window, offset)) is None:
            return None
        crc, stored_size, size = found
    elif size == _IN_EXTRA and len(rest) >= name_size + 20:
        size, stored_size = struct.unpack_from("<QQ", rest, name_size + 4)
    if offset + stored_size > window.size:
        return None
    entry = ZipInfo()
    entry.flag_bits, entry.compress_type = flags, method
    name = rest[:name_size].decode("utf-8", "replace")
    return Member(name, start, offset + stored_size, size, stored_size, crc, entry)


def _descriptor(window: _Window, offset: int) -> tuple[int, int, int] | None:
    """The CRC and sizes of the data at `offset`, from the first record that counts just up to
    itself. Its sizes have 32 bits or 64."""
    for at in window.places_of(b"PK\x07\x08", offset):
        record = window.read(at + 4, 20).ljust(20, b"\xff")
        for layout in ("<IQQ", "<III"):
            crc, stored_size, size = struct.unpack_from(layout, record)
            if stored_size == at - offset and size <= 1032 * stored_size:
                return crc, stored_size, size
        if window.read(at + 16, 4) == b"PK\x03\x04" or window.read(at + 24, 4) == b"PK\x03\x04":
            return None  # it ends a member, so this one's own record is damaged
    return None


class _Window:
    """A file, of which the part that was last wanted is held."""

    def __init__(self, file: VersionedFile) -> None:
        self._file, self.size, self._start, self._held = file, file.size, 0, b""

    def read(self, offset: int, size: int) -> bytes:
        self._hold(offset, size)
        return self._held[offset - self._start : offset - self._start + size]

    def places_of(self, mark: bytes, at: int) -> Iterator[int]:
        while at + len(mark) <= self.size:
            self._hold(at, len(mark))
            if (found := self._held.find(mark, at - self._start)) >= 0:
                at = self._start + found + 1
                yield at - 1
            else:
                at = max(at + 1, self._start + len(self._held) - len(mark) + 1)

    def _hold(self, offset: int, size: int) -> None:
        if not self._start <= offset <= self._start + len(self._held) - size:
            count = max(0, min(max(size, _WINDOW_BYTES), self.size - offset))
            self._start, self._held = offset, self._file.file.read(offset, count) if count else b""
