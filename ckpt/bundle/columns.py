"""Decoding the ordinary entries of an index in bulk, several times as fast as one by one.

An ordinary entry is a numeric tensor stored whole, with its fields as TensorFlow writes them:

    08 dtype | 12 size shape | 18 shard | 20 offset | 28 size | 35 u32 crc
    `------- form ---------'   `--- varints, absent if 0 ---'

Each distinct form is decoded once, and the rest of all entries together, a field at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ckpt.bundle.entries import decode_form
from ckpt.core.dtypes import Array
from ckpt.core.source import TensorInfo

_MAX_VARINT_BYTES = 8  # so that no value can overflow, or pass the limit on sizes
_OVERRUN = 320  # more than the parse of one entry can advance


def decode_columns(
    values: Sequence[bytes], num_shards: int
) -> tuple[list[TensorInfo | None], Array]:
    """Each entry's info and its (shard, offset, size, crc) row. Others than ordinary get None."""
    data = np.frombuffer(b"".join([*values, bytes(_OVERRUN)]), np.uint8)
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    ends = np.cumsum(lengths)
    starts = ends - lengths
    ordinary = (data[starts] == 0x08) & (data[starts + 2] == 0x12) & (data[starts + 3] < 0x80)
    ordinary &= data[starts + 1] < 0x80
    form_sizes = 4 + data[starts + 3].astype(np.int64)

    rows = np.zeros((len(values), 4), np.int64)
    at = starts + form_sizes
    for column, tag in enumerate([0x18, 0x20, 0x28]):
        more = data[at] == tag
        at += more
        for shift in range(0, 7 * _MAX_VARINT_BYTES, 7):
            if not more.any():
                break
            byte = data[at] * more
            rows[:, column] |= (byte & 0x7F).astype(np.int64) << shift
            at += more
            more = byte >= 0x80
        ordinary &= ~more
    ordinary &= (data[at] == 0x35) & (at + 5 == ends) & (rows[:, 0] < num_shards)
    rows[:, 3] = data[at[:, None] + np.arange(1, 5)].view("<u4")[:, 0]

    forms = [value[:size] for value, size in zip(values, form_sizes.tolist(), strict=True)]
    infos = {form: _numeric_form(form) for form in set(forms)}
    sizes = {form: -1 if info is None else info.nbytes for form, info in infos.items()}
    ordinary &= rows[:, 2] == np.fromiter(map(sizes.__getitem__, forms), np.int64, len(forms))
    found = list(map(infos.__getitem__, forms))
    for row in np.flatnonzero(~ordinary).tolist():
        found[row] = None
    return found, rows


def _numeric_form(form: bytes) -> TensorInfo | None:
    with suppress(ValueError, NotImplementedError):
        info = decode_form(form)
        return info if info.dtype.itemsize else None
    return None
