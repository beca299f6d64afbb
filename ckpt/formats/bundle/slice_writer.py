"""Storing a tensor as slices, from one pass over its chunks."""

from __future__ import annotations

import itertools
import math
import operator
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import Box, Shape, index_of, is_run, overlap, region_of
from ckpt.core.source import CHUNK_BYTES, Chunk, TensorInfo
from ckpt.core.tiling import BoxIndex
from ckpt.errors import ResourceExhaustedError
from ckpt.formats.bundle.entries import Piece, Stored
from ckpt.formats.bundle.shard_writer import ShardWriter
from ckpt.formats.bundle.sums import Summer

#: What one chunk has of one slice: the slice's number, and those values.
_Overlap = tuple[int, Array]


def slice_infos(info: TensorInfo) -> list[TensorInfo]:
    """Strings and variants are planned as if each slice had an even share of the bytes."""
    share = 0 if info.dtype.is_numeric else info.nbytes / max(1, info.size)
    return [
        TensorInfo(info.dtype, box.shape, (), math.ceil(share * math.prod(box.shape)))
        for box in info.slices
    ]


def write_slices(shards: ShardWriter, info: TensorInfo, chunks: Iterable[Chunk]) -> list[Stored]:
    """The piece of each of `info.slices`, which do not overlap and are not empty."""
    infos, chunks = slice_infos(info), iter(chunks)
    first = next(chunks)
    overlaps = overlaps_of(itertools.chain([first], chunks), info.slices)
    if first[1].shape == info.shape or are_consecutive(info.slices, info.shape):
        return [
            shards.write(infos[number], (array for _, array in group))
            for number, group in itertools.groupby(overlaps, operator.itemgetter(0))
        ]

    # Each chunk has a bit of several slices, so the bytes arrive out of order.
    sizes = [one.nbytes for one in infos]
    if room := shards.reserve(sum(sizes)):
        file, shard, start = room
        offsets = list(itertools.accumulate(sizes[:-1], initial=start))
        summers = [Summer(shards.summing) for _ in infos]
        for number, offset, data in _scattered(overlaps, offsets):
            file.write_at(offset, data)
            summers[number].update(data)
        return [
            Stored(Piece(shard, offset, size, summer.crc()), summer.sums())
            for offset, size, summer in zip(offsets, sizes, summers, strict=True)
        ]
    return _through_spool(shards, infos, overlaps)


def overlaps_of(chunks: Iterable[Chunk], boxes: Sequence[Box]) -> Iterator[_Overlap]:
    index = BoxIndex(boxes)
    for start, array in chunks:
        region = region_of(Box(start, array.shape))
        for number in index.near(region):
            if (shared := overlap(region, boxes[number])) is not None:
                yield number, array[index_of(shared[1])]


def are_consecutive(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether a pass in C order is done with each box before it comes to the next."""
    return all(is_run(box, shape) for box in boxes) and list(boxes) == sorted(boxes)


def _scattered(
    overlaps: Iterable[_Overlap], offsets: Sequence[int]
) -> Iterator[tuple[int, int, memoryview]]:
    """Each overlap's slice number, offset, and copied bytes. `offsets` are where slices start."""
    cursors = list(offsets)
    for number, array in overlaps:
        yield number, cursors[number], bytes_of(array.copy())
        cursors[number] += array.nbytes


def _through_spool(
    shards: ShardWriter, infos: Sequence[TensorInfo], overlaps: Iterable[_Overlap]
) -> list[Stored]:
    """For an upload, or several shards: sort the bytes out in a temporary file first."""
    with tempfile.TemporaryFile(prefix="ckpt-") as spool:

        def write_at(offset: int, data: memoryview) -> None:
            try:
                spool.seek(offset)
                spool.write(data)
                spool.flush()
            except OSError as error:
                raise ResourceExhaustedError(
                    f"cannot spool slices in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with room for the tensor"
                ) from error

        def read_back(size: int) -> Iterator[Array]:
            for at in range(0, size, CHUNK_BYTES):
                yield np.frombuffer(spool.read(min(CHUNK_BYTES, size - at)), np.uint8)

        offsets = [0, *itertools.accumulate(info.nbytes for info in infos)]
        for _, offset, data in _scattered(overlaps, offsets):
            write_at(offset, data)
        spool.seek(0)
        return [shards.write(info, read_back(info.nbytes)) for info in infos]
