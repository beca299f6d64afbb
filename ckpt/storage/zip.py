"""Reading the members of a zip file that holds a checkpoint."""

from __future__ import annotations

import zlib
from functools import partial
from typing import IO, cast
from weakref import WeakKeyDictionary

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import malformed_as
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.fs.zip_members import Member, ZipDirectory
from ckpt.storage.snapshot import ReadAhead
from ckpt.storage.versioned_files import VersionedFile

_STEP_BYTES = 1 << 20

#: Parsed to tell what the file is, and kept for the reader that then opens it.
_identified: WeakKeyDictionary[VersionedFile, ZipDirectory] = WeakKeyDictionary()


def read_directory(file: VersionedFile) -> ZipDirectory:
    if directory := _identified.pop(file, None):
        return directory
    with file.lend("a zip file", most_at_once=MAX_HEADER_BYTES) as stream:  # it is one read
        return ZipDirectory(cast(IO[bytes], stream))


def member_names(file: VersionedFile) -> list[str]:
    directory = _identified[file] = read_directory(file)
    return [member.name for member in directory.members]


def check_members(file: VersionedFile, verify: bool) -> bool:
    """For a library that reads the zip itself and checks nothing. Returns whether it has CRCs,
    which PyTorch can be told to leave out."""
    members = read_directory(file).members
    small = [(member.start, member.stop) for member in members if member.size < 1 << 18]
    ahead = ReadAhead(file.file, small, most_gap=0)
    checksummed = any(member.crc for member in members)
    with file.reading():
        for member in members:
            with malformed_as(partial(damaged_member, file, member)):
                member.check()
                if verify and checksummed:
                    MemberStream(ahead, member, verify).finish()
    return checksummed


def damaged_member(file: VersionedFile, member: Member, cause: ValueError) -> DataLossError:
    return DataLossError(
        f"{file.location}: {member.name!r}, at offset {member.start}, is damaged: {cause}; "
        "copy or download the file again"
    )


class MemberStream:
    """A member's bytes from the start. Damage raises ValueError, a bad CRC only in `finish`."""

    def __init__(self, file: ReadAhead, member: Member, verify: bool) -> None:
        self._at = member.data_offset(file.read)
        if not member.is_stored and not member.is_deflated:
            raise UnimplementedError(
                f"{file.file.location}: {member.name!r} is encrypted, or compressed by another "
                "method than deflate; unpack the file and save it again"
            )
        self._file, self._member, self._verify = file, member, verify
        self._stop = self._at + member.stored_size
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS) if member.is_deflated else None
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
