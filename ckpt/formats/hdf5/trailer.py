"""The CRC-32Cs that ckpt puts after the end of an HDF5 file, where HDF5 does not look.

    HDF5 file | "CKPTCRC1" | u64 count | entries | u32 CRC of the trailer so far
    entry       u64 offset | u32 size | u32 CRC | u8: 1 for a chunk of numbers, 0 for the front

HDF5's own Fletcher-32 cannot tell 0000 from FFFF, and is zero for zeros, so a chunk that was wiped
along with it still matches. The front is all that is laid out before the numbers, such as strings
and attributes. The rest is HDF5's indexes, which have sound checksums.

HDF5 cuts the trailer off when it closes a file that it could write to. So these CRCs never outlive
an edit by another tool.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.core.crc32c import crc32c
from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.formats.hdf5.fletcher32 import FLETCHER32
from ckpt.formats.hdf5.session import Window
from ckpt.storage.reading.checksums import CRC32C, MISMATCH, Algorithm, Checksum
from ckpt.storage.reading.diagnose import ADVICE

_MAGIC = b"CKPTCRC1"
_HEAD, _ENTRY, _CRC = struct.Struct("<8sQ"), struct.Struct("<QII?"), struct.Struct("<I")
#: The superblock as ckpt writes it, in version 3, up to the address of the file's end.
_SUPERBLOCK, _SUPERBLOCK_START = struct.Struct("<11s17xQ"), b"\x89HDF\r\n\x1a\n\x03\x08\x08"
#: By the version of any superblock: where it has the width of an address, and its first address.
_ADDRESSES, _MOST_SUPERBLOCK_BYTES = ((13, 24), (13, 28), (9, 12)), 128
#: Without its CRC, a chunk of zeros may have been wiped.
_UNLESS_ZEROS = Checksum(Algorithm(FLETCHER32.update, stored=lambda value: value or -1))


class Entry(NamedTuple):
    offset: int
    size: int
    crc: int
    is_chunk: bool


def encode(entries: Iterable[Entry]) -> bytes:
    body = b"".join(_ENTRY.pack(*entry) for entry in entries)
    data = _HEAD.pack(_MAGIC, len(body) // _ENTRY.size) + body
    return data + _CRC.pack(crc32c(data))


def end_of(window: Window, user_block: int) -> int:
    """Where HDF5's bytes end, or ckpt's trailer if one follows them."""
    block = window.read(user_block, _MOST_SUPERBLOCK_BYTES)
    width_at, at = _ADDRESSES[min(block[8], 2)]
    width = block[width_at]
    base, _, end = (int.from_bytes(block[at + n * width :][:width], "little") for n in range(3))
    end = max(0, end - base) + user_block  # a user block may have been put before it since
    magic, count = _HEAD.unpack(window.read(end, _HEAD.size).ljust(_HEAD.size))
    return end + (_HEAD.size + count * _ENTRY.size + _CRC.size if magic == _MAGIC else 0)


@dataclass(frozen=True)
class Trailer:
    #: By the offset of each chunk.
    crcs: dict[int, int]
    front: list[Entry]
    #: Set if the trailer itself is damaged, and so vouches for nothing.
    fault: str | None = None

    @classmethod
    def of(cls, window: Window, is_ours: bool) -> Trailer | None:
        """In a file that `is_ours`, any other bytes after HDF5's end are a damaged trailer."""
        start, end = _SUPERBLOCK.unpack(window.read(0, _SUPERBLOCK.size).ljust(_SUPERBLOCK.size))
        if start != _SUPERBLOCK_START or end >= window.size:
            return None
        data = window.read(end, min(window.size - end, MAX_HEADER_BYTES))
        magic, count = _HEAD.unpack_from(data.ljust(_HEAD.size))
        size = _HEAD.size + count * _ENTRY.size
        if magic != _MAGIC or data[size : size + _CRC.size] != _CRC.pack(crc32c(data[:size])):
            fault = f"{window.name}: the checksums at its end are damaged or cut short{ADVICE}"
            return cls({}, [], fault) if is_ours else None
        entries = list(map(Entry._make, _ENTRY.iter_unpack(data[_HEAD.size : size])))
        crcs = {entry.offset: entry.crc for entry in entries if entry.is_chunk}
        return cls(crcs, [entry for entry in entries if not entry.is_chunk])

    def checksum_at(self, offset: int) -> Checksum:
        """Of a chunk together with its Fletcher-32."""
        crc = self.crcs.get(offset)
        return _UNLESS_ZEROS if crc is None else Checksum(CRC32C, (crc,))

    def front_fault(self, window: Window) -> str | None:
        for offset, size, crc, _ in self.front:
            if crc32c(window.read(offset, size)) != crc:
                return (
                    f"{window.name}: the part with its strings and attributes {MISMATCH} in the "
                    f"{size} bytes at offset {offset}{ADVICE}"
                )
        return self.fault
