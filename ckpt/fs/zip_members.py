"""A zip file's directory, where each member's bytes lie, and unpacking a member that is packed.

`zipfile` parses the directory. Its member streams share one lock and copy every byte, so a stored
member is read as a range of the file, which starts after the member's own header:

    "PK" 03 04 | 22 bytes | u16 name size | u16 extra size | name | extra | stored data

Damage raises ValueError or one of `zipfile`'s errors: the caller knows what to call the file.
"""

from __future__ import annotations

import io
import struct
import tempfile
import zipfile
from collections.abc import Callable
from typing import IO, NamedTuple

from ckpt.errors import UnimplementedError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD = struct.Struct("<10xH4xI2x")  # the count of members, and the directory's offset
_END_SIGNATURE, _MOST_AFTER_END = b"PK\x05\x06", 1 << 16
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_FOLDER = 0x10  # among the DOS attributes
_MAX_DEFLATE_RATIO = 1032  # the densest code turns 2 bits into 258 bytes
_UNPACK_BYTES = 1 << 20
_MOST_IN_MEMORY = 16 << 20


class Member(NamedTuple):
    name: str
    #: Where the member's header starts, and where the next thing in the file does.
    start: int
    stop: int
    size: int
    stored_size: int
    crc: int
    entry: zipfile.ZipInfo

    @property
    def is_encrypted(self) -> bool:
        return bool(self.entry.flag_bits & _ENCRYPTED)

    @property
    def is_stored(self) -> bool:
        """Whether the member's bytes lie in the file uncompressed."""
        return self.entry.compress_type == zipfile.ZIP_STORED and not self.is_encrypted

    @property
    def is_deflated(self) -> bool:
        return self.entry.compress_type == zipfile.ZIP_DEFLATED and not self.is_encrypted

    def check(self) -> None:
        """Raise ValueError unless the member's sizes fit its part of the file."""
        if not 0 <= self.start <= self.stop - _LOCAL_HEADER.size - self.stored_size:
            raise ValueError("it overlaps another member, or lies outside the file")
        if self.size and self.entry.external_attr & _FOLDER:  # PyTorch skips such a member
            raise ValueError("it is marked as a folder")
        if self.size > self.stored_size and (
            self.is_stored
            or (self.is_deflated and self.size > _MAX_DEFLATE_RATIO * self.stored_size)
        ):
            raise ValueError(f"{self.stored_size} stored bytes cannot hold its {self.size}")

    def data_offset(self, read: Callable[[int, int], bytes]) -> int:
        """Where the member's stored bytes start.
        once. Raises ValueError."""
        self.check()
        is_utf8 = self.name.isascii() or self.entry.flag_bits & _UTF8_NAME
        name = self.name.encode("utf-8" if is_utf8 else "cp437")
        header = read(self.start, _LOCAL_HEADER.size + len(name))
        if len(header) < _LOCAL_HEADER.size:
            raise ValueError("the file is cut short")
        signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
        if (signature, name_size, header[_LOCAL_HEADER.size :]) != (b"PK\x03\x04", len(name), name):
            raise ValueError("its header does not match the zip's directory")
        offset: int = self.start + len(header) + extra_size
        if offset + self.stored_size > self.stop:
            raise ValueError("it overlaps another member")
        return offset


class ZipDirectory:
    """The members of the zip file in `stream`, which stays the caller's to close."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(stream)
        self.comment = self._archive.comment
        size = stream.seek(0, io.SEEK_END)
        at, count, offset = _end_record(stream, size, len(self.comment))
        #: Where the zip ends, which other bytes may follow.
        self.end = at + _END_RECORD.size + len(self.comment)
        entries = sorted(self._archive.infolist(), key=lambda entry: entry.header_offset)
        # `zipfile` passes over whatever lies before the last of several, without a word.
        shift = self._archive.start_dir - offset
        if entries and 0 < shift == entries[0].header_offset and _has_members_at(stream, 0, shift):
            raise UnimplementedError(
                f"{getattr(stream, 'name', 'it')} is several zip files end to end, as after two "
                f"saves to one open file; the last starts at byte {shift}. Give each its own file"
            )
        stops = [*(min(entry.header_offset, size) for entry in entries[1:]), size]
        #: The members, in the order of the file.
        self.members = [
            Member(
                entry.orig_filename,
                entry.header_offset,
                stop,
                entry.file_size,
                entry.compress_size,
                entry.CRC,
                entry,
            )
            for entry, stop in zip(entries, stops, strict=False)
        ]
        #: Whether the file ends with a record that counts just these members.
        self.complete = self.end == size and count in (len(entries) & 0xFFFF, 0xFFFF)

    def open(self, member: Member) -> IO[bytes]:
        """A member as a stream, in any compression of `zipfile`. The last read checks the CRC."""
        if member.is_encrypted:
            raise UnimplementedError("the zip file is encrypted; unpack it first")
        return self._archive.open(member.entry)


def _end_record(stream: IO[bytes], size: int, comment_size: int) -> tuple[int, int, int]:
    """Where the record lies that `zipfile` has found, and its fields."""
    for after in comment_size, _MOST_AFTER_END:
        start = stream.seek(max(0, size - after - _END_RECORD.size))
        tail = stream.read(size - start)
        last = len(tail) - comment_size - _END_RECORD.size
        if (at := tail.rfind(_END_SIGNATURE, 0, last + len(_END_SIGNATURE))) >= 0:
            count, offset = _END_RECORD.unpack_from(tail, at)
            return start + at, count, offset
    raise zipfile.BadZipFile("it has no end record")


def _has_members_at(stream: IO[bytes], *offsets: int) -> bool:
    return all(stream.seek(at) == at and stream.read(4) == b"PK\x03\x04" for at in offsets)


class Unpacked:
    """Ranged reads of a packed member of any archive. It is unpacked once, into a temporary file,
    as far as reads have reached. For one thread at a time."""

    def __init__(self, open_member: Callable[[], IO[bytes]]) -> None:
        self._open_member = open_member
        self._files: tuple[IO[bytes], IO[bytes]] | None = None

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """The count is short only at the end of the member."""
        if self._files is None:
            self._files = self._open_member(), tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        member, copy = self._files
        try:
            copy.seek(0, io.SEEK_END)
            while copy.tell() < offset + len(buffer) and (data := member.read(_UNPACK_BYTES)):
                copy.write(data)
        except BaseException:
            self.close()  # some bytes may be lost, so the next read starts again
            raise
        copy.seek(offset)
        data = copy.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        for file in self._files or ():
            file.close()
        self._files = None
