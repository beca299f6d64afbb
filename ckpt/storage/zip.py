"""The members of a zip file that holds a checkpoint: listing, inflating and checking them."""

from __future__ import annotations

import io
import struct
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, TypeVar, cast

from ckpt.core.collector import collector_paused
from ckpt.core.crc32c import crc32
from ckpt.core.dtypes import BY_NAME
from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import malformed_as
from ckpt.core.source import SourceInfo, TensorInfo
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.fs.zip_directory import ZipDirectory
from ckpt.fs.zip_members import Member
from ckpt.storage.ranges import Read, examine_heads
from ckpt.storage.reading.checksums import CRC32, MISMATCH, Checksum
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Extent
from ckpt.storage.versioned_files import FileSet, VersionedFile

OTHER_METHOD = "it is encrypted, or compressed by another method than deflate"

_Result = TypeVar("_Result")
_HEAD_BYTES = 1024  # beside the name: enough for a member's own header and for its content's
_STEP_BYTES = 1 << 20

#: Directories that were parsed to identify a file, kept for the reader that then opens it.
_identified: weakref.WeakKeyDictionary[VersionedFile, ZipDirectory] = weakref.WeakKeyDictionary()


@collector_paused()
def read_directory(file: VersionedFile) -> ZipDirectory:
    if directory := _identified.pop(file, None):
        return directory
    with file.lend("a zip file", most_at_once=MAX_HEADER_BYTES) as stream:  # it is one read
        directory = ZipDirectory(cast(IO[bytes], stream))
        if not directory.members and file.head.startswith(b"PK\x03\x04"):
            raise ValueError("it begins with a member, but its directory lists none")
        return directory


def member_names(file: VersionedFile) -> list[str]:
    directory = _identified[file] = read_directory(file)
    return [member.name for member in directory.members]


def members_from_tail(tail: bytes, start: int) -> list[Member]:
    """A zip's members, given only its bytes from `start` on. Raises ValueError."""
    try:
        return ZipDirectory(_Tail(tail, start)).members
    except ValueError as error:
        raise ValueError(f"its zip directory cannot be read: {error}") from None


class _Tail(io.BytesIO):
    """The end of a file, at the positions that it has in the whole."""

    def __init__(self, tail: bytes, start: int) -> None:
        super().__init__(tail)
        self._start = start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET:
            offset = max(0, offset - self._start)
        return super().seek(offset, whence) + self._start

    def tell(self) -> int:
        return super().tell() + self._start


def examine_members(
    files: FileSet, members: Sequence[Member], examine: Callable[[Member, Read], _Result]
) -> list[_Result]:
    """The results for members that are in the order of the file. `examine` may read anywhere, but
    each member's first bytes cost it no request: neighbours' are fetched together."""
    heads = [
        (0, m.start, min(m.stop - m.start, len(m.name) + _HEAD_BYTES))
        if 0 <= m.start <= m.stop
        else (0, max(0, min(m.start, m.stop)), 0)
        for m in members
    ]
    return examine_heads(files, heads, lambda number, read: examine(members[number], read))


class MemberStream:
    """A stored or deflated member's bytes, from the start.

    Damage raises ValueError, a bad CRC only in `finish`. `offset` is where `read` has its data.
    """

    def __init__(self, member: Member, read: Read, offset: int, verify: bool) -> None:
        self._member, self._read, self._verify = member, read, verify
        self._at, self._stop = offset, offset + member.stored_size
        self._inflater = None if member.is_stored else zlib.decompressobj(-zlib.MAX_WBITS)
        self._input = b""
        #: The CRC of the bytes so far, if the stream verifies.
        self.crc = 0
        self.left = member.size

    def read(self, size: int) -> bytes:
        if size > self.left:
            raise ValueError("it is cut short")
        data = self._inflate(size) if self._inflater else self._take(size)
        if self._verify:
            self.crc = crc32(data, self.crc)
        self.left -= size
        return data

    def read_into(self, buffer: memoryview) -> None:
        for at in range(0, len(buffer), _STEP_BYTES):
            part = buffer[at : at + _STEP_BYTES]
            part[:] = self.read(len(part))

    def skip(self, size: int) -> None:
        if not self._verify and not self._inflater:
            self._at, self.left = self._at + size, self.left - size
            return
        for at in range(0, size, _STEP_BYTES):
            self.read(min(_STEP_BYTES, size - at))

    def finish(self) -> None:
        if self._verify:
            self.skip(self.left)
            if self.crc != self._member.crc:
                raise ValueError(f"it {MISMATCH}")

    def _take(self, size: int) -> bytes:
        self._at += size
        return self._read(self._at - size, size)

    def _inflate(self, size: int) -> bytes:
        assert self._inflater
        parts = []
        while size:
            try:
                parts.append(self._inflater.decompress(self._input, size))
            except zlib.error as error:
                raise ValueError(f"it cannot be decompressed: {error}") from None
            self._input, size = self._inflater.unconsumed_tail, size - len(parts[-1])
            if size and (self._inflater.eof or not self._input):
                if self._at == self._stop or self._inflater.eof:
                    raise ValueError("it expands to fewer bytes than it claims")
                # No more than is likely to be needed, since a listing wants only the first bytes.
                self._input = self._take(min(self._stop - self._at, max(256, size)))
        return b"".join(parts)


def check_undecoded(member: Member, read: Read, whole: bool) -> None:
    """Raise ValueError if damage is why a member cannot be decoded. With `whole`, check its CRC."""
    flags, method = struct.unpack("<HH", read(member.start + 6, 4))
    if (bool(flags & 1), method) != (member.is_encrypted, member.method):
        raise ValueError("its header does not match the zip's directory")
    if whole and (member.is_stored or member.is_deflated):
        MemberStream(member, read, member.data_offset(read), verify=True).finish()


def match_crcs(files: FileSet, members: Sequence[Member]) -> bool:
    """Whether these members of the set's one file are intact."""
    file = files.require_open()

    def extent_to_check(member: Member, read: Read) -> Extent | None:
        if not member.is_stored and not member.is_deflated:
            raise UnimplementedError(
                f"{file.location}: cannot read {member.name!r}: {OTHER_METHOD}"
            )
        with malformed_as(partial(damaged_member, file, member)):
            offset = member.data_offset(read)
            if member.is_stored and member.size:
                return Extent(0, offset, member.size, checksum=Checksum(CRC32, (member.crc,)))
            MemberStream(member, read, offset, verify=True).finish()
        return None

    with file.reading():
        found = examine_members(files, members, extent_to_check)
    extents = {str(extent.offset): [extent] for extent in found if extent}
    infos = {key: TensorInfo(BY_NAME["uint8"], (one.size,)) for key, (one,) in extents.items()}
    source = ExtentSource(SourceInfo(str(file.location), "zip"), files, infos, extents)
    try:  # to give one byte of each, the reader checks all of it, on threads and without copies
        source.fill([source.allocate(key, (range(1),)) for key in infos])
    except DataLossError:
        return False
    return True


def damaged_member(file: VersionedFile, member: Member, cause: ValueError) -> DataLossError:
    return DataLossError(
        f"{file.location}: {member.name!r}, at offset {member.start}, is damaged: {cause}; "
        "copy or download the file again"
    )
