"""How each dtype is kept in a dataset.

What HDF5 has no type for is stored as another, and named by the dataset's attribute `dtype`.

bfloat16 and smaller types are opaque, as Keras 3 stores them. Strings have a fixed width where that
suits them. Other strings and variants are a row of bytes: each length as a u64, then the elements,
with the shape in the attribute `shape`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ckpt.core.dtypes import (
    BY_NAME,
    STRING,
    VARIANT,
    Array,
    DType,
    Variant,
    from_numpy,
    object_array,
)
from ckpt.core.geometry import Shape

DTYPE = "dtype"
#: On packed strings and variants only, whose dataset is a row of bytes.
SHAPE = "shape"

_NATIVE = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
}
_WIDEST_STRING = 32 << 10  # a scalar must fit in its object header, which is under 64 KB
_LENGTH = np.dtype("<u8")


def stored_as(dtype: DType) -> tuple[np.dtype[Any], str | None]:
    """The dataset's type for a numeric tensor, and its attribute `dtype` if it needs one."""
    if dtype.name in _NATIVE:
        return dtype.dtype, None
    if dtype.kind == "quantized":
        return dtype.dtype, dtype.name
    return np.dtype(f"V{dtype.itemsize}"), dtype.name  # as Keras 3 stores bfloat16


def dtype_of(stored: np.dtype[Any], label: str | None, packed: bool) -> DType | None:
    """The type of a dataset's tensor, if a checkpoint can hold it."""
    import h5py

    named = BY_NAME.get(label or "")
    if named and not named.is_numeric and packed and stored == np.uint8:
        return named
    is_bits = stored.kind in "iuV" and not stored.names and not stored.shape
    if named and is_bits and named.name not in _NATIVE and named.itemsize == stored.itemsize:
        return named
    if stored.kind == "O":
        return STRING if h5py.check_string_dtype(stored) else None
    return from_numpy(stored) if stored.kind != "V" or stored.names else None


def store_objects(values: Array, dtype: DType) -> tuple[Array, dict[str, Any]]:
    """A dataset's contents and attributes for strings or variants.

    HDF5 has no checksums over variable-length data. So strings get a fixed width where that keeps
    their bytes and wastes little. The rest are packed:

        u64 length of each element | the elements' bytes
    """
    items = [item.data if dtype is VARIANT else item for item in values.flat]
    lengths = list(map(len, items))
    width = max([1, *lengths])
    if (
        dtype is STRING
        and width <= _WIDEST_STRING
        and width * len(items) <= 16 * (sum(lengths) + len(items)) + (1 << 20)
        and not any(item.endswith(b"\0") for item in items)
    ):
        return np.array(items, f"S{width}").reshape(values.shape), {}
    data = b"".join([np.array(lengths, _LENGTH).tobytes(), *items])
    attributes = {DTYPE: np.bytes_(dtype.name), SHAPE: np.array(values.shape, np.int64)}
    return np.frombuffer(data, np.uint8), attributes


def can_pack(shape: Shape, size: int) -> bool:
    """Whether `size` bytes have room for the lengths of a packed tensor."""
    return math.prod(shape) * _LENGTH.itemsize <= size


def unpack(packed: Array, dtype: DType, shape: Shape) -> Array:
    """Undo `store_objects`. Raises ValueError if the lengths do not add up."""
    data = packed.data
    lengths = np.frombuffer(data, _LENGTH, math.prod(shape)).tolist()
    at = len(lengths) * _LENGTH.itemsize
    if at + sum(lengths) != len(data):
        raise ValueError("the lengths of its elements do not add up to its size")
    items = []
    for length in lengths:
        items.append(bytes(data[at : at + length]))
        at += length
    return object_array(list(map(Variant, items)) if dtype is VARIANT else items, shape)
