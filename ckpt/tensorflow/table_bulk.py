"""Taking a block apart with NumPy, for listings: `decode_block` without a loop over entries.

The entries from one restart point to the next depend on no others. So all these runs are walked
side by side, the first entry of each, then the second, up to the sixteenth.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ckpt.core.dtypes import Array
from ckpt.core.keys import decode_key
from ckpt.tensorflow.table_block import decode_block

_RUN = 16
_WIDTH = 128
_WORTHWHILE_RUNS = 16


class Spans(NamedTuple):
    """A block's keys, and where in `data` their values lie."""

    keys: list[str]
    data: bytes
    starts: Array
    ends: Array


def split_block(block: bytes) -> Spans:
    """Raises ValueError for anything but a well-formed block."""
    return split_side_by_side(block) or split_one_by_one(block)


def split_one_by_one(block: bytes) -> Spans:
    keys, values = decode_block(block)
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    ends = np.cumsum(sizes)
    return Spans(list(map(decode_key, keys)), b"".join(values), ends - sizes, ends)


def split_side_by_side(block: bytes) -> Spans | None:
    """None unless the block is sound and ordinary: sizes under 128, and no NUL in a key."""
    count = int.from_bytes(block[-4:], "little")
    end = len(block) - 4 - 4 * count
    if count < _WORTHWHILE_RUNS or end < 3 * count:
        return None
    at = np.frombuffer(block, "<u4", count, end).astype(np.int64)
    stops = np.append(at[1:], end)
    if at[0] or (at >= stops).any():
        return None
    # The margins keep every window in bounds, whatever the sizes say.
    data = np.frombuffer(b"".join([bytes(_WIDTH), block, bytes(4 * _WIDTH)]), np.uint8)
    at, stops = at + _WIDTH, stops + _WIDTH

    present = np.empty((_RUN, count), bool)
    fields = np.empty((4, _RUN, count), np.int64)
    shared, unshared, size, key_at = fields
    for step in range(_RUN):
        present[step] = at < stops
        fields[:3, step] = data[at + np.arange(3)[:, None]] * present[step]
        if fields[:3, step].max() >= 0x80:
            return None
        key_at[step] = at + 3
        at = at + (3 + unshared[step] + size[step]) * present[step]
    lengths = shared + unshared
    if (at != stops).any() or shared[0].any() or (shared[1:] > lengths[:-1]).any():
        return None

    # A row for each key, holding its own bytes where they belong and a NUL or more after them.
    columns = np.arange(lengths.max() + 1, dtype=np.uint8)
    rows = sliding_window_view(data, len(columns))[key_at - shared]
    for step in range(1, _RUN):
        np.copyto(rows[step], rows[step - 1], where=columns < shared[step, :, None].astype("u1"))
    rows, lengths = rows.swapaxes(0, 1)[present.T], lengths.T[present.T].astype("u1")[:, None]
    rows *= columns < lengths
    ordered = rows.view(f"S{len(columns)}")[:, 0]
    keys = decode_key(rows[columns <= lengths].tobytes()).split("\0")[:-1]
    if len(keys) != len(rows) or (ordered[:-1] >= ordered[1:]).any():
        return None
    starts = (key_at + unshared).T[present.T] - _WIDTH
    return Spans(keys, block, starts, starts + size.T[present.T])
