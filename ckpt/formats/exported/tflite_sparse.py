"""A pruned TensorFlow Lite tensor, read as the dense one that it stands for.

    Sparsity { 0: the order of the axes, 1: the axis that each block axis cuts, 2: [Level] }
    Level { 0: dense or CSR, 1: dense size, 2 and 3: segments, 4 and 5: indices }

A tensor's own axes count blocks, and the axes inside a block are numbered after them. The values
are the leaves of a tree with a level for each axis. At a dense level a node has every index. At a
CSR level node i has `indices[segments[i] : segments[i + 1]]`. All other elements are 0.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import Shape
from ckpt.core.limits import MAX_RANK
from ckpt.core.source import TensorInfo
from ckpt.formats.common.packed_bits import NARROW
from ckpt.formats.exported.flatbuffer import Table
from ckpt.formats.exported.listing import Stored, unreadable
from ckpt.storage.reading.extents import Elements, Extent, StoredBytes, Streamed

_DENSE, _CSR = 0, 1
_INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "u1"}


class _Vector(NamedTuple):
    start: int
    length: int
    dtype: np.dtype[np.generic]

    @property
    def stop(self) -> int:
        return self.start + self.length * self.dtype.itemsize


class _Level(NamedTuple):
    size: int
    #: The count of dense elements from one index to the next.
    stride: int
    #: The segments and the indices of a CSR level.
    vectors: tuple[_Vector, ...]


def sparse(info: TensorInfo, sparsity: Table, start: int, size: int) -> Stored:
    """The tensor whose stored values are these bytes. Raises ValueError, and reads no vector."""
    if not info.dtype.is_numeric or info.dtype.name in NARROW:
        return unreadable(info, f"it is a sparse tensor of {info.dtype}")
    if (levels := _levels(info.shape, sparsity)) is None:
        return unreadable(info, "it is stored in a sparse form that ckpt does not know")
    nodes = 1
    for level in levels:
        if level.vectors and level.vectors[0].length != nodes + 1:
            raise ValueError(f"it has {level.vectors[0].length} segment ends for {nodes} rows")
        nodes = level.vectors[1].length if level.vectors else nodes * level.size
    if size != nodes * info.dtype.itemsize:
        raise ValueError(f"its {nodes} stored values of {info.dtype} cannot take {size} bytes")
    values = _Vector(start, nodes, info.dtype.dtype)
    # The vectors lie apart, so the extent spans them all, and the codec reads only those.
    vectors = [values, *(vector for level in levels for vector in level.vectors)]
    vectors = [vector for vector in vectors if vector.length] or [values]
    first, stop = min(each.start for each in vectors), max(each.stop for each in vectors)
    codec = Streamed(partial(_DenseElements, levels, values, first))
    return info, Extent(0, first, stop - first, codec=codec)


def _levels(shape: Shape, sparsity: Table) -> list[_Level] | None:
    order, cuts = (sparsity.integers(slot, 2 * MAX_RANK + 1) for slot in (0, 1))
    rank, count = len(shape), len(shape) + len(cuts)
    is_order = sorted(order[:rank]) + sorted(order[rank:]) == list(range(count))
    are_axes = len(set(cuts).intersection(range(rank))) == len(cuts)
    if not (is_order and are_axes and len(sparsity.pointers(2)) == count):
        raise ValueError(f"its sparse axes {order} and blocks {cuts} do not fit its shape {shape}")
    tables = dict(zip(order, sparsity.tables(2), strict=True))
    kinds = [tables[axis].number(0, "b") for axis in range(count)]
    if not {_DENSE, _CSR}.issuperset(kinds) or _CSR in kinds[rank:]:
        return None
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(cuts, rank):
        if (block := tables[inner].number(1, "i")) < 1 or shape[axis] % block:
            raise ValueError(f"its blocks of {block} do not fit its shape {shape}")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    levels = []
    for axis, table in tables.items():
        if kinds[axis] == _DENSE and table.number(1, "i") != sizes[axis]:
            raise ValueError(f"its dense size {table.number(1, 'i')} is not that of {shape}")
        vectors = (_vector(table, 2), _vector(table, 4)) if kinds[axis] == _CSR else ()
        levels.append(_Level(sizes[axis], strides[axis], vectors))
    return levels


def _vector(level: Table, slot: int) -> _Vector:
    dtype, holder = _INDEX_TYPES.get(level.number(slot, "B")), level.table(slot + 1)
    if dtype is None or holder is None:
        raise ValueError("a sparse axis lacks its segments or its indices")
    return _Vector(*holder.vector(0), np.dtype(dtype))


class _DenseElements(Elements):
    """Holds the stored values with their places, and never the zeros between them."""

    def __init__(
        self, levels: list[_Level], values: _Vector, origin: int, stored: StoredBytes
    ) -> None:
        self._stored, self._origin, self._position = stored, origin, 0
        self._values, places = self._read(values), np.zeros(1, np.int64)
        for level in levels:
            places = self._children(places, level)
        order = np.argsort(places, kind="stable")
        self._values, self._places = self._values[order], places[order]
        if (self._places[1:] == self._places[:-1]).any():
            raise ValueError("it has a sparse index twice")

    def read_into(self, out: Array) -> None:
        start, stop = np.searchsorted(self._places, [self._position, self._position + len(out)])
        out.view(np.uint8)[:] = 0
        out[self._places[start:stop] - self._position] = self._values[start:stop]
        self._position += len(out)

    def skip(self, count: int) -> None:
        self._position += count

    def _children(self, places: Array, level: _Level) -> Array:
        """The places of the nodes one level down."""
        if not len(places):
            return places
        if not level.vectors:
            return (places[:, None] + np.arange(level.size) * level.stride).reshape(-1)
        segments, indices = (self._read(vector).astype(np.int64) for vector in level.vectors)
        counts = np.diff(segments)
        if segments[0] or segments[-1] != len(indices) or counts.min() < 0:
            raise ValueError("its sparse segments do not fit its indices")
        if len(indices) and not 0 <= indices.min() <= indices.max() < level.size:
            raise ValueError(f"it has a sparse index outside an axis of {level.size}")
        children: Array = np.repeat(places, counts) + indices * level.stride
        return children

    def _read(self, vector: _Vector) -> Array:
        size = vector.stop - vector.start
        data = self._stored.read(vector.start - self._origin, size) if size else b""
        return np.frombuffer(data, vector.dtype)
