"""Writing an uncompressed zip file in one pass.

`zipfile` has no public way to put bytes before the directory, and seeks back for every member.

    member     "PK" 03 04 | fields | name | extra | data | "PK" 07 08, CRC, sizes if it was deferred
    directory  for each: "PK" 01 02 | u16 maker | fields | 10 bytes | u32 offset | name | extra
    Zip64      "PK" 06 06 and "PK" 06 07, if a number is too large for the end record
    end        "PK" 05 06 | 4 bytes | u16 count, twice | u32 size, offset of the directory | comment

    fields     u16 version, flags, method, time, date | u32 CRC, size twice | u16 name, extra size
    extra      u16 1 | u16 size | a u64 for each size or offset that is given as FFFFFFFF
               "FB" | u16 size | zeros, in a member's header, to align its data
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import cache

import numpy as np

from ckpt.core.crc32c import crc32
from ckpt.fs.location import NewFile
from ckpt.storage.block_sums import SummedCopier

#: The most bytes in the comment, or in a member's name.
MAX_FIELD_BYTES = 0xFFFF

_FIELDS = "2H4xH3I2H"  # the method and the time are 0
_HEADER, _ENTRY = struct.Struct(f"<4s{_FIELDS}"), struct.Struct(f"<4s2s{_FIELDS}6x2I")
_CRC_AT = 14  # in a member's header
_MAX_PLAIN = (1 << 31) - 1  # some readers take 32-bit numbers as signed
_IN_EXTRA, _MANY_MEMBERS = 0xFFFFFFFF, 0xFFFF
_VERSION, _ZIP64_VERSION = 20, 45
_MADE_ON_UNIX = struct.pack("<BB", _ZIP64_VERSION, 3)
_FILE_MODE = 0o600
_DEFERRED_CRC, _UTF8_NAME = 0x8, 0x800
_FIRST_DATE = 0x21  # 1980-01-01, so that the same tensors give the same file
_SMALL_BYTES = 64 << 10


class ZipWriter:
    def __init__(self, file: NewFile, copier: SummedCopier, alignment: int = 1) -> None:
        self._file, self._copier, self._alignment = file, copier, alignment
        self._directory = bytearray()
        self._count = 0
        self.position = 0

    def add(
        self, name: str, size: int, chunks: Iterable[bytes | memoryview], mode: int = 0
    ) -> None:
        """A member of the `size` bytes that the chunks add up to. `mode` is as in `os.stat`."""
        start, encoded = self.position, name.encode()
        flags = 0 if name.isascii() else _UTF8_NAME
        if size <= _SMALL_BYTES:  # held back, so that its header can have the CRC at once
            data = b"".join(map(bytes, chunks))
            crc, written = crc32(data), len(data)
            self.write(self._header(encoded, flags, crc, size) + data)
        else:
            flags |= 0 if self._file.seekable else _DEFERRED_CRC
            self.write(self._header(encoded, flags, 0, size))
            crc, written = self._write_summed(chunks)
            if self._file.seekable:
                self._file.write_at(start + _CRC_AT, struct.pack("<I", crc))
            else:
                layout = "<4sIQQ" if size > _MAX_PLAIN else "<4sIII"
                self.write(struct.pack(layout, b"PK\x07\x08", crc, size, size))
        if written != size:
            raise AssertionError(f"{name!r} was given {written} bytes in place of {size}")
        self._directory += _entry(encoded, flags, crc, size, start, mode or _FILE_MODE)
        self._count += 1

    def write(self, data: bytes | memoryview) -> None:
        """Between members, these are bytes that readers of the directory pass over."""
        self._file.write(data)
        self.position += len(data)

    def finish(self, comment: bytes = b"") -> None:
        start, size, count = self.position, len(self._directory), self._count
        self.write(memoryview(self._directory))
        if count >= _MANY_MEMBERS or max(start, size) > _MAX_PLAIN:
            record = struct.pack(
                "<2sH8x4Q", _MADE_ON_UNIX, _ZIP64_VERSION, count, count, size, start
            )
            self.write(b"PK\x06\x06" + struct.pack("<Q", len(record)) + record)
            self.write(b"PK\x06\x07" + struct.pack("<4xQI", start + size, 1))
        count = min(count, _MANY_MEMBERS)
        end = struct.pack("<4x2H2IH", count, count, _plain(size), _plain(start), len(comment))
        self.write(b"PK\x05\x06" + end + comment)

    def _write_summed(self, chunks: Iterable[bytes | memoryview]) -> tuple[int, int]:
        """The CRC and the count of the very bytes that were written."""
        crc, start = 0, self.position

        def add_to_sum(data: bytes | memoryview) -> None:
            nonlocal crc
            crc = crc32(data, crc)

        for chunk in chunks:
            self._copier.copy(np.frombuffer(chunk, np.uint8), add_to_sum, self.write)
        return crc, self.position - start

    def _header(self, name: bytes, flags: int, crc: int, size: int) -> bytes:
        version, extra = _VERSION, b""
        if size > _MAX_PLAIN:
            version, extra, size = _ZIP64_VERSION, _extra(size, size), _IN_EXTRA
        if self._alignment > 1:
            end = self.position + _HEADER.size + len(name) + len(extra)
            extra += _padding(end % self._alignment, self._alignment)
        header = _HEADER.pack(
            b"PK\x03\x04", version, flags, _FIRST_DATE, crc, size, size, len(name), len(extra)
        )
        return header + name + extra


@cache
def _padding(position: int, alignment: int) -> bytes:
    size = -(position + 4) % alignment
    return b"FB" + struct.pack("<H", size) + bytes(size)


def _entry(name: bytes, flags: int, crc: int, size: int, start: int, mode: int) -> bytes:
    version, extra = _VERSION, b""
    if size > _MAX_PLAIN or start > _MAX_PLAIN:
        version, extra = _ZIP64_VERSION, _extra(size, size, start)
        size, start = _plain(size), _plain(start)
    fields = version, flags, _FIRST_DATE, crc, size, size, len(name), len(extra)
    return _ENTRY.pack(b"PK\x01\x02", _MADE_ON_UNIX, *fields, mode << 16, start) + name + extra


def _plain(number: int) -> int:
    return number if number <= _MAX_PLAIN else _IN_EXTRA


def _extra(*numbers: int) -> bytes:
    large = [number for number in numbers if number > _MAX_PLAIN]
    return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large)
