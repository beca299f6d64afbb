"""Reading values that are plain bytes straight from the file: in parallel, with ranges merged.

h5py would fetch them one at a time, under a lock that the whole process shares.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import Box, Region, Shape, index_of, overlap, position, runs, shape_of
from ckpt.core.source import Advance, Request
from ckpt.errors import DataLossError
from ckpt.formats.hdf5 import fletcher32
from ckpt.formats.hdf5.session import Window
from ckpt.storage.snapshot import each

_WIDEST_GAP = 64 << 10


class Read(NamedTuple):
    """A range of the file, and the part of an array that it fills."""

    offset: int
    size: int
    key: str
    #: The chunk that the range is in, and the positions wanted of it.
    shape: Shape
    region: Region
    out: Array
    #: The range is the whole chunk and its checksum, and else starts at the first position.
    checked: bool = False


def contiguous_reads(request: Request, shape: Shape, offset: int, most: int) -> Iterator[Read]:
    """For a dataset in one range, cut into reads of `most` bytes at most."""
    itemsize = request.out.itemsize
    cell = next(runs(shape, most // itemsize)).shape
    for start in _cells(request.region, cell):
        yield from _read(request, Box(start, cell), offset + position(start, shape) * itemsize)


def chunk_offsets(
    handle: Any, shape: Shape, chunk: Shape, itemsize: int
) -> dict[Shape, int] | None:
    """Where each chunk of an h5py dataset is. None unless all were written, with checksums."""
    size = math.prod(chunk) * itemsize + fletcher32.SIZE
    if not hasattr(handle, "chunk_iter") or len(chunk) != len(shape):  # it needs HDF5 1.12.3
        return None
    axes = [range(0, full, step) for full, step in zip(shape, chunk, strict=True)]
    stored: list[Any] = []
    handle.chunk_iter(stored.append)
    offsets = {
        one.chunk_offset: one.byte_offset
        for one in stored
        if one.size == size
        and not one.filter_mask
        and all(at in axis for at, axis in zip(one.chunk_offset, axes, strict=True))
    }
    return offsets if len(offsets) == math.prod(map(len, axes)) else None


def chunked_reads(
    request: Request, chunk: Shape, offsets: Mapping[Shape, int], verify: bool
) -> Iterator[Read]:
    """For a dataset whose chunks each end in a checksum."""
    for start in _cells(request.region, chunk):
        yield from _read(request, Box(start, chunk), offsets[start], verify)


def _cells(region: Region, cell: Shape) -> Iterator[Shape]:
    starts = (
        range(axis[0] // size * size, axis[-1] + 1, size)
        if axis.step <= size
        else [at // size * size for at in axis]
        for axis, size in zip(region, cell, strict=True)
    )
    return itertools.product(*starts)


def _read(request: Request, box: Box, offset: int, checked: bool = False) -> Iterator[Read]:
    if (shared := overlap(request.region, box)) is None:
        return
    region, out = shared[0], request.out[index_of(shared[1])]
    if checked:
        size = math.prod(box.shape) * out.itemsize + fletcher32.SIZE
    else:
        first, last = (position([axis[end] for axis in region], box.shape) for end in (0, -1))
        offset, size = offset + first * out.itemsize, (last + 1 - first) * out.itemsize
    yield Read(offset, size, request.key, box.shape, region, out, checked)


def carry_out(window: Window, reads: Sequence[Read], advance: Advance) -> None:
    """Copy the stored bytes, in the file's byte order, into each `out`."""

    def fetch(batch: list[Read]) -> None:
        _fetch(window, batch)
        advance(sum(read.out.nbytes for read in batch))

    limits = window.capabilities
    batches = list(_merged(reads, limits.read_bytes, min(limits.gap_bytes, _WIDEST_GAP)))
    each(fetch, batches, window.file.location)


def _merged(reads: Sequence[Read], most: int, gap: int) -> Iterator[list[Read]]:
    batch: list[Read] = []
    end = 0
    for read in sorted(reads, key=lambda read: read.offset):
        if batch and (read.offset > end + gap or read.offset + read.size > batch[0].offset + most):
            yield batch
            batch = []
        batch.append(read)
        end = read.offset + read.size
    if batch:
        yield batch


def _fetch(window: Window, batch: list[Read]) -> None:
    first, last = batch[0], max(batch, key=lambda read: read.offset + read.size)
    size = last.offset + last.size - first.offset
    if first.offset + size > window.size:
        raise cut_short(window, last.key, first.offset + size)
    direct = len(batch) == 1 and size == first.out.nbytes and not first.checked
    direct = direct and first.out.flags.c_contiguous
    buffer = bytes_of(first.out if direct else np.empty(size, np.uint8))
    if window.read_into(first.offset, buffer) < size:
        raise cut_short(window, last.key, first.offset + size)
    if not direct:
        for read in batch:
            _place(window, read, buffer[read.offset - first.offset :][: read.size])


def _place(window: Window, read: Read, data: memoryview) -> None:
    itemsize = read.out.itemsize
    if read.checked:
        data, checksum = data[: -fletcher32.SIZE], data[-fletcher32.SIZE :]
        if fletcher32.checksum(data) != checksum:
            raise DataLossError(
                f"{window.name}: {read.key!r} is damaged: the checksum of the {len(data)} bytes at "
                f"offset {read.offset} does not match; restore the file from a copy, or keep the "
                "other tensors with ckpt convert --salvage"
            )
        data = data[position([axis[0] for axis in read.region], read.shape) * itemsize :]
    strides = [
        axis.step * math.prod(read.shape[at + 1 :]) * itemsize
        for at, axis in enumerate(read.region)
    ]
    read.out[...] = np.ndarray(shape_of(read.region), read.out.dtype, data, 0, strides)


def cut_short(window: Window, key: str, end: int) -> DataLossError:
    return DataLossError(
        f"{window.name} is cut short or damaged: {key!r} ends at byte {end} of {window.size}; "
        "copy or download it again"
    )
