"""One block of a table: sorted keys, each sharing a prefix with the one before.

    block:  entry ... | u32 offset of each restart point ... | u32 number of restart points
    entry:  varint shared | varint unshared | varint value size | unshared key bytes | value

A restart point is an entry that shares nothing.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence

from ckpt.bundle.varint import decode_varint, encode_varint

# Restart points come every 16 entries, so honest keys take at most 16 times their block.
_MAX_KEY_EXPANSION = 64


def decode_block(data: bytes) -> tuple[list[bytes], list[bytes]]:
    """The keys and their values. Raises ValueError for anything but a well-formed block."""
    end = len(data) - 4 - 4 * int.from_bytes(data[-4:], "little")
    keys: list[bytes] = []
    values: list[bytes] = []
    key, at, budget = b"", 0, _MAX_KEY_EXPANSION * len(data)
    while at < end:
        shared, unshared, size = data[at], data[at + 1], data[at + 2]
        if shared | unshared | size < 0x80:
            at += 3
        else:
            shared, at = decode_varint(data, at)
            unshared, at = decode_varint(data, at)
            size, at = decode_varint(data, at)
            budget -= shared
        if shared > len(key) or budget < 0:
            raise ValueError("a key shares more than the one before it has")
        value_at = at + unshared
        key = key[:shared] + data[at:value_at]
        at = value_at + size
        keys.append(key)
        values.append(data[value_at:at])
    if at != end:
        raise ValueError("an entry runs past its block")
    if not all(map(operator.lt, keys, keys[1:])):
        raise ValueError("its keys are out of order")
    return keys, values


def encode_block(
    items: Sequence[tuple[bytes, bytes]],
    first: int = 0,
    restart_interval: int = 1,
    full_size: float = float("inf"),
) -> tuple[bytes, int]:
    """A block of the items from `first` until it is full, and the number of the next item."""
    data = bytearray()
    restarts = [0]
    previous, previous_size = 0, 0
    stop = first
    for stop in range(first + 1, len(items) + 1):
        key, value = items[stop - 1]
        key_size, value_size = len(key), len(value)
        if data and key_size + value_size >= 2 * full_size:  # a huge entry stands alone
            stop -= 1
            break
        # As little-endian numbers, two keys differ first in the lowest set bit of their XOR.
        number = int.from_bytes(key, "little")
        if (stop - 1 - first) % restart_interval:
            difference = (number ^ previous) | 1 << 8 * min(key_size, previous_size)
            shared = ((difference & -difference).bit_length() - 1) >> 3
        else:
            shared = 0
            if data:
                restarts.append(len(data))
        sizes = (shared, key_size - shared, value_size)
        short = key_size | value_size < 0x80
        data += bytes(sizes) if short else b"".join(map(encode_varint, sizes))
        data += key[shared:]
        data += value
        previous, previous_size = number, key_size
        if len(data) + 4 * len(restarts) + 4 >= full_size:
            break
    return bytes(data) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts)), stop
