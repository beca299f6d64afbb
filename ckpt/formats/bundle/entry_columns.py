"""The ordinary entries of an index in bulk, several times as fast as one by one.

An ordinary entry is a numeric tensor stored whole, with its fields as TensorFlow writes them:

    08 dtype | 12 size shape | 18 shard | 20 offset | 28 size | 35 u32 crc | d2 3e 10 digest
    `------- form ---------'   `--- varints, absent if 0 ---'               `- ckpt's, if any -'

Each distinct form is coded once, and the rest of all entries together, a field at a time.
"""

from __future__ import annotations

import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.source import TensorInfo
from ckpt.formats.bundle.entries import DIGEST_START, decode_form, encode_form
from ckpt.formats.bundle.sums import DIGEST_BYTES
from ckpt.tensorflow.table_bulk import Spans
from ckpt.tensorflow.varint import packed, varint_digits

_VARINT_TAGS = (0x18, 0x20, 0x28)
_CRC_TAG = 0x35
_MAX_VARINT_BYTES = 8  # so that no value can overflow, or pass the limit on sizes
_OVERRUN = 320  # more than the parse of one entry can advance
#: `struct` cuts bytes into many pieces faster than slicing does.
_BYTES_OF_SIZE = [f"{size}s" for size in range(64)]


def decode_columns(
    spans: Spans, num_shards: int
) -> tuple[list[TensorInfo | None], Array, dict[str, bytes]]:
    """Each entry's info and its (shard, offset, size, crc) row, and the digests by key.

    An entry that is not ordinary gets None for its info.
    """
    keys, values, starts, ends = spans
    data = np.frombuffer(values + bytes(_OVERRUN), np.uint8)
    ordinary = (data[starts] == 0x08) & (data[starts + 1] < 0x80)
    ordinary &= (data[starts + 2] == 0x12) & (data[starts + 3] < 0x80)
    at = starts + 4 + data[starts + 3]

    numbering: defaultdict[bytes, int] = defaultdict(itertools.count().__next__)
    bounds = zip(starts.tolist(), at.tolist(), strict=True)
    forms = np.array([numbering[values[start:end]] for start, end in bounds], np.int64)
    infos = [*map(_numeric_form, numbering), None]

    rows = np.zeros((len(starts), 4), np.int64)
    for column, tag in enumerate(_VARINT_TAGS):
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
    rows[:, 3] = data[at[:, None] + np.arange(1, 5)].view("<u4")[:, 0]
    hashed = at + 5 + len(DIGEST_START) + DIGEST_BYTES == ends
    hashed[hashed] = (data[at[hashed, None] + np.arange(5, 8)] == list(DIGEST_START)).all(axis=1)
    ordinary &= (data[at] == _CRC_TAG) & ((at + 5 == ends) | hashed) & (rows[:, 0] < num_shards)
    ordinary &= rows[:, 2] == np.array([info.nbytes if info else -1 for info in infos])[forms]
    digests = {
        keys[row]: values[end - DIGEST_BYTES : end]
        for row, end in zip(np.flatnonzero(hashed).tolist(), ends[hashed].tolist(), strict=True)
    }
    return np.array(infos, object)[np.where(ordinary, forms, -1)].tolist(), rows, digests


def _numeric_form(form: bytes) -> TensorInfo | None:
    with suppress(ValueError):
        info = decode_form(form)
        return info if info.dtype.is_numeric else None
    return None


def encode_columns(infos: Sequence[TensorInfo], rows: Array) -> list[bytes]:
    """The entries of stored pieces of any dtype, from their (shard, offset, size, crc) rows."""
    places = []
    for tag, values in zip((*_VARINT_TAGS, _CRC_TAG), rows.T.copy(), strict=True):
        places.append((np.full(len(rows), tag, np.uint8), present := values != 0))
        if tag == _CRC_TAG:
            places += [((values >> shift).astype(np.uint8), present) for shift in (0, 8, 16, 24)]
        else:
            places += [(digit, used & present) for digit, used in varint_digits(values)]
    data, sizes = packed(places)
    rests = struct.Struct(sizes.tobytes().decode().translate(_BYTES_OF_SIZE)).unpack(data.data)
    return [
        encode_form(info.dtype.name, info.shape) + rest
        for info, rest in zip(infos, rests, strict=True)
    ]
