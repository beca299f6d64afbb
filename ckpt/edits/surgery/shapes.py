"""Tensors whose values are those of others, in the same order: reshaped and joined."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import (
    Box,
    Region,
    Shape,
    index_of,
    overlap,
    position,
    shape_of,
    whole_region,
)
from ckpt.edits.surgery.derived import Derived, Read


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def boxes_along(shape: Shape, axis: int, sizes: Sequence[int]) -> list[Box]:
    starts = itertools.accumulate(sizes, initial=0)
    return [
        Box(with_size((0,) * len(shape), axis, start), with_size(shape, axis, size))
        for start, size in zip(starts, sizes, strict=False)
    ]


class Reshaped(Derived):
    def __init__(self, inner: Derived, shape: Shape) -> None:
        super().__init__([inner], shape)
        self._inner = inner

    def arrays(self, max_elements: int) -> Iterator[Array]:
        return self._inner.arrays(max_elements)

    def reads(self, region: Region, out: Array) -> Iterable[Read]:
        old, new = self._inner.info.shape, self.info.shape
        if out.shape == new and out.flags.c_contiguous:
            return self._inner.reads(whole_region(old), out.reshape(old))
        if [size for size in old if size != 1] == [size for size in new if size != 1]:
            # Only axes of one element come and go, so the region is a region of the old tensor.
            long = (axis for axis, size in zip(region, new, strict=True) if size != 1)
            inner = tuple(range(1) if size == 1 else next(long) for size in old)
            return self._inner.reads(inner, out.reshape(shape_of(inner)))
        self._fill_from_cover(region, out)
        return ()

    def _fill_from_cover(self, region: Region, out: Array) -> None:
        """Read the old rows from the region's first element to its last, in halves if many."""
        old, new = self._inner.info.shape, self.info.shape
        first, last = (position([axis[end] for axis in region], new) for end in (0, -1))
        if last - first > self.chunk_elements:
            axis = next(at for at, wanted in enumerate(region) if len(wanted) > 1)
            middle = len(region[axis]) // 2
            for half in slice(middle), slice(middle, None):
                part = (*region[:axis], region[axis][half], *region[axis + 1 :])
                self._fill_from_cover(part, out[(*[slice(None)] * axis, half)])
            return
        cover = _rows_between(first, last, old)
        values = np.empty(shape_of(cover), out.dtype)
        self._inner.fill(cover, values)
        places = np.ravel_multi_index(np.ix_(*region), new)
        out[...] = values.reshape(-1)[places - position([axis[0] for axis in cover], old)]


def _rows_between(first: int, last: int, shape: Shape) -> Region:
    """The smallest region that is one run in C order, and has the elements at both positions."""
    region = list(whole_region(shape))
    for axis, (low, high) in enumerate(np.unravel_index([first, last], shape)):
        region[axis] = range(low, high + 1)
        if low != high:
            break
    return tuple(region)


class Joined(Derived):
    def __init__(self, parts: Sequence[Derived], axis: int) -> None:
        sizes = [part.info.shape[axis] for part in parts]
        super().__init__(parts, with_size(parts[0].info.shape, axis, sum(sizes)))
        self._parts, self._axis = parts, axis
        self._boxes = boxes_along(self.info.shape, axis, sizes)

    def reads(self, region: Region, out: Array) -> Iterable[Read]:
        first, last = (
            bisect_right(self._boxes, region[self._axis][end], key=lambda b: b.start[self._axis])
            for end in (0, -1)
        )
        for at in range(first - 1, last):
            if shared := overlap(region, self._boxes[at]):
                yield from self._parts[at].reads(shared[0], out[index_of(shared[1])])

    def arrays(self, max_elements: int) -> Iterator[Array]:
        """Taken as matrices, the parts lie side by side. Each is passed over once."""
        parts = [part for part in self._parts if part.info.size]
        if (rows := math.prod(self.info.shape[: self._axis])) == 1:
            for part in parts:
                yield from part.arrays(max_elements)
            return
        widths = {part: part.info.size // rows for part in parts}
        if together := max_elements // sum(widths.values()):
            passes = [part.as_shape((rows, n), together * n) for part, n in widths.items()]
            for chunks in zip(*passes, strict=True):
                yield np.concatenate([array for _, array in chunks], axis=1)
            return
        share = max(1, max_elements // len(parts))
        passes = [part.as_shape((rows, n), min(n, share)) for part, n in widths.items()]
        for _ in range(rows):
            for each, width in zip(passes, widths.values(), strict=True):
                yield from (array for _, array in itertools.islice(each, -(-width // share)))
        for each in passes:
            next(each, None)  # nothing is left but the checksum
