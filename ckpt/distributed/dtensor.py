"""Which box of a DTensor this rank holds."""

from __future__ import annotations

from typing import Any

from ckpt.core.geometry import Box
from ckpt.frameworks.values import is_torch_tensor


def is_dtensor(leaf: object) -> bool:
    return is_torch_tensor(leaf) and hasattr(leaf, "device_mesh")


def local_part(tensor: Any) -> tuple[Any, Box] | None:
    """The rank's own tensor and its place, or None outside the mesh. Refusals are TypeErrors.

    Worked out here because PyTorch's function for it is private, and gives a box even for a strided
    shard that is none.
    """
    mesh = tensor.device_mesh
    if any(placement.is_partial() for placement in tensor.placements):
        raise TypeError("it is a partial sum; redistribute() it to Shard or Replicate first")
    if (coordinate := mesh.get_coordinate()) is None:
        return None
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
    return local if local.numel() else local.reshape(shape), Box(tuple(start), tuple(shape))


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
        position, pieces, wanted = 0, 1, getattr(placement, "split_factor", 1)
        while pieces < wanted and position < len(order):
            pieces *= tensor.device_mesh.size(order[position])
            position += 1
        if pieces != wanted:
            raise TypeError(f"with {placement} a rank holds no one block; redistribute() it")
        order.insert(position, mesh_axis)
    return order
