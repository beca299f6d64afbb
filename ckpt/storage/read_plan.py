"""Planning a read: which byte ranges go into which part of which array. No I/O happens here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import (
    Box,
    Index,
    Region,
    Shape,
    bounds_of,
    index_of,
    overlap,
    position,
    region_of,
    runs,
    shape_of,
)
from ckpt.core.tiling import BoxIndex
from ckpt.fs.contract import Capabilities

#: A thread's share of a large tensor. Threads that shared a huge page would wait for each other.
_SHARE_BYTES = 8 << 20
#: What is read aside to be copied from. With less, planning costs more than the cache saves.
_RUN_BYTES = 1 << 20


class Piece(NamedTuple):
    """Where a whole tensor, or one slice of it, is stored."""

    file: int
    offset: int
    size: int
    #: The masked CRC-32C, if the format has one.
    crc: int | None


class Job(NamedTuple):
    """What is wanted of one piece: regions of it, each with the array to fill."""

    key: str
    piece: Piece
    shape: Shape
    targets: list[tuple[Region, Array]]


class Step(NamedTuple):
    """One byte range of a job's piece.

    It goes straight `into` an array's memory, or is seen as an array of `shape` and copied from.
    With neither it is read only for the checksum.
    """

    job: int
    file: int
    offset: int
    size: int
    into: memoryview | None = None
    shape: Shape = ()
    copies: Sequence[tuple[Index, Array]] = ()


def plan(
    jobs: Sequence[Job], store: Capabilities, *, whole_pieces: bool, swapped: bool = False
) -> list[list[Step]]:
    """The steps in file order, in batches that one read serves."""
    steps: list[Step] = []
    for number, job in enumerate(jobs):
        steps += _steps(number, job, store, whole_pieces, swapped)
    steps.sort(key=lambda step: (step.file, step.offset))
    if len(steps) < 2:
        return [steps] if steps else []
    ranges = np.array([(step.file, step.offset, step.size) for step in steps], np.int64)
    return [steps[batch] for batch in batches(ranges, store)]


def batches(ranges: Array, store: Capabilities) -> list[slice]:
    """Group sorted (file, offset, size) rows into reads of about `store.read_bytes`.

    Unwanted bytes are fetched only where that saves time: when exact reads would be too many to
    have in flight together.
    """
    files, offsets, sizes = ranges.T
    gaps = offsets[1:] - offsets[:-1] - sizes[:-1]
    alone = sizes > store.read_bytes // 2  # worth a read of its own, which needs no copy
    apart = alone[1:] | alone[:-1] | (gaps < 0)
    apart |= (np.diff(files) != 0) | (np.diff(offsets // store.read_bytes) != 0)
    exact = apart | (gaps > 0)
    cuts = exact if exact.sum() < max(16, store.concurrency) else apart | (gaps > store.gap_bytes)
    firsts = (np.flatnonzero(cuts) + 1).tolist()
    return list(map(slice, [0, *firsts], [*firsts, len(ranges)]))


def _steps(
    number: int, job: Job, store: Capabilities, whole_piece: bool, swapped: bool
) -> Iterator[Step]:
    file, offset, size, _ = job.piece
    region, out = job.targets[0]
    first = _contiguous_from(region, job.shape)
    if len(job.targets) == 1 and first is not None and out.flags.c_contiguous and not swapped:
        start, memory = offset + first * out.itemsize, bytes_of(out)
        share = max(_SHARE_BYTES, store.read_bytes)
        for at in range(0, len(memory), share):
            part = memory[at : at + share]
            yield Step(number, file, start + at, len(part), part)
        if whole_piece and len(memory) < size:
            for at, end in (offset, start), (start + len(memory), offset + size):
                for skipped in range(at, end, share):
                    yield Step(number, file, skipped, min(share, end - skipped))
        return

    most = max(1, max(_RUN_BYTES, store.read_bytes) // out.itemsize)
    gap = store.gap_bytes // out.itemsize
    if whole_piece and len(job.targets) == 1:
        visits = [(run, job.targets) for run in runs(job.shape, most)]
    elif whole_piece:
        index = BoxIndex([bounds_of(region) for region, _ in job.targets])
        visits = [
            (run, [job.targets[near] for near in index.near(region_of(run))])
            for run in runs(job.shape, most)
        ]
    else:
        visits = [
            (run, [target])
            for target in job.targets
            for run in _runs_over(target[0], job.shape, most, gap)
        ]
    for run, targets in visits:
        copies = [
            (index_of(shared[0]), array[index_of(shared[1])])
            for wanted, array in targets
            if (shared := overlap(wanted, run)) is not None
        ]
        at = offset + position(run.start, job.shape) * out.itemsize
        yield Step(number, file, at, math.prod(run.shape) * out.itemsize, None, run.shape, copies)


def _contiguous_from(region: Region, shape: Shape) -> int | None:
    """The position of the region's first element, if the rest follow it without a hole."""
    if shape_of(region) == shape:
        return 0
    first = position([axis[0] for axis in region], shape)
    last = position([axis[-1] for axis in region], shape)
    return first if last - first + 1 == math.prod(shape_of(region)) else None


def _runs_over(region: Region, shape: Shape, most: int, gap: int) -> Iterator[Box]:
    """Runs of at most `most` elements that cover the region, with no hole much above `gap`."""
    if not shape:
        yield Box((), ())
        return
    for axis, wanted in enumerate(region):
        inner = math.prod(shape[axis + 1 :])
        waste = inner - math.prod(shape_of(region[axis + 1 :]))
        if inner <= most and waste <= (gap if len(wanted) > 1 else 0):
            break
    close = (wanted.step - 1) * inner <= gap
    per_run = (most // inner - 1) // wanted.step + 1 if close else 1
    for outer in itertools.product(*region[:axis]):
        for at in range(0, len(wanted), per_run):
            rows = wanted[at : at + per_run]
            yield Box(
                (*outer, rows[0], *(0,) * (len(shape) - axis - 1)),
                (*(1,) * axis, rows[-1] - rows[0] + 1, *shape[axis + 1 :]),
            )
