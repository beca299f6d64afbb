"""Whatever a user hands over as a tensor, turned into one of two forms.

Variables live in a higher layer. Their `__ckpt_value__()` gives a `Value` that is a snapshot, which
later updates leave as it is.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME, STRING, VARIANT, Array, Variant, from_numpy, object_array
from ckpt.core.geometry import Region, index_of, overlap, shape_of, whole
from ckpt.core.source import TensorInfo
from ckpt.core.tiling import BoxIndex
from ckpt.errors import InvalidArgumentError


class Tensor(ABC):
    """A value that no plain array can stand for: it is sliced, quantized or on a device."""

    info: TensorInfo

    @abstractmethod
    def borrow(self, region: Region) -> Array:
        """The region's values, which the caller will not change."""


#: An array here is numeric and in native byte order.
Value = Array | Tensor


class Parts(Tensor):
    """One array for each of `info.slices`, or a single one if there are none."""

    def __init__(self, info: TensorInfo, arrays: Sequence[Array]) -> None:
        self.info = info
        self.arrays = arrays
        self._boxes = info.slices or (whole(info.shape),)

    @cached_property
    def _index(self) -> BoxIndex:
        return BoxIndex(self._boxes)

    def borrow(self, region: Region) -> Array:
        dtype, shape = self.info.dtype.dtype, shape_of(region)
        out = np.empty(shape, dtype)
        for part in self._index.near(region) if self.info.slices else [0]:
            if (shared := overlap(region, self._boxes[part])) is not None:
                values = self.arrays[part][index_of(shared[0])]
                if values.shape == shape:
                    return values.astype(dtype, copy=False)
                out[index_of(shared[1])] = values
        return out


class DeviceTensor(Tensor):
    """A PyTorch tensor off the CPU, brought over one region at a time."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.info = TensorInfo(BY_NAME[_torch_dtype(tensor)], tuple(tensor.shape))

    def borrow(self, region: Region) -> Array:
        return torch_as_array(self.tensor[index_of(region)].cpu())


def as_value(key: str, leaf: Any) -> Value:
    """Check a leaf and give it its form. Numeric data is not copied."""
    try:
        return _as_value(leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        if hasattr(leaf, "__ckpt_value__"):
            raise
        raise InvalidArgumentError(f"cannot save {key!r}: {error}") from error


def info_of(value: Value) -> TensorInfo:
    if isinstance(value, Tensor):
        return value.info
    dtype = from_numpy(value.dtype)
    assert dtype is not None
    return TensorInfo(dtype, value.shape)


def borrow(value: Value, region: Region) -> Array:
    return value.borrow(region) if isinstance(value, Tensor) else value[index_of(region)]


def is_torch_tensor(leaf: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(leaf, torch.Tensor)


def torch_as_array(tensor: Any) -> Array:
    """A CPU tensor's own memory as an array, also for the dtypes that `numpy()` refuses."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype = BY_NAME[_torch_dtype(tensor)]
    if dtype.kind == "float" and dtype.itemsize <= 2:
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    array: Array = tensor.numpy().view(dtype.dtype)
    return array


def array_as_torch(array: Array) -> Any:
    """The reverse of `torch_as_array`. Copies only an array that is read-only or not contiguous."""
    import torch

    array = np.require(array, requirements=["C", "A", "W"])
    bits = array.view(f"i{array.itemsize}") if array.dtype.isbuiltin == 2 else array
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def _torch_dtype(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in BY_NAME or tensor.is_quantized:
        raise TypeError(f"a checkpoint cannot hold {tensor.dtype}")
    return name


def _as_value(leaf: Any) -> Value:
    if isinstance(leaf, Tensor):
        return leaf
    if hasattr(leaf, "__ckpt_value__"):
        return _as_value(leaf.__ckpt_value__())
    if is_torch_tensor(leaf):
        return _from_torch(leaf)
    if isinstance(leaf, bytes | bytearray | str | Variant):
        boxed = np.empty((), object)
        boxed[()] = leaf
        return _from_objects(boxed)
    if isinstance(leaf, int) and not -(1 << 63) <= leaf < 1 << 63:
        return _as_value(str(leaf))  # random generators hold such; `load_tree` parses it back
    if "numpy.ma" in sys.modules and np.ma.is_masked(leaf):
        raise TypeError("its mask would be lost; save `.filled()` and `.mask`")
    if isinstance(leaf, list | tuple):  # NumPy's own string dtypes would drop trailing NULs
        objects = np.array(leaf, object)
        if any(isinstance(item, bytes | str) for item in objects.flat):
            return _from_objects(objects)
    elif not isinstance(leaf, int | float | complex) and not hasattr(leaf, "__array__"):
        raise TypeError(f"a value of type {type(leaf).__name__} is not an array, number or string")
    return _from_array(np.asarray(leaf))


def _from_array(array: Array) -> Value:
    dtype = from_numpy(array.dtype)
    if dtype is None:
        raise TypeError(f"a checkpoint cannot hold dtype {array.dtype}")
    if dtype is STRING:
        return _from_objects(array.astype(object))
    if array.dtype.names:
        return Parts(TensorInfo(dtype, array.shape), [array[array.dtype.names[0]]])
    return array if array.dtype.isnative else Parts(TensorInfo(dtype, array.shape), [array])


def _from_objects(array: Array) -> Tensor:
    items = array.ravel().tolist()
    if items and all(isinstance(item, Variant) for item in items):
        dtype, size = VARIANT, sum(len(item.data) for item in items)
    else:
        items = list(map(_as_bytes, items))
        dtype, size = STRING, sum(map(len, items))
    return Parts(TensorInfo(dtype, array.shape, (), size), [object_array(items, array.shape)])


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    raise TypeError(f"an object array may hold only bytes or str, not {type(item).__name__}")


def _from_torch(tensor: Any) -> Value:
    if hasattr(tensor, "device_mesh"):
        raise TypeError("it is a DTensor; use ckpt.distributed.torch.save")
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values")
    if str(tensor.layout) != "torch.strided":
        raise TypeError(f"its layout is {tensor.layout}; save `.to_dense()`")
    return torch_as_array(tensor) if tensor.device.type == "cpu" else DeviceTensor(tensor.detach())
