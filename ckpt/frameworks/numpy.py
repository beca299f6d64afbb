"""The adapter for NumPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Hashable

import numpy as np

from ckpt.core.dtypes import STRING, VARIANT, Array, DType, Variant, from_numpy, object_array
from ckpt.core.geometry import Shape
from ckpt.core.source import TensorInfo
from ckpt.frameworks.adapter import Adapter, Sink, refuse_broadcast
from ckpt.frameworks.tensor import SlicedTensor, Tensor, Value


class NumPyAdapter(Adapter):
    def accepts(self, kind: type) -> bool:
        return issubclass(kind, np.ndarray)

    def describe(self, leaf: Array) -> tuple[DType, Shape]:
        dtype = from_numpy(leaf.dtype)
        if dtype is None:
            raise TypeError(f"a checkpoint cannot hold dtype {leaf.dtype}")
        return dtype, leaf.shape

    def read(self, data: Array) -> Value:
        if "numpy.ma" in sys.modules and np.ma.is_masked(data):
            raise TypeError("its mask would be lost; save `.filled()` and `.mask`")
        array = np.asarray(data)
        dtype, shape = self.describe(array)
        if dtype is STRING:
            return from_objects(array.astype(object))
        if array.dtype.names or not array.dtype.isnative:
            return SlicedTensor(TensorInfo(dtype, shape), [_numbers(array)])
        return array

    def sink(self, data: Array) -> Sink:
        if not data.flags.writeable:
            raise TypeError("the array is read-only; pass a copy, or the Variable it came from")
        if data.dtype.kind in "SUT":
            raise TypeError(f"no tensor has dtype {data.dtype}; strings need dtype object")
        array = _numbers(np.asarray(data))
        return Sink(identity_in_memory(array, array.__array_interface__["data"][0], data), array)


def identity_in_memory(array: Array, address: int, leaf: object) -> Hashable:
    """`Sink.identity` for a leaf of any framework whose memory is this array."""
    shape, strides = array.shape, array.strides
    refuse_broadcast(shape, strides)
    return (address, shape, strides, array.dtype) if array.size else id(leaf)


def _numbers(array: Array) -> Array:
    """TensorFlow's quantized types are records of one field."""
    return array[array.dtype.names[0]] if array.dtype.names else array


def from_objects(array: Array) -> Tensor:
    items = array.ravel().tolist()
    if items and all(isinstance(item, Variant) for item in items):
        dtype, size = VARIANT, sum(len(item.data) for item in items)
    else:
        items = list(map(_as_bytes, items))
        dtype, size = STRING, sum(map(len, items))
    return SlicedTensor(
        TensorInfo(dtype, array.shape, (), size), [object_array(items, array.shape)]
    )


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    raise TypeError(f"an object array may hold only bytes or str, not {type(item).__name__}")
