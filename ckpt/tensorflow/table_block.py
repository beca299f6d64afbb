"""One block of a table: sorted keys, each sharing a prefix with the one before.

    block:  entry ... | u32 offset of each restart point ... | u32 number of restart points
    entry:  varint shared | varint unshared | varint value size | unshared key bytes | value

A restart point is an entry that shares nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.limits import MAX_BLOCK_ENTRIES, MAX_HEADER_BYTES, MAX_KEY_BYTES
from ckpt.tensorflow.varint import decode_varint, packed, varint_digits, varint_sizes

EMPTY_BLOCK = bytes.fromhex("00000000 01000000")

# Restart points come every 16 entries, so honest keys take at most 16 times their block.
_MAX_KEY_EXPANSION = 64
_COMPARED_IN_BULK = 128


def decode_block(data: bytes) -> tuple[list[bytes], list[bytes]]:
    """The keys and their values. Raises ValueError for anything but a well-formed block."""
    end = len(data) - 4 - 4 * int.from_bytes(data[-4:], "little")
    keys: list[bytes] = []
    values: list[bytes] = []
    key, at, budget = b"", 0, min(_MAX_KEY_EXPANSION * len(data), MAX_HEADER_BYTES)
    for _ in range(MAX_BLOCK_ENTRIES):
        if at >= end:
            break
        shared, unshared, size = data[at], data[at + 1], data[at + 2]
        if shared | unshared | size < 0x80:
            at += 3
        else:
            shared, at = decode_varint(data, at)
            unshared, at = decode_varint(data, at)
            size, at = decode_varint(data, at)
            if shared + unshared > MAX_KEY_BYTES:
                raise ValueError(f"a key is over the limit of {MAX_KEY_BYTES} bytes")
            if (budget := budget - shared) < 0:
                raise ValueError("its keys expand past the limit")
        if shared > len(key):
            raise ValueError("a key shares more than the one before it has")
        value_at = at + unshared
        key = key[:shared] + data[at:value_at]
        at = value_at + size
        keys.append(key)
        values.append(data[value_at:at])
    if at < end:
        raise ValueError(f"it is over the limit of {MAX_BLOCK_ENTRIES} entries for a block")
    if at > end:
        raise ValueError("an entry runs past its block")
    if not all(map(operator.lt, keys, keys[1:])):
        raise ValueError("its keys are out of order")
    return keys, values


def first_entry(data: bytes) -> tuple[bytes, bytes] | None:
    """The key and value that a block begins with, decoding no others."""
    end = len(data) - 4 - 4 * int.from_bytes(data[-4:], "little")
    if end == 0:
        return None
    shared, at = decode_varint(data, 0)
    key_size, at = decode_varint(data, at)
    size, at = decode_varint(data, at)
    if shared or at + key_size + size > end:
        raise ValueError("its first entry is malformed")
    return data[at : at + key_size], data[at + key_size : at + key_size + size]


def encode_blocks(
    keys: Sequence[bytes], values: Sequence[bytes], restart_interval: int, full_size: int
) -> Iterator[tuple[bytes, int]]:
    """Each block, with the number of the entry after it. One ends on reaching `full_size`."""
    key_sizes, value_sizes = _lengths(keys), _lengths(values)
    prefixes = _shared_prefixes(keys, key_sizes)
    first, least_ends = 0, np.cumsum(3 + key_sizes - prefixes + value_sizes)
    while first < len(keys):
        ahead = slice(first, least_ends.searchsorted(least_ends[first] + full_size) + 1)
        shared = prefixes[ahead].copy()
        shared[::restart_interval] = 0
        numbers = np.stack([shared, key_sizes[ahead] - shared, value_sizes[ahead]])
        ends = np.cumsum(varint_sizes(numbers).sum(axis=0) + numbers[1] + numbers[2])
        last = ends + 4 * (np.arange(len(ends)) // restart_interval + 2) >= full_size
        last[:-1] |= (key_sizes[ahead] + value_sizes[ahead])[1:] >= 2 * full_size  # stands alone
        count = int(last.argmax()) + 1 if last.any() else len(last)

        stop = first + count
        entries = _entries(numbers[:, :count], keys[first:stop], values[first:stop])
        restarts = [0, *ends[restart_interval - 1 : count - 1 : restart_interval].tolist()]
        yield entries + np.array([*restarts, len(restarts)], "<u4").tobytes(), stop
        first = stop


def _entries(numbers: Array, keys: Sequence[bytes], values: Sequence[bytes]) -> bytes:
    """The entries, whose three numbers are the rows of `numbers`. One kind of part at a time."""

    def kind_of_each_byte(*sizes: Array) -> Array:
        kinds = np.tile(np.arange(len(sizes), dtype=np.uint8), len(keys))
        return np.repeat(kinds, np.column_stack(sizes).ravel())

    shared, unshared, value_sizes = numbers
    heads, head_sizes = packed(place for row in numbers for place in varint_digits(row))
    kinds = kind_of_each_byte(head_sizes, unshared, value_sizes)
    data = np.empty(len(kinds), np.uint8)
    data[kinds == 0] = heads
    is_unshared = kind_of_each_byte(shared, unshared) == 1
    data[kinds == 1] = np.frombuffer(b"".join(keys), np.uint8)[is_unshared]
    data[kinds == 2] = np.frombuffer(b"".join(values), np.uint8)
    return data.tobytes()


def shared_prefix(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size], "big") ^ int.from_bytes(b[:size], "big")
    return size - (difference.bit_length() + 7) // 8


def _shared_prefixes(keys: Sequence[bytes], sizes: Array) -> Array:
    """How much each key shares with the one before."""
    width = min(int(sizes.max(initial=1)), _COMPARED_IN_BULK)
    heads = np.array(keys, f"S{width}").view(np.uint8).reshape(-1, width)
    differs = heads[1:] != heads[:-1]
    shared = np.zeros(len(keys), np.int64)
    shared[1:] = np.minimum(differs.argmax(axis=1), np.minimum(sizes[1:], sizes[:-1]))
    for before in np.flatnonzero(~differs.any(axis=1)).tolist():
        shared[before + 1] = shared_prefix(keys[before], keys[before + 1])
    return shared


def _lengths(items: Sequence[bytes]) -> Array:
    return np.fromiter(map(len, items), np.int64, len(items))
