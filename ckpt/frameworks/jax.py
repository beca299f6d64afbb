"""The adapter for JAX's arrays, however they are sharded, and for `ShapeDtypeStruct`s.

JAX is imported only inside functions, so that this module can be imported without it.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, DType, from_numpy
from ckpt.core.geometry import Box, Shape
from ckpt.core.source import TensorInfo
from ckpt.frameworks.adapter import Adapter, LocalSlice
from ckpt.frameworks.tensor import SlicedTensor, Value

#: On the CPU, JAX takes over memory that is so aligned, and copies any other.
_ALIGNMENT = 64


class JaxAdapter(Adapter):
    name = "jax"
    immutable = restores_alone = True

    def accepts(self, kind: type) -> bool:
        jax = sys.modules.get("jax")
        return jax is not None and issubclass(kind, jax.Array | jax.ShapeDtypeStruct)

    def describe(self, leaf: Any) -> tuple[DType, Shape]:
        dtype = _dtype_of(leaf)
        _require_kept(leaf.dtype)
        return dtype, tuple(leaf.shape)

    def slices(self, leaf: Any) -> list[LocalSlice] | None:
        """One slice for each box, however many devices hold it."""
        if (sharding := _sharding_of(leaf)) is None:
            return None
        return [LocalSlice(_Shard(leaf, on[0]), box) for box, on in _boxes(leaf, sharding).items()]

    def read(self, data: Any) -> Value:
        leaf = data.leaf if isinstance(data, _Shard) else data
        if not hasattr(leaf, "is_deleted"):
            raise TypeError("it is a ShapeDtypeStruct or a tracer, which has no values")
        if leaf.is_deleted():
            raise TypeError("it has been deleted, as by donating it to a jitted function")
        _dtype_of(leaf)
        if isinstance(data, _Shard):
            return np.asarray(data.array())
        if leaf.is_fully_replicated or not leaf.size:
            return np.asarray(leaf)
        if not leaf.is_fully_addressable:
            raise TypeError("other processes hold some of it; all must call ckpt.save")
        slices = self.slices(leaf) or []
        arrays = [each.data.array() for each in slices]
        for array in arrays:
            array.copy_to_host_async()  # so that all devices send at once
        info = TensorInfo(*self.describe(leaf), tuple(each.box for each in slices))
        return SlicedTensor(info, list(map(np.asarray, arrays)))

    def empty(self, shape: Shape, dtype: DType) -> Array:
        memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype.dtype, memory, -memory.ctypes.data % _ALIGNMENT)

    def rebuild(self, leaf: Any, arrays: Sequence[Array]) -> Any:
        import jax

        if (sharding := _sharding_of(leaf)) is None:
            return with_weak_type(jax.device_put(arrays[0]), leaf.weak_type)
        by_device = {
            device: array
            for devices, array in zip(_boxes(leaf, sharding).values(), arrays, strict=True)
            for device in devices
        }
        kind = sharding.memory_kind
        places = [jax.sharding.SingleDeviceSharding(each, memory_kind=kind) for each in by_device]
        shards = jax.device_put(list(by_device.values()), places)
        array = jax.make_array_from_single_device_arrays(
            leaf.shape, sharding, shards, dtype=leaf.dtype
        )
        return with_weak_type(array, leaf.weak_type)

    def native(self, array: Array) -> Any:
        import jax

        _require_kept(array.dtype)
        return jax.device_put(array)


def with_weak_type(array: Any, is_weak: bool) -> Any:
    """A weak array is promoted as a Python number is. Only the primitive can say so of an array."""
    if array.weak_type == is_weak:
        return array
    from jax.extend.core.primitives import convert_element_type_p as convert

    return convert.bind(array, new_dtype=array.dtype, weak_type=is_weak, sharding=None)


def is_job_of_many() -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and jax.distributed.is_initialized() and jax.process_count() > 1)


def spans_processes(leaf: Any) -> bool:
    """Whether the leaf is split among several processes. All of them answer alike."""
    if not JaxAdapter().accepts(type(leaf)) or (sharding := _sharding_of(leaf)) is None:
        return False
    return not (sharding.is_fully_addressable or sharding.is_fully_replicated)


class _Shard:
    """What one device has of an array. Naming it does not touch the array."""

    def __init__(self, leaf: Any, device: Any) -> None:
        self.leaf, self._device = leaf, device

    def array(self) -> Any:
        return next(
            each.data for each in self.leaf.addressable_shards if each.device == self._device
        )


def _dtype_of(leaf: Any) -> DType:
    """Raises TypeError for a dtype that ckpt lacks."""
    if not isinstance(leaf.dtype, np.dtype) or (dtype := from_numpy(leaf.dtype)) is None:
        raise TypeError(f"a checkpoint cannot hold dtype {leaf.dtype}")
    return dtype


def _require_kept(dtype: np.dtype[Any]) -> None:
    import jax

    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(f"JAX would narrow {dtype} to {narrowed}; set jax_enable_x64")


def _sharding_of(leaf: Any) -> Any:
    """None for a leaf that is on no device in particular, and which JAX is free to move."""
    import jax

    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding if leaf.committed else None
    if isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.AbstractMesh):
        if (mesh := jax.sharding.get_mesh()).empty:  # as `eval_shape` gives under `set_mesh`
            raise TypeError("its mesh has no devices; call jax.set_mesh, or give it a sharding")
        return leaf.sharding.update(mesh=mesh)
    return leaf.sharding


def _boxes(leaf: Any, sharding: Any) -> dict[Box, list[Any]]:
    """The boxes that this process holds, in the order of their starts, each with its devices."""
    try:
        indices = sharding.addressable_devices_indices_map(tuple(leaf.shape))
    except ValueError as error:
        raise TypeError(f"its sharding does not fit its shape: {error}") from error
    boxes: dict[Box, list[Any]] = {}
    for device, index in indices.items():
        spans = [range(size)[part] for part, size in zip(index, leaf.shape, strict=True)]
        box = Box(tuple(span.start for span in spans), tuple(map(len, spans)))
        boxes.setdefault(box, []).append(device)
    return dict(sorted(boxes.items()))
