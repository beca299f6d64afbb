"""How a slice is described and named.

slice key:  00 | name, with 00 as 00 ff and ff as ff 00 | 00 01 | rank | start, length ...
rank:       a count of bytes, then that many, big-endian
start, length:  the fewest k bytes that hold the number in 7k bits, two's complement and
            big-endian, with the top k bits flipped
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ckpt.core.dtypes import DType
from ckpt.core.geometry import Box, Shape
from ckpt.core.limits import MAX_RANK
from ckpt.core.source import shape_fault

#: A (start, length) for each axis.
Extents = tuple[tuple[int, int], ...]
#: An axis taken whole. Spelling out its length instead gives another key, and both occur.
WHOLE_AXIS = (0, -1)


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = (_signed(start) + _signed(length) for start, length in extents)
    return b"".join([b"\0", _escaped(name), b"\0\1", rank, *numbers])


@lru_cache(maxsize=1)
def _escaped(name: bytes) -> bytes:
    return b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))


@lru_cache(maxsize=4096)
def _signed(value: int) -> bytes:
    size = (~value if value < 0 else value).bit_length() // 7 + 1
    flip = ((1 << size) - 1) << (7 * size)
    return ((value % (1 << 8 * size)) ^ flip).to_bytes(size, "big")


def extents_of(box: Box) -> Extents:
    return tuple(zip(box.start, box.shape, strict=True))


@lru_cache(maxsize=4096)
def box_of(extents: Extents, shape: Shape) -> Box:
    """Raises ValueError unless the extents lie within the shape."""
    if len(extents) != len(shape):
        raise ValueError(f"a slice of rank {len(extents)} does not fit shape {shape}")
    sizes = []
    for extent, full in zip(extents, shape, strict=True):
        start, size = (0, full) if extent == WHOLE_AXIS else extent
        if not 0 <= start <= start + size <= full:
            raise ValueError(f"a slice over {start}:{start + size} does not fit shape {shape}")
        sizes.append(size)
    return Box(tuple(start for start, _ in extents), tuple(sizes))


def decode_shape(message: Any, dtype: DType) -> Shape:
    """Raises ValueError unless an array can have it."""
    shape = tuple(dim.size for dim in _axes(message.dim))
    if fault := "its rank is unknown" if message.unknown_rank else shape_fault(shape, dtype):
        raise ValueError(fault)
    return shape


def decode_extents(message: Any) -> Extents:
    return tuple(
        (extent.start, extent.length) if extent.HasField("length") else WHOLE_AXIS
        for extent in _axes(message.extent)
    )


def _axes(repeated: Any) -> Any:
    if len(repeated) > MAX_RANK:
        raise ValueError(f"its rank of {len(repeated)} is over the limit of {MAX_RANK}")
    return repeated


def encode_extents(extents: Extents, message: Any) -> None:
    for start, length in extents:
        message.extent.add(start=start, length=None if length == -1 else length)
