"""Where the bytes of a zip file's member lie, and unpacking a member that is packed.

The streams of `zipfile` share one lock and copy every byte, so a stored member is read as a range
of the file, which starts after the member's own header:

    "PK" 03 04 | 22 bytes | u16 name size | u16 extra size | name | extra | stored data

Damage raises ValueError: the caller knows what to call the file.
"""

from __future__ import annotations

import io
import struct
import tempfile
from collections.abc import Callable
from typing import IO, NamedTuple

#: The flag of a name that is not in code page 437.
UTF8_NAME = 0x800

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_HEADER_BYTES = _LOCAL_HEADER.size
_ENCRYPTED = 0x1
_STORED, _DEFLATED = 0, 8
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
    flags: int = 0
    method: int = _STORED
    #: The DOS attributes, and from bit 16 on the mode as in `os.stat`.
    attributes: int = 0

    @property
    def is_encrypted(self) -> bool:
        return bool(self.flags & _ENCRYPTED)

    @property
    def is_stored(self) -> bool:
        """Whether the member's bytes lie in the file uncompressed."""
        return self.method == _STORED and not self.flags & _ENCRYPTED

    @property
    def is_deflated(self) -> bool:
        return self.method == _DEFLATED and not self.is_encrypted

    def data_offset(self, read: Callable[[int, int], bytes]) -> int:
        """Where the member's stored bytes start. Raises ValueError unless they fit their place."""
        text, start, stop, size, stored_size, _, flags, _, attributes = self
        if not 0 <= start <= stop - _HEADER_BYTES - stored_size:
            raise ValueError("it overlaps another member, or lies outside the file")
        if attributes & _FOLDER and size:  # PyTorch skips such a member
            raise ValueError("it is marked as a folder")
        if size > stored_size and (
            self.is_stored or (self.is_deflated and size > _MAX_DEFLATE_RATIO * stored_size)
        ):
            raise ValueError(f"{stored_size} stored bytes cannot hold its {size}")
        name = text.encode() if flags & UTF8_NAME or text.isascii() else text.encode("cp437")
        header = read(start, _HEADER_BYTES + len(name))
        if len(header) < _HEADER_BYTES:
            raise ValueError("the file is cut short")
        signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
        if signature != b"PK\x03\x04" or name_size != len(name) or header[_HEADER_BYTES:] != name:
            raise ValueError("its header does not match the zip's directory")
        offset: int = start + _HEADER_BYTES + name_size + extra_size
        if offset + stored_size > stop:
            raise ValueError("it overlaps another member")
        return offset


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
