"""A DTensor or a ShardedTensor, as the pieces of the whole that one rank's file holds.

DTensor          None, {_local_tensor, _spec: {placements, shard_order, mesh}}
ShardedTensor    [{tensor, metadata: {shard_offsets}}], the layout, {global_world_size}, ...
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ckpt.core.geometry import Box, Shape, fits
from ckpt.core.source import TensorInfo
from ckpt.formats.torch.storages import Piece, StoredTensor, are_counts, described, unreadable
from ckpt.formats.torch.unpickle import Record, Unsupported

Plain = Callable[[Any], Any]


@dataclass(frozen=True)
class Cut:
    """One rank's pieces of a tensor."""

    pieces: list[Piece]
    #: How many ranks the job had.
    ranks: int

    def __iter__(self) -> Iterator[Piece]:
        return iter(self.pieces)


def is_cut(kind: str) -> bool:
    """Whether a tensor subclass of this name is split over ranks. Its module has moved often."""
    return kind.startswith("torch.distributed") and kind.endswith((".DTensor", ".ShardedTensor"))


def cut_tensor(kind: str, dtype: str, shape: Any, state: Any, plain: Plain) -> StoredTensor:
    """`plain` gives the value of anything else in the pickle. Raises ValueError."""
    info = described(dtype.removeprefix("torch."), shape)
    try:
        cut = (_dtensor if kind.endswith(".DTensor") else _sharded)(info, state, plain)
    except Unsupported as cause:
        why = f"it is a {kind.rpartition('.')[2]} {cause}"
        return StoredTensor(TensorInfo(info.dtype, info.shape, unreadable=why), pieces=Cut([], 0))
    for box, piece in cut:
        if (piece.info.dtype, piece.info.shape) != (info.dtype, box.shape) or not piece.storage:
            why = "its local tensor is not the plain one that its placement calls for"
            return StoredTensor(unreadable(why, info.dtype.name, shape).info, pieces=Cut([], 0))
        if not fits(box, info.shape):
            raise ValueError(f"the piece {box} lies outside the shape {info.shape}")
    return StoredTensor(info, pieces=cut)


def _sharded(info: TensorInfo, state: Any, plain: Plain) -> Cut:
    pieces = []
    for shard in plain(state[0]):
        start, tensor = shard["metadata"]["shard_offsets"], _local(shard["tensor"])
        if tensor.info.size:
            pieces.append((Box(_counts(start), tensor.info.shape), tensor))
    return Cut(pieces, _counts([state[2].state["global_world_size"]])[0])


def _dtensor(info: TensorInfo, state: Any, plain: Plain) -> Cut:
    fields = _fields(state)
    tensor, spec = _local(plain(fields["_local_tensor"])), _fields(fields["_spec"].state)
    mesh = spec["mesh"].state
    sizes, at = _mesh_shape(mesh, plain), mesh["_coordinate_on_dim"]
    ranks = len(mesh.get("_flatten_rank_map", ())) or math.prod(sizes)
    if at is None:  # this rank is not in the tensor's mesh
        return Cut([], ranks)
    start, shape, at = [0] * len(info.shape), list(info.shape), _counts(at)
    for axis, dim in _splits(spec, sizes):
        step = -(-shape[dim] // max(1, sizes[axis]))
        skipped = min(shape[dim], at[axis] * step)
        start[dim], shape[dim] = start[dim] + skipped, min(step, shape[dim] - skipped)
    is_empty = not all(shape) and not tensor.info.size
    return Cut([] if is_empty else [(Box(tuple(start), tuple(shape)), tensor)], ranks)


def _splits(spec: dict[str, Any], sizes: Shape) -> list[tuple[int, int]]:
    """The axes of the mesh that split the tensor, each with its dimension, as they were applied.

    FSDP splits what tensor parallelism has split already, and marks that with a `_StridedShard`.
    """
    order = [axis for entry in spec.get("shard_order") or () for axis in entry.args[1]]
    found = []
    for axis, placement in enumerate(spec["placements"]):
        name = placement.name.rpartition(".")[2]
        if name in ("Shard", "_StridedShard"):
            fields = _fields(placement.state)
            turn = order.index(axis) if axis in order else axis
            found.append((fields.get("split_factor", 0), turn, axis, fields["dim"]))
        elif name != "Replicate":
            raise Unsupported(f"with the placement {name[:40]}, which ckpt cannot join")
    splits: list[tuple[int, int]] = []
    for factor, _, axis, dim in sorted(found):
        if factor not in (0, math.prod(sizes[other] for other, its in splits if its == dim)):
            raise Unsupported("whose shards are interleaved, which ckpt cannot join")
        splits.append((axis, dim))
    return splits


def _mesh_shape(mesh: dict[str, Any], plain: Plain) -> Shape:
    """PyTorch first kept a tensor of the ranks, then a layout, and now a layout for each axis."""
    if "_layout" not in mesh:
        return _local(plain(mesh["mesh"])).info.shape
    layout = mesh["_layout"].state
    axes = [each.state["shape"] for each in layout["axes"]] if "axes" in layout else layout["shape"]
    axes = axes if type(axes) is tuple or type(axes) is list else [axes]
    return tuple(math.prod(_counts(axis if type(axis) is tuple else [axis])) for axis in axes)


def _fields(state: Any) -> dict[str, Any]:
    """The state of an object, which is a pair if its class has slots."""
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else {**state}


def _local(tensor: Any) -> StoredTensor:
    if type(tensor) is not StoredTensor or tensor.pieces is not None:
        raise Unsupported("around a tensor subclass, which ckpt cannot join")
    return tensor


def _counts(numbers: Any) -> Shape:
    if type(numbers) is Record or not are_counts(numbers):
        raise ValueError("a tensor's place among the ranks is not a list of whole numbers")
    return tuple(numbers)
