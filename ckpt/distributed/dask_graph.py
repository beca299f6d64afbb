"""The Dask graph that reads a checkpoint: chunks along the stored slices, all of them verified."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Box, region_of
from ckpt.core.source import CHUNK_BYTES, Source, TensorInfo
from ckpt.core.tiling import BoxIndex
from ckpt.formats.pickling import Shipped

Grid = tuple[tuple[int, ...], ...]


class Reading:
    """The checkpoint is in the graph once, so a worker opens it once for all its tasks."""

    def __init__(self, source: Shipped, max_chunk_bytes: int) -> None:
        self._source, self._max_chunk_bytes = source, max_chunk_bytes
        self._name = f"ckpt-open-{uuid.uuid4().hex}"
        self._layer = {self._name: DataNode(self._name, _Readers(source))}

    def array(self, key: str) -> Any:
        info, token = self._source.infos()[key], uuid.uuid4().hex
        name, readers = f"ckpt-read-{token}", TaskRef(self._name)
        grid = grid_of(info, self._max_chunk_bytes)
        pieces = self._source.inner.checked_boxes(key)
        index, uncut, layer = BoxIndex(pieces), set(pieces), dict[object, Any]()
        positions = itertools.product(*(range(len(axis)) for axis in grid))
        for position, box in zip(positions, boxes_of(grid), strict=True):
            checks = []
            if self._source.about.checksummed and box not in uncut:
                for number in index.near(region_of(box)):
                    check = (f"ckpt-verify-{token}", number)
                    layer[check] = Task(check, _Readers.check, readers, key, *pieces[number])
                    checks.append(TaskRef(check))
            chunk = (name, *position)
            layer[chunk] = Task(chunk, _Readers.read, readers, key, *box, *checks)
        graph = HighLevelGraph(
            {self._name: self._layer, name: layer}, {self._name: set(), name: {self._name}}
        )
        return da.Array(graph, name, grid, meta=np.empty((0,) * len(grid), info.dtype.dtype))


def grid_of(info: TensorInfo, max_bytes: int) -> Grid:
    """Cut wherever a slice ends; then evenly, outer axes first, until every chunk fits."""
    grid = []
    for axis, size in enumerate(info.shape):
        cuts = sorted({0, size, *(box.start[axis] for box in info.slices)})
        grid.append([stop - start for start, stop in itertools.pairwise(cuts)] or [0])
    for axis in range(len(grid) if info.size and info.dtype.is_numeric else 0):
        across = math.prod(map(max, grid)) // max(grid[axis]) * info.dtype.itemsize
        most = max(1, max_bytes // across)
        grid[axis] = [length for size in grid[axis] for length in _evenly(size, most)]
    return tuple(map(tuple, grid))


def _evenly(size: int, most: int) -> list[int]:
    count = -(-size // most)
    length, longer = divmod(size, count)
    return [length + 1] * longer + [length] * (count - longer)


def boxes_of(grid: Sequence[Sequence[int]]) -> Iterator[Box]:
    """The chunks, in C order."""
    sizes = [list(map(int, axis)) for axis in grid]
    starts = [itertools.accumulate(axis[:-1], initial=0) for axis in sizes]
    return map(Box, itertools.product(*starts), itertools.product(*sizes))


class _Readers:
    def __init__(self, source: Shipped) -> None:
        self._verified, self._unverified = source, source.unverified()

    def check(self, key: str, start: tuple[int, ...], shape: tuple[int, ...]) -> None:
        """Pass over a box for the sake of its checksum."""
        source = self._verified.inner
        info = source.info(key)
        assert info is not None
        for _ in source.chunks_of(key, Box(start, shape), CHUNK_BYTES // info.dtype.dtype.itemsize):
            pass

    def read(
        self, key: str, start: tuple[int, ...], shape: tuple[int, ...], *checks: None
    ) -> Array:
        return _read(self._unverified if checks else self._verified, key, Box(start, shape))


def _read(source: Source, key: str, box: Box) -> Array:
    request = source.allocate(key, region_of(box))
    source.fill([request])
    return request.out
