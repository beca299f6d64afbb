"""A piece of a `.distcp` file, which is a whole `torch.save` zip. Damage raises ValueError."""

from __future__ import annotations

from typing import Any

from ckpt.formats.dcp.metadata import Piece
from ckpt.formats.torch.archive import Archive
from ckpt.storage.ranges import Read
from ckpt.storage.zip import members_from_tail

#: The values that a piece may unfold to: fewer than a whole file, as a folder has many pieces.
_FREE_VALUES = 1 << 14


def reader_within(piece: Piece, read: Read) -> Read:
    def within(offset: int, size: int) -> bytes:
        if not 0 <= offset <= piece.length - size:
            raise ValueError("it ends too soon")
        return read(piece.offset + offset, size)

    return within


def archive_in(
    read: Read, size: int, verify: bool, tail_bytes: int, file: int = 0, start: int = 0
) -> Any:
    """The object in a zip whose directory lies within its last `tail_bytes`."""
    tail_start = max(0, size - tail_bytes)
    members = members_from_tail(read(tail_start, size - tail_start), tail_start)
    archive = Archive(members, read, verify, _FREE_VALUES)
    if missing := archive.missing():
        raise ValueError(f"it lacks {missing[0]}")
    for member in members:
        if archive.holds_storage(member):
            archive.place(member, read, file, start)
    return archive.value


def decompressed(data: bytes, most: int) -> bytes:
    from ckpt.formats.common.compression import from_zstd  # slow to import

    return from_zstd(data, most)
