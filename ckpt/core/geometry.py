"""Boxes (what is stored) and regions (what is asked for), and how they meet."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ckpt.errors import InvalidArgumentError, OutOfRangeError

Shape = tuple[int, ...]
#: The positions wanted on each axis, ascending and in bounds.
Region = tuple[range, ...]
#: A NumPy index that gives a view, even of a 0-d array.
Index = tuple[Any, ...]


class Box(NamedTuple):
    """A part of a tensor: where it starts, and how long it is on each axis."""

    start: Shape
    shape: Shape

    def __str__(self) -> str:
        spans = (f"{at}:{at + size}" for at, size in zip(self.start, self.shape, strict=True))
        return f"[{', '.join(spans)}]"


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def region_of(box: Box) -> Region:
    return tuple(range(at, at + size) for at, size in zip(box.start, box.shape, strict=True))


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


@lru_cache(maxsize=1024)  # models repeat a few shapes many times over
def whole_region(shape: Shape) -> Region:
    return tuple(map(range, shape))


def index_of(region: Region) -> Index:
    return (*(slice(axis.start, axis.stop, axis.step) for axis in region), ...)


def bounds_of(region: Region) -> Box:
    """The smallest box around a region that is not empty."""
    return Box(tuple(axis[0] for axis in region), tuple(axis[-1] - axis[0] + 1 for axis in region))


def last_of(box: Box) -> Shape:
    """The index of a box's last element in C order."""
    return tuple(at + size - 1 for at, size in zip(*box, strict=True))


def moved(box: Box, by: Shape) -> Box:
    return Box(tuple(map(operator.add, box.start, by)), box.shape)


def shifted(region: Region, by: Shape) -> Region:
    pairs = zip(region, by, strict=True)
    return tuple(range(axis.start + at, axis.stop + at, axis.step) for axis, at in pairs)


def fits(box: Box, shape: Shape) -> bool:
    return len(box.start) == len(box.shape) == len(shape) and all(
        0 <= at <= at + size <= full for at, size, full in zip(*box, shape, strict=True)
    )


def overlap(region: Region, box: Box) -> tuple[Region, Region] | None:
    """What a region and a box share, as positions in the box and in the region's result."""
    in_box, in_result = [], []
    for axis, at, size in zip(region, *box, strict=True):
        first = max(0, -((axis.start - at) // axis.step))
        stop = min(len(axis), -((axis.start - at - size) // axis.step))
        if first >= stop:
            return None
        in_box.append(range(axis[first] - at, axis[stop - 1] - at + 1, axis.step))
        in_result.append(range(first, stop))
    return tuple(in_box), tuple(in_result)


def runs(shape: Shape, max_elements: int) -> Iterator[Box]:
    """Cut a shape into boxes that follow one another in C order. An empty shape gives one."""
    max_elements = max(1, max_elements)
    if math.prod(shape) <= max_elements:
        yield whole(shape)
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= max_elements)
    inner = shape[axis + 1 :]
    step = max_elements // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for at in range(0, shape[axis], step):
            size = min(step, shape[axis] - at)
            yield Box((*outer, at, *(0,) * len(inner)), (*(1,) * axis, size, *inner))


def position(start: Sequence[int], shape: Shape) -> int:
    """How many elements come before `start` in C order."""
    count = 0
    for at, size in zip(start, shape, strict=True):
        count = count * size + at
    return count


def boxes_between(first: int, stop: int, shape: Shape) -> Iterator[Box]:
    """The few boxes that have the elements from `first` up to `stop` in C order."""
    if not shape and first < stop:
        yield whole(shape)
    while shape and first < stop:
        start = tuple(first // math.prod(shape[at + 1 :]) % size for at, size in enumerate(shape))
        axis, inner = len(shape) - 1, 1
        while axis and not start[axis] and inner * shape[axis] <= stop - first:
            axis, inner = axis - 1, inner * shape[axis]
        count = min(shape[axis] - start[axis], (stop - first) // inner)
        yield Box(start, (*(1,) * axis, count, *shape[axis + 1 :]))
        first += count * inner


def is_run(box: Box, shape: Shape) -> bool:
    """Whether the elements of a box that is not empty follow one another in C order."""
    return position(last_of(box), shape) - position(box.start, shape) + 1 == math.prod(box.shape)


def partition(shape: Shape, parts: int, axis: int = 0) -> tuple[Box, ...]:
    """Cut one axis as TensorFlow's partitioners do: evenly, the first parts one longer."""
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgumentError(f"shape {shape} has no axis {axis}")
    axis %= len(shape)
    if not 1 <= parts <= max(1, shape[axis]):
        raise InvalidArgumentError(f"axis {axis} of shape {shape} cannot be cut in {parts} parts")
    size, longer = divmod(shape[axis], parts)
    before, after = shape[:axis], shape[axis + 1 :]
    return tuple(
        Box(
            (*(0,) * axis, part * size + min(part, longer), *(0,) * len(after)),
            (*before, size + (part < longer), *after),
        )
        for part in range(parts)
    )


class BasicIndex(NamedTuple):
    """A NumPy basic index, taken apart."""

    region: Region
    #: The shape of the result, where an integer drops an axis and None adds one.
    shape: Shape
    #: Turns the result into a view that is laid out like the region.
    to_region: Index


def parse_index(index: Any, shape: Shape) -> BasicIndex:
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if len(ellipses) > 1:
        raise InvalidArgumentError("an index can have only one '...'")
    if spare < 0:
        raise OutOfRangeError(f"too many indices for shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare

    region: list[range] = []
    result: list[int] = []
    back: list[Any] = []
    for item in items:
        if item is None:
            result.append(1)
            back.append(0)
            continue
        picked = _pick(item, shape[len(region)], len(region))
        if isinstance(picked, int):
            region.append(range(picked, picked + 1))
            back.append(None)
        else:
            direction = 1 if picked.step > 0 else -1
            ascending = picked[::direction]
            first, last = (ascending[0], ascending[-1]) if picked else (0, -1)
            region.append(range(first, last + 1, ascending.step if last > first else 1))
            result.append(len(picked))
            back.append(slice(None, None, direction))
    return BasicIndex(tuple(region), tuple(result), (*back, ...))


def _pick(item: Any, size: int, axis: int) -> int | range:
    try:
        if isinstance(item, bool):  # to NumPy a mask, not a position
            raise TypeError
        picked: int | range = range(size)[item]
    except IndexError:
        raise OutOfRangeError(f"index {item} is outside axis {axis} of size {size}") from None
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"cannot index with {item!r}: use integers, slices, None and '...'"
        ) from None
    return picked
