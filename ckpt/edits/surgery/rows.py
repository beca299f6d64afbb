"""Some rows of a tensor in any order, with new ones among them. A row is a position on an axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.geometry import Region, index_of, shape_of
from ckpt.core.source import Request
from ckpt.edits.scratch import scratch_file
from ckpt.edits.surgery.derived import Derived, Read, Stored
from ckpt.edits.surgery.shapes import with_size
from ckpt.errors import InvalidArgumentError, OutOfRangeError

NEW = -1
#: Rows that lie within so many bytes are read with those between them.
_WINDOW_BYTES = 256 << 10


def as_rows(rows: Any, count: int, least: int) -> Array:
    """A copy of the row numbers, in the smallest type: a large vocabulary's list is large."""
    try:
        array = np.asarray(rows)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgumentError(f"rows must be whole numbers, not {array.dtype}")
    for row in (array.min(), array.max()) if array.size else ():
        if not least <= row < count:
            raise OutOfRangeError(f"row {row} is not one of its {count} rows")
    return array.astype(np.int32 if count < 1 << 31 else np.int64)


class Taken(Derived):
    """`new` has the rows that `NEW` stands for, in order, along the same axis."""

    def __init__(self, inner: Stored, rows: Array, axis: int, new: Array | None = None) -> None:
        super().__init__([inner], with_size(inner.info.shape, axis, len(rows)))
        self._inner, self._rows, self._axis, self._new = inner, rows, axis, new
        self._new_at = np.flatnonzero(rows == NEW)

    def reads(self, region: Region, out: Array) -> Iterable[Read]:
        axis = self._axis
        wanted = self._rows[index_of(region)[axis]]
        target = np.moveaxis(out, axis, 0)
        order = np.argsort(wanted, kind="stable")
        fresh, order = np.split(order, [np.count_nonzero(wanted == NEW)])
        if self._new is not None and fresh.size:
            numbers = np.searchsorted(self._new_at, region[axis].start + fresh * region[axis].step)
            others = index_of((*region[:axis], *region[axis + 1 :]))
            target[fresh] = np.moveaxis(self._new, axis, 0)[(numbers, *others)]
        ascending = wanted[order]
        row_bytes = math.prod(self._inner.info.shape[axis + 1 :]) * out.itemsize
        for windows in _windows(ascending, row_bytes, self.chunk_elements // target[:1].size):
            requests = []
            for window in windows:
                span = range(ascending[window][0], ascending[window][-1] + 1)
                part = (*region[:axis], span, *region[axis + 1 :])
                requests.append(Request(self._inner.key, part, np.empty(shape_of(part), out.dtype)))
            self._inner.source.fill(requests)
            for window, (_, part, values) in zip(windows, requests, strict=True):
                rows = ascending[window] - part[axis].start
                target[order[window]] = np.moveaxis(values, axis, 0)[rows]
        return ()

    def arrays(self, max_elements: int) -> Iterator[Array]:
        """One pass over the old tensor, taken as a stack of tables of rows."""
        shape, axis = self._inner.info.shape, self._axis
        tables, count, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        if width > max_elements or not count:
            yield from super().arrays(max_elements)
            return
        longest = max(count, len(self._rows))
        together = max_elements // (longest * width)
        size = together * count * width or min(max_elements, count * width)
        chunks = self._inner.as_shape((tables, count, width), size)
        if together:
            for (table, *_), array in chunks:
                yield self._with_new(array[:, self._rows], table, 0)
            return
        step = max_elements // width
        for table, its_chunks in itertools.groupby(chunks, lambda chunk: chunk[0][0]):
            with scratch_file(self._inner.source, "reordering", self._inner.key) as file:
                spool = _RowSpool(file, self._rows, step, self.info.dtype.dtype, width)
                spool.take((row, array[0]) for (_, row, _), array in its_chunks)
                for number, array in enumerate(spool.chunks()):
                    yield self._with_new(array[np.newaxis], table, number * step)

    def _with_new(self, tables: Array, first_table: int, first_row: int) -> Array:
        low, high = np.searchsorted(self._new_at, [first_row, first_row + tables.shape[1]])
        if self._new is not None and low < high:
            new = self._new[(*[slice(None)] * self._axis, slice(low, high))]
            new = new.reshape(-1, high - low, tables.shape[2])[first_table:][: len(tables)]
            tables[:, self._new_at[low:high] - first_row] = new
        return tables


def _windows(ascending: Array, row_bytes: int, most_rows: int) -> Iterator[list[slice]]:
    """Parts of a list of rows that are each read as one span, in batches that fit in a chunk."""
    most_rows = max(1, most_rows)
    length = min(max(1, _WINDOW_BYTES // row_bytes), most_rows)
    edges = np.flatnonzero(np.diff(ascending // length, prepend=-1, append=-1)).tolist()
    batch: list[slice] = []
    held = 0
    for start, stop in itertools.pairwise(edges):
        batch.append(slice(start, stop))
        held += int(ascending[stop - 1] - ascending[start]) + 1
        if held >= most_rows:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


class _RowSpool:
    """Takes a table's rows in their order, and gives back the wanted ones in theirs.

    A shuffled table would otherwise be read once for each chunk of the result. The file has an area
    for each such chunk, which holds that chunk's rows in the old order:

        | chunk 0: row 2, row 7, ... | chunk 1: row 0, row 7, ... | ...
    """

    def __init__(
        self, file: IO[bytes], rows: Array, step: int, dtype: np.dtype[Any], width: int
    ) -> None:
        self._file, self._dtype, self._width = file, dtype, width
        self._areas = [rows[at : at + step] for at in range(0, len(rows), step)]
        self._row_bytes = width * dtype.itemsize
        self._area_bytes = step * self._row_bytes

    def take(self, chunks: Iterable[tuple[int, Array]]) -> None:
        ascending = [np.sort(area[area != NEW]) for area in self._areas]
        for first, array in chunks:
            bounds = np.array([first, first + len(array)], self._areas[0].dtype)
            for number, wanted in enumerate(ascending):
                low, high = np.searchsorted(wanted, bounds).tolist()
                if low < high:
                    self._file.seek(number * self._area_bytes + low * self._row_bytes)
                    self._file.write(bytes_of(array[wanted[low:high] - first]))

    def chunks(self) -> Iterator[Array]:
        """The wanted rows, a chunk at a time. New rows are left unset."""
        for number, area in enumerate(self._areas):
            order = np.argsort(area, kind="stable")[np.count_nonzero(area == NEW) :]
            self._file.seek(number * self._area_bytes)
            data = self._file.read(len(order) * self._row_bytes)
            chunk = np.empty((len(area), self._width), self._dtype)
            chunk[order] = np.frombuffer(data, self._dtype).reshape(-1, self._width)
            yield chunk
