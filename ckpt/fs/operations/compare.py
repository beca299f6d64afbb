"""Whether two files, on any stores, hold the same bytes."""

from __future__ import annotations

from ckpt.fs.contract import COPY_BYTES
from ckpt.fs.location import Location


def same_content(a: Location, b: Location) -> bool:
    with a.open() as ours, b.open() as theirs:
        size = ours.stat().size
        return size == theirs.stat().size and all(
            ours.read(at, count := min(COPY_BYTES, size - at)) == theirs.read(at, count)
            for at in range(0, size, COPY_BYTES)
        )
