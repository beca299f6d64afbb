"""String and variant tensors, whose elements differ in size.

    strings:   varint length ... | u32 check | the elements' bytes ...
    variants:  for each element: varint length | its bytes | u32 check

One CRC runs through the tensor. It takes each length not as stored but as a fixed-width integer:
u64 for variants, and u32 for strings unless the length needs u64. A `check` is the masked CRC up to
that point, and is fed in as well.
"""

from __future__ import annotations

import itertools
import math
from typing import Literal

import numpy as np

from ckpt.core.crc32c import crc32c, mask
from ckpt.core.dtypes import STRING, Array, DType, Variant, object_array
from ckpt.core.geometry import Shape
from ckpt.tensorflow.varint import decode_varint, encode_varint

ByteOrder = Literal["little", "big"]


def least_size(dtype: DType, count: int) -> int:
    """No `count` elements can be stored in fewer bytes."""
    return count + 4 if dtype is STRING else 5 * count


def encode_objects(array: Array, dtype: DType) -> tuple[bytes, int]:
    """The stored bytes, and the masked checksum for the entry."""
    items = array.ravel().tolist()
    if dtype is STRING:
        lengths = list(map(len, items))
        crc = _crc_of_lengths(lengths, "little")
        rest = b"".join([mask(crc).to_bytes(4, "little"), *items])
        return b"".join([*map(encode_varint, lengths), rest]), mask(crc32c(rest, crc))
    parts, crc = [], 0
    for item in items:
        check, crc = _feed_variant(item.data, crc)
        parts += [encode_varint(len(item.data)), item.data, check]
    return b"".join(parts), mask(crc)


def decode_objects(
    data: bytes, dtype: DType, shape: Shape, order: ByteOrder = "little"
) -> tuple[Array, int]:
    """The values and their masked checksum. Raises ValueError if the layout does not add up."""
    count = math.prod(shape)
    if len(data) < least_size(dtype, count):
        raise ValueError(f"{len(data)} bytes cannot hold {count} elements")
    items, crc = _strings(data, count, order) if dtype is STRING else _variants(data, count)
    return object_array(items, shape), mask(crc)


def _strings(data: bytes, count: int, order: ByteOrder) -> tuple[list[object], int]:
    lengths, at = list(data[:count]), count
    if not data[:count].isascii():  # some length takes more than one byte
        at = 0
        for number in range(count):
            lengths[number], at = decode_varint(data, at)
    if at + 4 + sum(lengths) != len(data):
        raise ValueError("the lengths of its strings do not add up to its size")
    crc = _crc_of_lengths(lengths, order)
    if data[at : at + 4] != mask(crc).to_bytes(4, order):
        raise ValueError("the checksum of its strings' lengths does not match")
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=at + 4))
    return [data[start:stop] for start, stop in ends], crc32c(memoryview(data)[at:], crc)


def _crc_of_lengths(lengths: list[int], order: ByteOrder) -> int:
    if max(lengths, default=0) < 1 << 32:
        return crc32c(np.array(lengths, "<u4" if order == "little" else ">u4").tobytes())
    return crc32c(b"".join(size.to_bytes(8 if size >> 32 else 4, order) for size in lengths))


def _variants(data: bytes, count: int) -> tuple[list[object], int]:
    items: list[object] = []
    at = crc = 0
    for _ in range(count):
        size, start = decode_varint(data, at)
        item, at = data[start : start + size], start + size + 4
        check, crc = _feed_variant(item, crc)
        if data[at - 4 : at] != check:
            raise ValueError("the checksum of an element does not match")
        items.append(Variant(item))
    if at != len(data):
        raise ValueError("its elements do not add up to its size")
    return items, crc


def _feed_variant(item: bytes, crc: int) -> tuple[bytes, int]:
    crc = crc32c(item, crc32c(len(item).to_bytes(8, "little"), crc))
    check = mask(crc).to_bytes(4, "little")
    return check, crc32c(check, crc)
