"""Loading many small tensors, where the cost is Python's work for each and not the bytes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckpt.bundle.plan import Piece, batches
from ckpt.bundle.raw import MISMATCH, RawSource
from ckpt.core.checksum import crc32c, mask
from ckpt.core.dtypes import Array
from ckpt.core.parallel import for_each
from ckpt.core.source import Advance
from ckpt.errors import PathNotFoundError

SMALL_BYTES = 32 << 10


def load_small(
    source: RawSource, keys: Sequence[str], rows: Array, advance: Advance
) -> dict[str, Array]:
    """Read whole little-endian numeric tensors, given their (file, offset, size, crc) rows."""
    order = np.lexsort((rows[:, 1], rows[:, 0]))
    keys, rows = [keys[row] for row in order.tolist()], rows[order]
    infos, files = source.infos(), source.files
    loaded: dict[str, Array] = {}

    def read(batch: slice) -> None:
        names, (numbers, offsets, sizes, crcs) = keys[batch], rows[batch].T
        starts = offsets - offsets[0]
        buffer = np.empty(starts[-1] + sizes[-1], np.uint8)
        try:
            lease = files.lease(int(numbers[0]))
            count = lease.file.read_into(int(offsets[0]), buffer.data)
        except PathNotFoundError:
            count = 0
        arrays: list[Array] = [
            np.ndarray(info.shape, info.dtype.dtype, buffer, start).copy()
            for info, start in zip(map(infos.__getitem__, names), starts.tolist(), strict=True)
        ]
        bad = starts + sizes > count
        if source.verify:
            bad |= mask(np.fromiter(map(crc32c, arrays), np.int64, len(arrays))) != crcs
        for row in np.flatnonzero(bad)[:1]:
            raise source.damage.error(names[row], Piece(*rows[batch][row].tolist()), MISMATCH)
        loaded.update(zip(names, arrays, strict=True))
        advance(int(sizes.sum()))

    store = files.anchor.fs.capabilities
    ranges = list(zip(*rows[:, :3].T.tolist(), strict=True))
    # From a local file, threads would only take turns at the interpreter lock.
    threads = store.concurrency if store.thread_safe and not files.pinned else 1
    for_each(read, batches(ranges, store), threads)
    if keys and not source.verify and not files.pinned:
        files.confirm()
    return loaded
