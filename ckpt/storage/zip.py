"""Members of a zip file, read in one pass each.

`zipfile` reads the directory. Its member streams share one lock and copy every byte, so the
members are read here:

    "PK" 03 04 | 22 bytes | u16 name size | u16 extra size | name | extra | stored data
"""

from __future__ import annotations

import struct
import zipfile
import zlib
from typing import NamedTuple

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.errors import UnimplementedError
from ckpt.storage.snapshot import ReadAhead
from ckpt.storage.versioned_files import VersionedFile

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD = struct.Struct("<4s6xH10x")  # its signature and the number of members
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_FOLDER = 0x10  # among the DOS attributes
_MAX_DEFLATE_RATIO = 1032  # the densest code turns 2 bits into 258 bytes
_STEP_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    #: Where its header starts, and where the next thing in the file does.
    start: int
    stop: int
    size: int
    stored_size: int
    crc: int
    method: int
    flags: int
    is_folder: bool

    def check(self) -> None:
        """Raise ValueError unless its sizes are ones that its part of the file can hold."""
        if not 0 <= self.start <= self.stop - _LOCAL_HEADER.size - self.stored_size:
            raise ValueError("it overlaps another member, or lies outside the file")
        if self.is_folder and self.size:  # PyTorch would give uninitialised memory for it
            raise ValueError("it is marked as a folder")
        ratio = 1 if self.method == zipfile.ZIP_STORED else _MAX_DEFLATE_RATIO
        if self.size > ratio * self.stored_size:
            raise ValueError(f"{self.stored_size} stored bytes cannot hold its {self.size}")


class Directory(NamedTuple):
    #: In the order of the file.
    members: list[Member]
    comment: bytes
    #: Whether the file ends with a record that counts just these members.
    complete: bool


def read_directory(snapshot: VersionedFile) -> Directory:
    lent = snapshot.lend("a zip file", most_at_once=MAX_HEADER_BYTES)  # the directory is one read
    with lent as stream, zipfile.ZipFile(stream) as archive:
        infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
        stream.seek(snapshot.size - len(archive.comment) - _END_RECORD.size)
        signature, count = _END_RECORD.unpack(stream.read(_END_RECORD.size))
    stops = [*(info.header_offset for info in infos[1:]), snapshot.size]
    members = [
        Member(
            info.orig_filename,
            info.header_offset,
            min(stop, snapshot.size),
            info.file_size,
            info.compress_size,
            info.CRC,
            info.compress_type,
            info.flag_bits,
            bool(info.external_attr & _FOLDER),
        )
        for info, stop in zip(infos, stops, strict=False)
    ]
    complete = signature == b"PK\x05\x06" and count in (len(members) & 0xFFFF, 0xFFFF)
    return Directory(members, archive.comment, complete)


def member_names(file: VersionedFile) -> list[str]:
    return [member.name for member in read_directory(file).members]


class MemberStream:
    """A member's bytes from the start. Damage raises ValueError, a bad CRC only in `finish`."""

    def __init__(self, file: ReadAhead, member: Member, verify: bool) -> None:
        member.check()
        if member.flags & _ENCRYPTED or member.method not in (0, zipfile.ZIP_DEFLATED):
            raise UnimplementedError(
                f"{file.file.location}: {member.name!r} is encrypted, or compressed by another "
                "method than deflate; unpack the file and save it again"
            )
        self._file, self._member, self._verify = file, member, verify
        self._at = self._data_offset()
        self._stop = self._at + member.stored_size
        if self._stop > member.stop:
            raise ValueError("it overlaps another member")
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS) if member.method else None
        self._input = b""
        self._crc = 0
        self.left = member.size

    def read(self, size: int) -> bytes:
        self._require(size)
        buffer = bytearray(size)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def read_into(self, buffer: memoryview) -> None:
        self._require(len(buffer))
        step = _STEP_BYTES if self._inflater else self._file.step
        for at in range(0, len(buffer), step):
            part = buffer[at : at + step]
            if self._inflater:
                self._inflate_into(part)
            else:
                self._file.read_into(self._at, part)
                self._at += len(part)
            if self._verify:
                self._crc = zlib.crc32(part, self._crc)
            self.left -= len(part)

    def skip(self, size: int) -> None:
        if not self._verify and not self._inflater:
            self._at, self.left = self._at + size, self.left - size
            return
        scratch = memoryview(bytearray(min(size, self._file.step)))
        for at in range(0, size, self._file.step):
            self.read_into(scratch[: size - at])

    def finish(self) -> None:
        if self._verify:
            self.skip(self.left)
            if self._crc != self._member.crc:
                raise ValueError("it does not match its checksum")

    def _require(self, size: int) -> None:
        if size > self.left:
            raise ValueError("it is cut short")

    def _data_offset(self) -> int:
        member, name_at = self._member, self._member.start + _LOCAL_HEADER.size
        header = self._file.read(member.start, _LOCAL_HEADER.size)
        signature, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        name = member.name.encode("utf-8" if member.flags & _UTF8_NAME else "cp437")
        if signature != b"PK\x03\x04" or self._file.read(name_at, name_size) != name:
            raise ValueError("its header does not match the zip's directory")
        return int(name_at + name_size + extra_size)

    def _inflate_into(self, buffer: memoryview) -> None:
        assert self._inflater
        while buffer:
            try:
                data = self._inflater.decompress(self._input, len(buffer))
            except zlib.error as error:
                raise ValueError(f"it cannot be decompressed: {error}") from None
            self._input = self._inflater.unconsumed_tail
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]
            if buffer and (self._inflater.eof or not self._input):
                if self._at == self._stop or self._inflater.eof:
                    raise ValueError("it expands to fewer bytes than it claims")
                # Little at first, since a listing wants only each member's first bytes.
                size = min(self._stop - self._at, max(256, len(buffer)))
                self._input = self._file.read(self._at, size)
                self._at += size
