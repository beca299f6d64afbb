"""Finding the members of a zip file that has lost its directory, from their own headers.

A writer that streams, as PyTorch's does, gives a member's size only after its data. So this reads
the whole file. The layout is drawn in zip_writer.py.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from ckpt.fs.zip_members import Member
from ckpt.storage.pages import Pages
from ckpt.storage.versioned_files import VersionedFile

_HEADER = struct.Struct("<6xHH4xIIIHH")
_DEFERRED = 0x8
_IN_EXTRA = 0xFFFFFFFF
_PAGE_BYTES = 4 << 20


def recover_members(file: VersionedFile) -> list[Member]:
    """The members that are whole, in the order of the file."""
    pages, members, at = Pages(file.file.read, file.size, _PAGE_BYTES, forward=True), [], 0
    while (start := next(_places_of(b"PK\x03\x04", pages, at), None)) is not None:
        member = _member_at(pages, start)
        members += [member] if member else []
        at = member.stop if member else start + 1
    return members


def _member_at(pages: Pages, start: int) -> Member | None:
    if len(header := pages.peek(start, _HEADER.size)) < _HEADER.size:
        return None
    flags, method, crc, stored_size, size, name_size, extra_size = _HEADER.unpack(header)
    rest = pages.peek(start + _HEADER.size, name_size + extra_size)
    offset = start + _HEADER.size + name_size + extra_size
    if flags & _DEFERRED:
        if (found := _descriptor(pages, offset)) is None:
            return None
        crc, stored_size, size = found
    elif size == _IN_EXTRA and len(rest) >= name_size + 20:
        size, stored_size = struct.unpack_from("<QQ", rest, name_size + 4)
    if offset + stored_size > pages.size:
        return None
    name = rest[:name_size].decode("utf-8", "replace")
    return Member(name, start, offset + stored_size, size, stored_size, crc, flags, method)


def _descriptor(pages: Pages, offset: int) -> tuple[int, int, int] | None:
    """The CRC and sizes of the data at `offset`, from the first record that counts just up to
    itself. Its sizes have 32 bits or 64."""
    for at in _places_of(b"PK\x07\x08", pages, offset):
        record = pages.peek(at + 4, 20).ljust(20, b"\xff")
        for layout in ("<IQQ", "<III"):
            crc, stored_size, size = struct.unpack_from(layout, record)
            if stored_size == at - offset and size <= 1032 * stored_size:
                return crc, stored_size, size
        if pages.peek(at + 16, 4) == b"PK\x03\x04" or pages.peek(at + 24, 4) == b"PK\x03\x04":
            return None  # it ends a member, so this one's own record is damaged
    return None


def _places_of(mark: bytes, pages: Pages, at: int) -> Iterator[int]:
    while at + len(mark) <= pages.size:
        start, held = pages.holding(at, len(mark))
        if (found := held.find(mark, at - start)) >= 0:
            at = start + found + 1
            yield at - 1
        else:
            at = max(at + 1, start + len(held) - len(mark) + 1)
