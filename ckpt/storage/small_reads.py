"""Loading many small tensors, where the cost is Python's work for each and not the bytes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckpt.core.crc32c import crc32c, mask
from ckpt.core.dtypes import Array
from ckpt.core.source import Advance
from ckpt.core.threads import for_each
from ckpt.errors import PathNotFoundError
from ckpt.storage.extent_reader import MISMATCH, RawSource
from ckpt.storage.read_plan import Piece, batches

SMALL_BYTES = 32 << 10


def load_small(
    source: RawSource,
    keys: Sequence[str],
    rows: Array,
    advance: Advance,
    outs: Sequence[Array] | None = None,
) -> list[Array]:
    """Read whole little-endian numeric tensors, given their (file, offset, size, crc) rows.

    With `outs`, those are filled and returned instead of new arrays.
    """
    order = np.lexsort((rows[:, 1], rows[:, 0]))
    rows, files = rows[order], source.files
    infos = list(map(source.infos().__getitem__, keys))
    loaded = [np.empty(0)] * len(keys)  # in the order of their data

    def read(batch: slice) -> None:
        numbers, offsets, sizes, crcs = rows[batch].T
        starts = offsets - offsets[0]
        buffer = bytearray(starts[-1] + sizes[-1])
        try:
            lease = files.lease(int(numbers[0]))
            count = lease.file.read_into(int(offsets[0]), memoryview(buffer))
        except PathNotFoundError:
            count = 0
        wanted = map(infos.__getitem__, order[batch].tolist())
        arrays = [
            np.ndarray(info.shape, info.dtype.dtype, buffer, start).copy()
            for info, start in zip(wanted, starts.tolist(), strict=True)
        ]
        bad = starts + sizes > count
        if source.verify:
            bad |= mask(np.fromiter(map(crc32c, arrays), np.int64, len(arrays))) != crcs
        if bad.any():
            row = batch.start + bad.argmax()
            raise source.damage.error(keys[order[row]], Piece(*rows[row].tolist()), MISMATCH)
        if outs is None:
            loaded[batch] = arrays
        else:
            for number, array in zip(order[batch].tolist(), arrays, strict=True):
                outs[number][...] = array
        advance(int(sizes.sum()))

    store = files.anchor.fs.capabilities
    # From a local file, threads would only take turns at the interpreter lock.
    threads = store.concurrency if store.thread_safe and not files.pinned else 1
    for_each(read, batches(rows[:, :3], store), threads)
    if not source.verify:
        files.confirm_reads(set(rows[:, 0].tolist()))
    return list(map(loaded.__getitem__, np.argsort(order).tolist()) if outs is None else outs)
