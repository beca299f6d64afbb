"""A tensor cut into parts, which cost a few passes over it however many they are."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ckpt.caching import cached_property
from ckpt.core.dtypes import Array
from ckpt.core.geometry import (
    Box,
    Region,
    bounds_of,
    index_of,
    is_run,
    overlap,
    region_of,
    shifted,
    whole,
)
from ckpt.core.source import Advance, Chunk, Request, Source, recut, unobserved
from ckpt.core.tiling import BoxIndex
from ckpt.edits.cast import home_before_casts
from ckpt.edits.crop import Windows
from ckpt.edits.scratch import Spilled, has_room
from ckpt.edits.surgery.derived import Stored
from ckpt.errors import ResourceExhaustedError
from ckpt.frameworks.in_memory import InMemory
from ckpt.storage.reading.extent_reader import ExtentSource

#: So many parts are cheaper to read one by one than through a copy.
_FEW = 4
#: A copy of up to this size stays in memory.
_KEPT_BYTES = 64 << 10
#: Each larger copy holds a file open, so only the latest stay.
_MOST_FILES = 128
_holders: deque[weakref.ref[_Parts]] = deque()


def parts_of(tensor: Stored, boxes: Sequence[Box]) -> list[Stored]:
    """The boxes must tile the tensor."""
    parts = _Parts(tensor, boxes)
    return [Stored(parts, name) for name in parts.infos()]


class _Parts(Windows):
    """A part that is strewn over the stored bytes, as a column is, costs a pass of its own.

    So the parts that are asked for together share one. When more keep coming, one pass sorts all
    into a temporary file, which goes once they have been read.
    """

    def __init__(self, tensor: Stored, boxes: Sequence[Box]) -> None:
        windows = {f"{tensor.key}[{at}]": (tensor.key, box) for at, box in enumerate(boxes)}
        super().__init__(tensor.source, windows)
        self.inputs, self._tensor, self._boxes = [tensor.source], tensor, boxes
        self._copy: Source | None = None
        #: The passes since there last was a copy, and the elements that are still to be read.
        self._spent, self._unread = 0.0, tensor.info.size
        #: One for each process, since a fork may copy a lock that is held.
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parts, (self._tensor, self._boxes)

    def check(self, keys: Sequence[str]) -> None:
        self._inner.check([self._tensor.key])

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        cost = self._cost * sum(out.size / self._infos[key].size for key, _, out in requests)
        if copy := self._copy_for(sum(each.out.size for each in requests), min(cost, 1)):
            copy.fill(requests, advance)
        elif cost > 1:
            regions = [shifted(region, self._windows[key][1].start) for key, region, _ in requests]
            for number, place, values in self._strewn(regions):
                requests[number].out[index_of(place)] = values
                advance(values.nbytes)
        else:
            super().fill(requests, advance)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        if not self._cost and self._inner.home(self._tensor.key)[0].inputs:
            return Source.chunks(self, key, max_elements)  # a cast would compute all for each
        if copy := self._copy_for(self._infos[key].size, self._cost):
            return copy.chunks(key, max_elements)
        # A join shares a chunk among its parts, so rounds of cuts and joins would halve it each.
        least = self._tensor.chunk_elements // (16 * len(self._boxes)) if self._cost else 0
        arrays = (array for _, array in super().chunks(key, max(max_elements, least)))
        return recut(arrays, self._infos[key], max_elements)

    @cached_property
    def _cost(self) -> float:
        """The share of the tensor that is read for one part, or 0 if that is just the part."""
        home, key = home_before_casts(self._inner, self._tensor.key)
        if not isinstance(home, ExtentSource):
            return 1 if home.inputs else 0
        info, extents = self._tensor.info, home.extents(key)
        are_runs = all(is_run(box, info.shape) for box in self._boxes if all(box.shape))
        if are_runs and not any(extent.codec or extent.strides for extent in extents):
            return 0
        index, pieces = BoxIndex(self._boxes), [each.box or whole(info.shape) for each in extents]
        read = sum(math.prod(box.shape) * len(index.near(region_of(box))) for box in pieces)
        return read / max(1, info.size) / len(self._boxes)

    def _copy_for(self, elements: int, cost: float) -> Source | None:
        """Count a read, and give the copy that is to serve it, if any."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            before, self._unread = self._unread, self._unread - elements
            if (copy := self._copy) is None:
                self._spent += cost
                if self._spent > (len(self._boxes) if len(self._boxes) <= _FEW else 2):
                    copy = self._copy = self._copied()
                    self._spent = -math.inf  # a copy that cannot be had is not tried again
            if copy and self._unread <= 0 < before:  # one that is needed again will stay
                self._drop_copy()
        return copy

    def _drop_copy(self) -> None:
        self._copy, self._spent = None, 0

    def _copied(self) -> Source | None:
        info, key = self._tensor.info, self._tensor.key
        if _may_change(self._inner):
            return None
        if info.nbytes <= _KEPT_BYTES:
            (array,), windows = self._inner.load([key]), self._windows.items()
            return InMemory({name: array[index_of(region_of(box))] for name, (_, box) in windows})
        if info.dtype.is_numeric and has_room(info.nbytes):
            names, copy = (
                [name for name in self._infos if self._infos[name].size],
                Spilled(self.name),
            )
            strewn = self._strewn([region_of(self._windows[name][1]) for name in names])
            with suppress(ResourceExhaustedError):  # the parts can still be read, more slowly
                copy.write(self._infos, ((names[at], values) for at, _, values in strewn))
                _holders.append(weakref.ref(self))
                if len(_holders) > _MOST_FILES and (oldest := _holders.popleft()()):
                    oldest._drop_copy()
                return copy
        return None

    def _strewn(self, regions: Sequence[Region]) -> Iterator[tuple[int, Region, Array]]:
        """One pass: each region's number, a place in it, and the values there, in C order."""
        index, tensor = BoxIndex(list(map(bounds_of, regions))), self._tensor
        for start, array in self._inner.chunks(tensor.key, tensor.chunk_elements):
            box = Box(start, array.shape)
            for number in index.near(region_of(box)):
                if shared := overlap(regions[number], box):
                    yield number, shared[1], array[index_of(shared[0])]


def _may_change(source: Source) -> bool:
    """Whether a program's own arrays lie under the source."""
    return isinstance(source, InMemory) or (
        source.origin is None and any(map(_may_change, source.inputs))
    )
