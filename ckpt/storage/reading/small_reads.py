"""Loading many small tensors, where the cost is Python's work for each and not the bytes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.source import Advance, TensorInfo
from ckpt.errors import DataLossError
from ckpt.storage.reading.checksums import MISMATCH, Algorithm
from ckpt.storage.reading.extents import Columns, Extent
from ckpt.storage.reading.fetch import CUT_SHORT
from ckpt.storage.reading.plan import batches, in_c_order
from ckpt.storage.versioned_files import FileSet
from ckpt.threads import for_each

SMALL_BYTES = 32 << 10
#: In `Columns`, the row of a tensor that is not plain.
NO_ROW = (0, 0, -1, 0)


def columns_of(tensors: Iterable[tuple[TensorInfo, Sequence[Extent]]]) -> Columns:
    """A plain tensor gets a row if it has the same kind of checksum as the first plain one."""
    rows, kinds = [], list[Algorithm | None]()
    for info, extents in tensors:
        row = (*NO_ROW, 0)
        if len(extents) == 1 and is_plain(info, extents[0]) and extents[0].size == info.nbytes:
            file, offset, size, _, _, checksum = extents[0][:6]
            algorithm, values, _, seed = checksum or (None, (0,), 0, 0)
            kinds = kinds or [algorithm]
            if len(values) == 1 and algorithm is kinds[0] and not extents[0].first:
                row = file, offset, size, values[0], seed
        rows.append(row)
    table = table_of(rows, 5)
    return Columns(table[:, :4], kinds[0] if kinds else None, table[:, 4])


def table_of(rows: Sequence[Sequence[int]], width: int) -> Array:
    """In a third of the time that `np.array` takes."""
    numbers = itertools.chain.from_iterable(rows)
    return np.fromiter(numbers, np.int64, width * len(rows)).reshape(-1, width)


def is_plain(info: TensorInfo, extent: Extent) -> bool:
    """Whether the piece has the whole tensor just as an array's memory does."""
    return (
        info.dtype.is_numeric
        and not (info.unreadable or extent.codec or extent.big_endian)
        and (extent.box is None or (extent.box.shape == info.shape and not any(extent.box.start)))
        and (extent.strides is None or in_c_order(info.shape, extent.strides))
    )


def chosen(columns: Columns, which: Array) -> Columns:
    rows, algorithm, seeds = columns
    return Columns(rows[which], algorithm, None if seeds is None else seeds[which])


def load_small(
    files: FileSet,
    infos: Sequence[TensorInfo],
    columns: Columns,
    blame: Callable[[int, str], DataLossError],
    advance: Advance,
    outs: Sequence[Array] | None = None,
) -> list[Array]:
    """Read whole tensors. `blame` gives the error for one of them, by its number.

    With `outs`, those are filled and returned instead of new arrays.
    """
    order = np.lexsort((columns.rows[:, 1], columns.rows[:, 0]))
    rows, algorithm, seeds = chosen(columns, order)
    loaded = [np.empty(0)] * len(infos)  # in the order of their data

    def read(batch: slice) -> None:
        numbers, offsets, sizes, expected = rows[batch].T
        starts = offsets - offsets[0]
        ends = starts + sizes
        buffer = np.empty(ends.max(), np.uint8)
        count = files.read_into(int(numbers[0]), int(offsets[0]), buffer.data)
        if count < len(buffer):
            raise blame(order[batch][(ends > count).argmax()], CUT_SHORT)
        wanted = map(infos.__getitem__, order[batch].tolist())
        arrays = [
            np.ndarray(info.shape, info.dtype.dtype, buffer, start).copy()
            for info, start in zip(wanted, starts.tolist(), strict=True)
        ]
        if algorithm:
            before = itertools.repeat(0) if seeds is None else seeds[batch].tolist()
            found = np.fromiter(map(algorithm.update, arrays, before), np.int64, len(arrays))
            if (bad := algorithm.stored(found) != expected).any():
                raise blame(order[batch][bad.argmax()], MISMATCH)
        if outs is None:
            loaded[batch] = arrays
        else:
            for number, array in zip(order[batch].tolist(), arrays, strict=True):
                outs[number][...] = array
        advance(int(sizes.sum()))

    # From a local file, threads would only take turns at the interpreter lock.
    reads = batches(rows[:, :3], files.location.fs.capabilities)
    for_each(read, reads, files.thread_count(large=False))
    if outs is not None:
        return list(outs)
    if (np.diff(order) > 0).all():
        return loaded
    return list(map(loaded.__getitem__, np.argsort(order).tolist()))
