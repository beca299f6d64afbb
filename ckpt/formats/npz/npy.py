"""An array as NumPy stores it, in an npy file or inside an npz.

    93 "NUMPY" | u8 major | u8 minor | u16 size (u32 from version 2) | a Python dict | elements

A dtype that NumPy lacks is stored as a record whose first field has that dtype's name:

    [("bfloat16", "<u2")]                       the bits
    [("string", "S9"), ("length", "<u8")]       where an element ends in NUL, which "S9" would drop
"""

from __future__ import annotations

import ast
import io
import math
import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from ckpt.core.dtypes import (
    BY_NAME,
    STRING,
    VARIANT,
    Array,
    DType,
    Variant,
    bytes_of,
    unknown_dtype,
)
from ckpt.core.geometry import Shape
from ckpt.core.parsing import require_room
from ckpt.core.source import TensorInfo, shape_fault
from ckpt.storage.reading.plan import c_strides

MAGIC = b"\x93NUMPY"
_START = struct.Struct("<6sBxH")
_MAX_HEADER_BYTES = 1 << 16
_BATCH_BYTES = 1 << 20
_NUMPY_LACKS = re.compile(r"q|bfloat|float[468]_|u?int[24]$")
#: What NumPy writes for two types of ml_dtypes. The others all become "V1", which says too little.
_ML_DTYPES = {"<V2": "bfloat16", "|V2": "bfloat16", "<f1": "float8_e5m2", "|f1": "float8_e5m2"}


class Stream(Protocol):
    """Bytes from their start. Going past the end is a ValueError."""

    @property
    def left(self) -> int: ...

    def read(self, size: int) -> bytes: ...

    def read_into(self, buffer: memoryview) -> None: ...

    def skip(self, size: int) -> None: ...

    def finish(self) -> None: ...


class Layout(NamedTuple):
    """What a header says. Arrays with equal headers share one."""

    info: TensorInfo
    stored: np.dtype[Any]
    #: The bytes that its elements take.
    size: int
    #: Only for an array in Fortran order.
    strides: Shape | None
    big_endian: bool


def read_layout(stream: Stream) -> Layout:
    """`read_header` for a stream that holds one whole array and no more."""
    layout = read_header(stream)
    if layout.size != stream.left and not layout.info.unreadable:
        raise ValueError(f"its shape and dtype take {layout.size} bytes, but it has {stream.left}")
    return layout


def read_header(stream: Stream) -> Layout:
    """Leaves the stream at the first element. Raises ValueError."""
    magic, major, size = _START.unpack(stream.read(_START.size))
    if magic != MAGIC or major not in (1, 2, 3):
        raise ValueError("it does not start like a NumPy array")
    if major > 1:
        size += int.from_bytes(stream.read(2), "little") << 16
    if size > _MAX_HEADER_BYTES:
        raise ValueError(f"its header of {size} bytes is over the limit of {_MAX_HEADER_BYTES}")
    return _parse(stream.read(size))


@lru_cache(maxsize=256)
def _parse(header: bytes) -> Layout:
    """NumPy's own parser has no public entry for version 3, and refuses "<f1"."""
    text = re.sub(r"(?<=\d)L(?=[,)])", "", header.decode("latin-1"))  # Python 2 wrote 3L for 3
    try:
        fields = ast.literal_eval(text.strip())
        descr, shape, fortran = fields["descr"], tuple(fields["shape"]), fields["fortran_order"]
        named = BY_NAME.get(_ML_DTYPES.get(str(descr), ""))
        stored = np.dtype(f"V{named.itemsize}") if named else np.lib.format.descr_to_dtype(descr)
    except Exception:  # whatever Python's and NumPy's parsers raise
        require_room(0)  # Python's raises MemoryError for deep nesting too
        raise ValueError("its header is not that of a NumPy array") from None
    if not all(type(size) is int for size in shape):
        raise ValueError("its shape is not made of integers")
    dtype = named or _dtype_of(stored)
    unreadable = None
    if dtype is None:
        dtype = unknown_dtype(str(stored)[:100])
        unreadable = f"a checkpoint has no dtype {dtype}"
    if fault := shape_fault(shape, dtype):
        raise ValueError(fault)
    return Layout(
        TensorInfo(dtype, shape, unreadable=unreadable),
        stored,
        size=math.prod(shape) * max(1, stored.itemsize),
        strides=c_strides(shape[::-1])[::-1] if fortran and len(shape) > 1 else None,
        big_endian=not stored.isnative,
    )


def _dtype_of(stored: np.dtype[Any]) -> DType | None:
    if not stored.names:
        return STRING if stored.kind in "SU" else BY_NAME.get(stored.name)
    dtype = BY_NAME.get(stored.names[0])
    if dtype and dtype.is_numeric:
        return dtype if stored == stored_dtype(dtype) else None
    return dtype if dtype and stored == _with_length(dtype, stored[0].itemsize) else None


def stored_dtype(dtype: DType) -> np.dtype[Any]:
    """The dtype that a numeric tensor is stored as."""
    if not _NUMPY_LACKS.match(dtype.name):
        return dtype.dtype
    bits = dtype.dtype if dtype.kind == "quantized" else f"<u{dtype.itemsize}"
    return np.dtype([(dtype.name, bits)])


def _with_length(dtype: DType, width: int) -> np.dtype[Any]:
    return np.dtype([(dtype.name, f"S{width}"), ("length", "<u8")])


def encode_header(stored: np.dtype[Any], shape: Shape) -> bytes:
    descr = np.lib.format.dtype_to_descr(stored)
    header = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def encode_objects(array: Array, dtype: DType) -> tuple[np.dtype[Any], Iterator[bytes]]:
    """The stored dtype for strings or variants, and their bytes in batches."""
    items = [item.data if dtype is VARIANT else item for item in array.flat]
    width = max(1, max(map(len, items), default=0))
    plain = dtype is STRING and not any(item.endswith(b"\0") for item in items)
    stored = np.dtype(f"S{width}") if plain else _with_length(dtype, width)
    rows = items if plain else [(item, len(item)) for item in items]
    step = max(1, _BATCH_BYTES // width)
    batches = (np.array(rows[at : at + step], stored) for at in range(0, len(rows), step))
    return stored, (batch.tobytes() for batch in batches)


class ArrayElements:
    """One pass over an array's elements."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._layout = stream, read_layout(stream)
        self.finish = stream.finish

    def skip(self, count: int) -> None:
        self._stream.skip(count * self._layout.stored.itemsize)

    def read_into(self, out: Array) -> None:
        stored = self._layout.stored
        if self._layout.info.dtype.is_numeric:
            self._stream.read_into(bytes_of(out))
            if self._layout.big_endian:
                out.byteswap(inplace=True)
            return
        step = max(1, _BATCH_BYTES // max(1, stored.itemsize))
        for at in range(0, len(out), step):
            part = out[at : at + step]
            part[:] = self._decode(self._stream.read(len(part) * stored.itemsize))

    def _decode(self, data: bytes) -> list[Any]:
        stored = self._layout.stored
        if stored.kind == "U":  # raises for a bad code point, which NumPy would let through
            data.decode("utf-32-le" if stored.str[0] == "<" else "utf-32-be", "surrogatepass")
        items: list[Any] = np.frombuffer(data, stored).tolist()
        if stored.kind == "U":
            return [item.encode("utf-8", "surrogateescape") for item in items]
        if stored.names:
            if any(not len(item) <= length <= stored[0].itemsize for item, length in items):
                raise ValueError("the length of a string does not fit it")
            items = [item.ljust(length, b"\0") for item, length in items]
        return list(map(Variant, items)) if self._layout.info.dtype is VARIANT else items
