"""Planning a read: which stored elements go into which part of which array, and in which reads.

No I/O happens here. Positions count the elements of one piece, in the order of their storage.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Index, Region, Shape
from ckpt.fs.contract import Capabilities
from ckpt.storage.reading.extents import Extent

#: What is read aside to be copied from. With less, planning costs more than the cache saves.
_RUN_BYTES = 1 << 20


class Target(NamedTuple):
    """An array to fill: its element at `index` is stored at `first + dot(index, strides)`."""

    first: int
    strides: Shape
    out: Array

    @property
    def stop(self) -> int:
        return self.first + span(self.out.shape, self.strides)

    @property
    def is_run(self) -> bool:
        """Whether the array's memory is laid out just as the stored elements are."""
        return self.out.flags.c_contiguous and in_c_order(self.out.shape, self.strides)


class Stretch(NamedTuple):
    """A range of a piece's elements, and the targets that lie within it."""

    first: int
    stop: int
    targets: Sequence[Target]


@lru_cache(maxsize=1024)
def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def in_c_order(shape: Shape, strides: Shape) -> bool:
    usual = c_strides(shape)
    return strides == usual or all(
        size == 1 or a == b for size, a, b in zip(shape, strides, usual, strict=True)
    )


def span(shape: Shape, strides: Shape) -> int:
    """How many stored elements lie from the first of an array that is not empty to its last."""
    return sum(map(operator.mul, shape, strides)) - sum(strides) + 1


def target_in(extent: Extent, shape: Shape, region: Region, out: Array) -> Target:
    """The target for a region of a piece that has this shape."""
    strides = c_strides(shape) if extent.strides is None else extent.strides
    if out.shape == shape:
        return Target(extent.first, strides, out)
    first, steps = extent.first, []
    for axis, stride in zip(region, strides, strict=True):
        first += axis.start * stride
        steps.append(axis.step * stride)
    return Target(first, tuple(steps), out)


def stretch_elements(store: Capabilities, itemsize: int) -> int:
    return max(1, max(_RUN_BYTES, store.read_bytes) // itemsize)


def stretches(targets: Sequence[Target], most: int) -> list[Stretch]:
    """The targets, cut to lie in ascending ranges of at most `most` elements."""
    if len(targets) == 1 and (stop := targets[0].stop) - targets[0].first <= most:
        return [Stretch(targets[0].first, stop, targets)]
    origin = min(target.first for target in targets)
    parts: defaultdict[int, list[Target]] = defaultdict(list)
    for target in map(_in_stored_order, targets):
        for low in range(target.first - (target.first - origin) % most, target.stop, most):
            parts[low] += _within(target, low, low + most)
    return [
        Stretch(min(part.first for part in inside), max(part.stop for part in inside), inside)
        for _, inside in sorted(parts.items())
        if inside
    ]


def without_holes(target: Target, gap: int) -> list[Target]:
    """The target in parts, none of which passes over more than `gap` elements at a time."""
    if target.is_run:
        return [target]
    first, strides, out = target = _in_stored_order(target)
    inner = 1
    for axis in reversed(range(out.ndim)):
        if strides[axis] - inner > gap:
            outer: Iterator[Index] = itertools.product(*map(range, out.shape[: axis + 1]), [...])
            return [
                Target(
                    first + sum(map(operator.mul, at[:-1], strides)), strides[axis + 1 :], out[at]
                )
                for at in outer
            ]
        inner += (out.shape[axis] - 1) * strides[axis]
    return [target]


def _in_stored_order(target: Target) -> Target:
    """With the axis of the longest stride first, and no axis of size 1."""
    first, strides, out = target
    kept = [stride for stride, size in zip(strides, out.shape, strict=True) if size > 1]
    axes = sorted(range(len(kept)), key=kept.__getitem__, reverse=True)
    return Target(first, tuple(kept[axis] for axis in axes), out.squeeze().transpose(axes))


def _within(target: Target, low: int, high: int) -> Iterator[Target]:
    """The parts of a target in stored order that lie from `low` up to `high`."""
    first, strides, out = target
    stop = target.stop
    if low <= first and stop <= high:
        yield target
    elif first < high and low < stop:
        starts = range(first, first + len(out) * strides[0], strides[0])
        row = stop - starts[-1]
        touching = _between(starts, low - row + 1, high)
        inside = _between(starts, low, high - row + 1)
        if inside:
            yield Target(starts[inside.start], strides, out[inside.start : inside.stop])
        edges = range(touching.start, inside.start), range(inside.stop, touching.stop)
        for number in itertools.chain(*edges) if inside else touching:
            yield from _within(Target(starts[number], strides[1:], out[number, ...]), low, high)


def _between(values: range, low: int, high: int) -> range:
    """The numbers of the values that are at least `low` and below `high`."""
    start, stop = (-((values.start - bound) // values.step) for bound in (low, high))
    return range(max(0, start), min(len(values), stop))


def batches(ranges: Array, store: Capabilities) -> list[slice]:
    """Group sorted (file, offset, size) rows, which may overlap, into reads of about `read_bytes`.

    Unwanted bytes are fetched only where that saves time: when exact reads would be too many to
    have in flight together.
    """
    files, offsets, sizes = ranges.T
    gaps = offsets[1:] - offsets[:-1] - sizes[:-1]
    alone = sizes > store.read_bytes // 2  # worth a read of its own, which needs no copy
    apart = (alone[1:] | alone[:-1]) & ((np.diff(offsets) != 0) | (np.diff(sizes) != 0))
    apart |= (np.diff(files) != 0) | (np.diff(offsets // store.read_bytes) != 0)
    exact = apart | (gaps > 0)
    cuts = exact if exact.sum() < max(16, store.concurrency) else apart | (gaps > store.gap_bytes)
    firsts = (np.flatnonzero(cuts) + 1).tolist()
    return list(map(slice, [0, *firsts], [*firsts, len(ranges)]))
