"""A zip file's directory, whose layout is drawn in storage/zip_writer.py.

It is read as `zipfile` reads it, in a third of the time. Damage raises ValueError: the caller knows
what to call the file.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from operator import itemgetter
from typing import IO, Any

from ckpt.caching import cached_property
from ckpt.errors import UnimplementedError
from ckpt.fs.zip_members import UTF8_NAME, Member

_ENTRY = struct.Struct("<4s2xBxHH4x3I3H4xII")
_END = struct.Struct("<10xHIIH")  # the count of members, the directory's size and offset, a comment
_ZIP64_END = struct.Struct("<4s36xQQ4sI8xI")  # the same size and offset, and then the locator
_END_SIGNATURE, _MOST_AFTER_END = b"PK\x05\x06", 1 << 16
_IN_EXTRA = 0xFFFFFFFF
_LATEST_VERSION = 63


class ZipDirectory:
    """The members of the zip file in `stream`, which stays the caller's to close."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, size = stream, stream.seek(0, io.SEEK_END)
        at, before, record = _end_record(stream, size)
        count, length, offset, comment_size = _END.unpack_from(record)
        self.comment = record[_END.size :][:comment_size]
        #: Where the zip ends, which other bytes may follow.
        self.end = at + _END.size + len(self.comment)
        if wide := _zip64_place(before):
            at, (length, offset) = at - _ZIP64_END.size, wide
        if length > at or stream.seek(at - length) != at - length:
            raise ValueError("its directory would start before the file does")
        shift = at - length - offset  # other bytes may precede the zip too
        entries = sorted(_entries(stream.read(length), shift), key=itemgetter(1))
        if entries and 0 < shift == entries[0][1] and _has_members_at(stream, 0, shift):
            raise UnimplementedError(
                f"{getattr(stream, 'name', 'it')} is several zip files end to end, as after two "
                f"saves to one open file; the last starts at byte {shift}. Give each its own file"
            )
        for entry, following in zip(entries, [*entries[1:], ["", size]], strict=False):
            entry[2] = following[1] if following[1] < size else size
        #: The members, in the order of the file.
        self.members = list(map(Member._make, entries))
        #: Whether the file ends with a record that counts just these members.
        self.complete = self.end == size and count in (len(entries) & 0xFFFF, 0xFFFF)

    def open(self, member: Member) -> IO[bytes]:
        """A member as a stream, in any compression of `zipfile`. The last read checks the CRC."""
        if member.is_encrypted:
            raise UnimplementedError("the zip file is encrypted; unpack it first")
        archive, entries = self._for_unpacking
        stream: IO[bytes] = archive.open(entries[member.name, member.start])
        return stream

    @cached_property
    def _for_unpacking(self) -> tuple[Any, dict[tuple[str, int], Any]]:
        import zipfile

        archive = zipfile.ZipFile(self._stream)
        return archive, {(one.orig_filename, one.header_offset): one for one in archive.infolist()}


def _end_record(stream: IO[bytes], size: int) -> tuple[int, bytes, bytes]:
    """Where the last one lies, the bytes before it, and those from it on."""
    for after in 0, _MOST_AFTER_END:
        start = stream.seek(max(0, size - after - _END.size - _ZIP64_END.size))
        tail = stream.read(size - start)
        at = tail.rfind(_END_SIGNATURE, -after - _END.size, len(tail) - _END.size + 4)
        if 0 <= at <= len(tail) - _END.size and (after or tail.endswith(b"\0\0")):
            return start + at, tail[:at][-_ZIP64_END.size :], tail[at:]
    raise ValueError("it has no end record")


def _zip64_place(before_end: bytes) -> tuple[int, int] | None:
    """The directory's size and offset, if the zip has the records for large ones."""
    signature, length, offset, locator, disk, disks = _ZIP64_END.unpack(
        before_end.rjust(_ZIP64_END.size)
    )
    if locator != b"PK\x06\x07":
        return None
    if disk or disks > 1:
        raise ValueError("it is one part of a zip that spans several disks")
    return (length, offset) if signature == b"PK\x06\x06" else None


def _entries(directory: bytes, shift: int) -> Iterator[list[Any]]:
    """The fields of each `Member`, with no `stop` yet."""
    at, end, unpack = 0, len(directory), _ENTRY.unpack_from
    while at < end:
        try:
            mark, version, flags, method, crc, stored, size, named, extra, comment, mode, start = (
                unpack(directory, at)
            )
        except struct.error:
            raise ValueError("its directory is cut short") from None
        if mark != b"PK\x01\x02" or version > _LATEST_VERSION:
            raise ValueError("an entry of its directory is not that of a member")
        at += _ENTRY.size + named
        raw = directory[at - named : at]
        name = raw.decode() if flags & UTF8_NAME or raw.isascii() else raw.decode("cp437")
        if extra:
            size, stored, start = _widened(directory[at : at + extra], [size, stored, start])
        at += extra + comment
        yield [name, start + shift, 0, size, stored, crc, flags, method, mode]


def _widened(extra: bytes, numbers: list[int]) -> list[int]:
    """The numbers, with those that an entry has no room for taken from its extra fields."""
    at = 0
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        wanted = [place for place, n in enumerate(numbers) if n == _IN_EXTRA] if kind == 1 else []
        if not 8 * len(wanted) <= size <= len(extra) - at - 4:
            raise ValueError("an extra field in its directory is cut short")
        for position, place in enumerate(wanted):
            (numbers[place],) = struct.unpack_from("<Q", extra, at + 4 + 8 * position)
        at += 4 + size
    return numbers


def _has_members_at(stream: IO[bytes], *offsets: int) -> bool:
    return all(stream.seek(at) == at and stream.read(4) == b"PK\x03\x04" for at in offsets)
