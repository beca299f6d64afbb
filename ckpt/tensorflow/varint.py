"""Base-128 integers, low seven bits first, outside a protocol buffer."""

from collections.abc import Iterable, Iterator

import numpy as np

from ckpt.core.dtypes import Array


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def varint_sizes(values: Array) -> Array:
    """How many bytes each value takes."""
    return np.searchsorted(1 << np.arange(7, 63, 7), values, "right") + 1


def varint_digits(values: Array) -> Iterator[tuple[Array, Array]]:
    """Each place in turn: the byte that each value has there, and whether it has one."""
    used = np.ones(len(values), bool)
    for _ in range((int(values.max(initial=0)).bit_length() - 1) // 7):
        more = values >= 0x80
        yield values.astype(np.uint8) | more.view(np.uint8) << 7, used
        values, used = values >> 7, more
    yield values.astype(np.uint8), used


def packed(places: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The used bytes of records that are given place by place, and the size of each record."""
    digits, used = map(np.array, zip(*places, strict=True))
    return digits.T.ravel()[used.T.ravel()], used.sum(axis=0, dtype=np.uint8)


def decode_varint(data: bytes, at: int) -> tuple[int, int]:
    """The value at `at`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number does not end")


def decode_varints(data: bytes, most: int) -> tuple[Array, int]:
    """The first values, as many as end within the data, and the position after them."""
    digits = np.frombuffer(data, np.uint8)
    stops = np.flatnonzero(digits < 0x80)[:most] + 1
    sizes = np.diff(stops, prepend=0)
    if (longest := int(sizes.max(initial=0))) > 10:
        raise ValueError("a number does not end")
    starts, numbers = stops - sizes, np.zeros(len(stops), np.uint64)
    for place in range(longest):
        longer = sizes > place
        bits = (digits[starts[longer] + place] & 0x7F).astype(np.uint64)
        numbers[longer] |= bits << np.uint64(7 * place)
    return numbers, int(sizes.sum())
