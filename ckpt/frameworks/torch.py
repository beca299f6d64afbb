"""The adapter for PyTorch's tensors, on any device, and DTensors.

PyTorch is imported only inside functions, so that this module can be imported without it.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME, Array, DType
from ckpt.core.geometry import Box, Region, Shape, index_of, region_of
from ckpt.core.source import TensorInfo
from ckpt.frameworks.adapter import Adapter, LocalSlice, Sink, refuse_broadcast
from ckpt.frameworks.numpy import identity_in_memory
from ckpt.frameworks.tensor import Tensor, Value


class TorchAdapter(Adapter):
    name = "torch"

    def accepts(self, kind: type) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and issubclass(kind, torch.Tensor)

    def describe(self, leaf: Any) -> tuple[DType, Shape]:
        _require_values(leaf)
        return _dtype_of(leaf), tuple(leaf.shape)

    def describe_like(self, leaf: Any) -> tuple[DType, Shape]:
        _require_dense(leaf)
        return _dtype_of(leaf), tuple(leaf.shape)

    def slices(self, leaf: Any) -> list[LocalSlice] | None:
        return _local_slices(leaf) if is_dtensor(leaf) else None

    def read(self, data: Any) -> Value:
        if is_dtensor(data):
            data = _all_of(data)
        _require_values(data)
        return torch_as_array(data) if data.is_cpu else DeviceTensor(data.detach())

    def sink(self, data: Any) -> Sink:
        if data.is_cpu and not (data.is_conj() or data.is_neg()):
            array = torch_as_array(data)
            return _TensorSink(identity_in_memory(array, data.data_ptr(), data), array, data)
        shape, strides = tuple(data.shape), data.stride()
        refuse_broadcast(shape, strides)
        address = (data.numel() and data.data_ptr()) or id(data)  # XLA's tensors have none
        return _TensorSink((data.device, address, shape, strides, data.dtype), None, data)

    def new_like(self, leaf: Any, arrays: Sequence[Array]) -> Any:
        import torch

        tensor = array_as_torch(arrays[0]).to("cpu" if leaf.is_meta else leaf.device)
        is_parameter = isinstance(leaf, torch.nn.Parameter)
        return torch.nn.Parameter(tensor, leaf.requires_grad) if is_parameter else tensor

    def native(self, array: Array) -> Any:
        return array_as_torch(array)


class DeviceTensor(Tensor):
    """A tensor off the CPU, brought over one region at a time.

    Any of a save's threads may ask. CUDA's copy must follow the work that the caller has queued,
    and other devices, such as Apple's, take only one thread at a time.
    """

    _turn = threading.Lock()

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self._stream = tensor.is_cuda and sys.modules["torch"].cuda.current_stream(tensor.device)
        self.info = TensorInfo(_dtype_of(tensor), tuple(tensor.shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceTensor, (self.tensor,)  # a stream does not pickle

    def borrow(self, region: Region) -> Array:
        on_cuda = self.tensor.is_cuda
        with sys.modules["torch"].cuda.stream(self._stream) if on_cuda else self._turn:
            return torch_as_array(self.tensor[index_of(region)].cpu())


class _TensorSink(Sink):
    def __init__(self, identity: Hashable, memory: Array | None, tensor: Any) -> None:
        super().__init__(identity, memory)
        self._tensor = tensor

    def begin(self) -> None:
        import torch

        if not self._tensor.is_inference():
            # Autograd cannot see a write through NumPy, and would go on to wrong gradients.
            torch.autograd.graph.increment_version(self._tensor)

    def write(self, start: Shape, values: Array) -> None:
        if self.memory is not None:
            super().write(start, values)
            return
        import torch

        index = index_of(region_of(Box(start, values.shape)))
        with torch.inference_mode(self._tensor.is_inference()):
            self._tensor.detach()[index].copy_(array_as_torch(values))


def rank_among_many() -> int | None:
    """This process's rank, if torch.distributed has several."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    return dist.get_rank() if dist.get_world_size() > 1 else None


def torch_as_array(tensor: Any) -> Array:
    """A CPU tensor's own memory as an array, which holds only until the tensor is resized."""
    torch = sys.modules["torch"]
    tensor = tensor.wait() if hasattr(tensor, "wait") else tensor
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    dtype = _dtype_of(tensor)
    if is_wrapper(tensor) or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own")
    if as_bits := dtype.itemsize <= 2 and dtype.kind == "float":
        tensor = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8)
    # `numpy()` forbids resizing a storage for good, so it is given a second one on the same memory.
    array: Array = torch.from_dlpack(torch.to_dlpack(tensor)).numpy()
    return array.view(dtype.dtype) if as_bits else array


def is_wrapper(tensor: Any) -> bool:
    """Whether a tensor's class does its own arithmetic, on other tensors that it holds."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def identity_of(tensor: Any) -> Hashable:
    """Equal for a parameter and for what `state_dict()` gives for it."""
    torch = sys.modules["torch"]
    local = getattr(tensor, "_local_tensor", tensor)
    if is_wrapper(local) or torch.nn.parameter.is_lazy(local) or local.layout != torch.strided:
        return id(tensor)
    address = 0 if local.is_meta else local.data_ptr()
    return (local.device, address, local.shape, local.stride()) if address else id(tensor)


def array_as_torch(array: Array) -> Any:
    """The reverse of `torch_as_array`. Copies only an array that is read-only or not contiguous."""
    import torch

    array = np.require(array, requirements=["C", "A", "W"])
    bits = array.view(f"i{array.itemsize}") if array.dtype.isbuiltin == 2 else array
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def _require_values(tensor: Any) -> None:
    if tensor.is_meta:
        raise TypeError(
            "a tensor on the meta device has no values; to fill one, restore into its module "
            "or use load_tree(like=)"
        )
    _require_dense(tensor)


def _require_dense(tensor: Any) -> None:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        raise TypeError("it belongs to a lazy module that has not run yet")
    if tensor.layout is not torch.strided:
        raise TypeError(f"its layout is {tensor.layout}; use `.to_dense()`")


def _dtype_of(tensor: Any) -> DType:
    if (dtype := _stored_as(tensor.dtype)) is None or tensor.is_quantized:
        raise TypeError(f"a checkpoint cannot hold {tensor.dtype}")
    return dtype


@cache
def _stored_as(dtype: Any) -> DType | None:
    return BY_NAME.get(str(dtype).removeprefix("torch."))


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def _all_of(tensor: Any) -> Any:
    """A DTensor as a plain tensor, if this rank holds all of it."""
    held = _local_slices(tensor)
    if tensor.numel() and [each.box.shape for each in held] != [tuple(tensor.shape)]:
        raise TypeError("it is a DTensor that other ranks hold some of; use ckpt.distributed.torch")
    return held[0].data if held else sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype)


def _local_slices(tensor: Any) -> list[LocalSlice]:
    """The one slice of a DTensor that this rank holds, or none.

    Worked out here because PyTorch's function for it is private, and gives a box even for a strided
    shard that is not one.
    """
    mesh = tensor.device_mesh
    if any(placement.is_partial() for placement in tensor.placements):
        raise TypeError("it is a partial sum; redistribute() it to Shard or Replicate first")
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    start, shape = [0] * tensor.ndim, list(tensor.shape)
    for axis in range(tensor.ndim):
        for mesh_axis in _order_of_cuts(tensor, axis):
            step = -(-shape[axis] // mesh.size(mesh_axis))  # as `torch.chunk` cuts
            skipped = min(shape[axis], step * coordinate[mesh_axis])
            start[axis] += skipped
            shape[axis] = min(step, shape[axis] - skipped)
    local = tensor.detach().to_local()
    local = local.wait() if hasattr(local, "wait") else local  # a collective may be in flight
    if list(local.shape) != shape and (local.numel() or all(shape)):
        raise TypeError(
            f"this rank holds {tuple(local.shape)} of it, but {tensor.placements} over "
            f"{tuple(tensor.shape)} gives {tuple(shape)}; pass shape and stride to from_local()"
        )
    return [LocalSlice(local, Box(tuple(start), tuple(shape)))] if local.numel() else []


def _order_of_cuts(tensor: Any, axis: int) -> list[int]:
    """The mesh axes that cut a tensor's axis, from the coarsest cut to the finest.

    That is their own order, but a strided shard, as FSDP2 puts over tensor parallelism, cuts after
    those later ones whose sizes make up its split factor.
    """
    order: list[int] = []
    for mesh_axis, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise TypeError(f"ckpt does not know the placement {placement}; redistribute() it")
        if placement.dim % tensor.ndim != axis:
            continue
        position, count, wanted = 0, 1, getattr(placement, "split_factor", 1)
        while count < wanted and position < len(order):
            count *= tensor.device_mesh.size(order[position])
            position += 1
        if count != wanted:
            raise TypeError(f"with {placement} a rank holds no one box; redistribute() it")
        order.insert(position, mesh_axis)
    return order
