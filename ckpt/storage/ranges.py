"""Reading the small ranges of bytes that describe tensors, in few requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ckpt.storage.reading.plan import batches
from ckpt.storage.reading.small_reads import table_of
from ckpt.storage.versioned_files import FileSet
from ckpt.threads import for_each

#: Given an offset and a size, returns just those bytes or raises ValueError.
Read = Callable[[int, int], bytes]

_Result = TypeVar("_Result")
_HEAD_GAP_BYTES = 32 << 10  # with more, listing a file could mean fetching all of it


def examine_heads(
    files: FileSet, heads: Sequence[tuple[int, int, int]], examine: Callable[[int, Read], _Result]
) -> list[_Result]:
    """The results of `examine` for sorted (file, offset, size) ranges, each given by its number.

    It may read anywhere in the range's file, but the range itself costs it no request.
    """
    if not heads:
        return []
    rows = table_of(heads, 3)
    results: dict[int, list[_Result]] = {}

    def run(batch: slice) -> None:
        numbers, offsets, sizes = rows[batch].T
        read = reader_of(files, int(numbers[0]), int(offsets[0]), int((offsets + sizes).max()))
        results[batch.start] = [examine(at, read) for at in range(batch.start, batch.stop)]

    store = files.location.fs.capabilities
    reads = batches(rows, replace(store, gap_bytes=min(store.gap_bytes, _HEAD_GAP_BYTES)))
    for_each(run, reads, files.thread_count(large=False))
    return [result for batch in reads for result in results[batch.start]]


def reader_of(files: FileSet, number: int = 0, start: int = 0, stop: int = 0) -> Read:
    """A `Read` of one file. The bytes from `start` to `stop` are fetched at once."""
    held = files.read(number, start, stop - start) if stop > start else b""

    def read(offset: int, size: int) -> bytes:
        at = offset - start
        if at >= 0 and at + size <= len(held):
            return held[at : at + size]
        if len(data := files.read(number, offset, size)) < size:
            raise ValueError("the file is cut short")
        return data

    return read


def reader_within(whole: Read, start: int, length: int, name: str = "it") -> Read:
    """A `Read` of a file that lies inside another."""

    def read(offset: int, size: int) -> bytes:
        if not 0 <= offset <= length - size:
            raise ValueError(f"{name} ends too soon")
        return whole(start + offset, size)

    return read


def reader_in(data: bytes) -> Read:
    def read(offset: int, size: int) -> bytes:
        if not 0 <= offset <= len(data) - size:
            raise ValueError("it is cut short")
        return data[offset : offset + size]

    return read
