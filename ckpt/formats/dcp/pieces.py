"""A piece of a `.distcp` file, which is a whole `torch.save` zip. Damage raises ValueError."""

from __future__ import annotations

from typing import Any

from ckpt.formats.torch.archive import Archive
from ckpt.formats.torch.values import FEW_FREE_VALUES
from ckpt.storage.ranges import Read
from ckpt.storage.zip import members_from_tail


def archive_in(
    read: Read, size: int, verify: bool, tail_bytes: int, file: int = 0, start: int = 0
) -> Any:
    """The object in a zip whose directory lies within its last `tail_bytes`."""
    tail_start = max(0, size - tail_bytes)
    members = members_from_tail(read(tail_start, size - tail_start), tail_start)
    archive = Archive(members, read, verify, FEW_FREE_VALUES)
    if missing := archive.missing():
        raise ValueError(f"it lacks {missing[0]}")
    for member in members:
        if archive.holds_storage(member):
            archive.place(member, read, file, start)
    return archive.value


def decompressed(data: bytes, most: int) -> bytes:
    from ckpt.formats.common.compression import from_zstd  # slow to import

    return from_zstd(data, most)
