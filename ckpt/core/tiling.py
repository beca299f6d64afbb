"""The slices of one tensor: whether they tile it, and which of them a region touches."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ckpt.core.geometry import Box, Region, Shape, overlap, region_of
from ckpt.core.limits import MAX_CORNERS, MAX_CUT_AXES


class Gap(str):
    """The description of elements that no slice covers: the one fault that more slices mend."""


def cover_fault(boxes: Sequence[Box], target: Box) -> str | None:
    """Describe a `Gap` or an overlap inside `target`; None if each element is in exactly one box.

    Differencing a box's indicator function along every axis leaves +1 and -1 at its corners. So
    the boxes tile the target just when all corners cancel, and the first that does not is an
    element covered wrongly. That takes linear time for any tiling, grid or not.
    """
    if not math.prod(target.shape):
        return None
    region = region_of(target)
    outlines, budget = [], MAX_CORNERS
    for box in boxes:
        if (shared := overlap(region, box)) is None:
            continue
        edges = [
            (axis.start, axis.stop) if axis.stop < size else (axis.start,)
            for axis, size in zip(shared[1], target.shape, strict=True)
        ]
        cut_axes = sum(map(len, edges)) - len(edges)
        if cut_axes > MAX_CUT_AXES:
            return f"slice {box} is cut on more than {MAX_CUT_AXES} axes, which is ckpt's limit"
        if (budget := budget - (1 << cut_axes)) < 0:
            return f"its slices have over {MAX_CORNERS} inner corners, which is ckpt's limit"
        outlines.append(edges)
    corners = Counter({(0,) * len(region): -1})
    for edges in outlines:
        for number, corner in enumerate(itertools.product(*edges)):
            corners[corner] += -1 if number.bit_count() % 2 else 1
    wrong = min((corner for corner, count in corners.items() if count), default=None)
    if wrong is None:
        return None
    point = tuple(axis[at] for axis, at in zip(region, wrong, strict=True))
    element = tuple(range(at, at + 1) for at in point)
    if holders := [box for box in boxes if overlap(element, box) is not None]:
        return f"slices {holders[0]} and {holders[1]} overlap"
    return Gap(f"no slice covers {_gap_from(point, boxes, region)}")


def is_grid(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether the boxes are equal cells that cover the shape once: the usual tiling."""
    if not boxes or not all(cell := boxes[0].shape):
        return False
    axes = [range(0, size, step) for size, step in zip(shape, cell, strict=True)]
    return (
        len(boxes) == math.prod(map(len, axes))
        and all(box.shape == cell for box in boxes)
        and {box.start for box in boxes} == set(itertools.product(*axes))
    )


def _gap_from(point: Shape, boxes: Sequence[Box], within: Region) -> Box:
    gap = [range(at, at + 1) for at in point]
    for axis in reversed(range(len(point))):
        gap[axis] = range(point[axis], within[axis].stop)
        blockers = (box.start[axis] for box in boxes if overlap(tuple(gap), box) is not None)
        gap[axis] = range(point[axis], min(blockers, default=within[axis].stop))
    return Box(point, tuple(map(len, gap)))


class BoxIndex:
    """Finds the boxes near a region: by bisection on the most finely cut axis, then in bulk."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        starts = np.array([box.start for box in boxes], np.int64, ndmin=2)
        stops = starts + np.array([box.shape for box in boxes], np.int64, ndmin=2)
        cuts = [len(set(column.tolist())) for column in starts.T]
        self._count = len(boxes)
        if not cuts:
            return
        self._axis = cuts.index(max(cuts))
        self._order = np.argsort(starts[:, self._axis], kind="stable")
        self._starts, self._stops = starts[self._order], stops[self._order]
        self._first = self._starts[:, self._axis].tolist()
        self._reach = np.maximum.accumulate(self._stops[:, self._axis]).tolist()

    def near(self, region: Region) -> list[int]:
        """The numbers, ascending, of the boxes that meet the region's bounds."""
        if not region or not self._count:
            return list(range(self._count))
        along = region[self._axis]
        span = slice(bisect_right(self._reach, along.start), bisect_left(self._first, along.stop))
        meets = (self._starts[span] < [axis.stop for axis in region]) & (
            self._stops[span] > [axis.start for axis in region]
        )
        return sorted(self._order[span][meets.all(axis=1)].tolist())
