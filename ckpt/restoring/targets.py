"""The leaves of the tree that `restore` writes into."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, DType, from_numpy
from ckpt.core.geometry import Box, Shape
from ckpt.core.source import TensorInfo
from ckpt.core.tree.containers import Place
from ckpt.core.tree.nodes import Branch, Node, leaves_of
from ckpt.frameworks.adapter import Adapter, Sink
from ckpt.frameworks.objects.registry import form_of
from ckpt.frameworks.values import adapter_for

#: The types of the Python values that a restore replaces.
SCALARS = (type(None), int, float, complex, str, bytes, np.generic)
_MANY = 256
#: The boxes of a leaf that is one array.
WHOLE: Sequence[Box | None] = (None,)


@dataclass(eq=False, slots=True)
class Target:
    """A Python value, which is replaced by whatever was saved."""

    place: Place
    #: Equal for leaves that are one and the same, such as tied weights.
    identity: Hashable

    @property
    def name(self) -> str:
        return "/".join(self.place.route)

    def names(self) -> list[str]:
        """The names of the leaves that the target stands for."""
        return [self.name]


@dataclass(eq=False, slots=True)
class SavedTarget(Target):
    """A place for all that was saved under its name, which is made anew."""

    node: Node
    #: The adapter's name for tensors whose framework the checkpoint does not note.
    framework: str | None = None

    def names(self) -> list[str]:
        return [name for name, _ in self.leaves()]

    def leaves(self) -> list[tuple[str, str | None]]:
        """The name and the key of each saved leaf."""
        if not isinstance(self.node, Branch):
            return [(self.name, self.node.key)]
        return [("/".join(at), leaf.key) for at, leaf in leaves_of(self.node, self.place.route)]


@dataclass(eq=False, slots=True)
class BulkTarget(Target):
    """A dict of many tensors that all fit. A target each would cost more than the read."""

    #: The arrays' keys in the dict's order, which are also their names.
    keys: list[str]
    arrays: list[Array]
    #: Those whose memory the arrays are, unless they are the leaves themselves.
    sinks: Sequence[Sink]
    needs_cast: bool

    def names(self) -> list[str]:
        return self.keys


@dataclass(eq=False, slots=True)
class TensorTarget(Target):
    adapter: Adapter
    dtype: DType
    shape: Shape
    #: The boxes of the slices that this process holds.
    boxes: Sequence[Box | None]
    #: One for each slice, or none if the leaf is rebuilt.
    sinks: Sequence[Sink]
    #: Whether the slices make up the whole tensor.
    is_whole: bool
    #: Whether the tensor is in an object's state, which another checkpoint would replace whole.
    is_free: bool = False

    def boxes_in(self, stored: Shape) -> Sequence[Box | None] | None:
        """What to read of a stored tensor of this shape, or None if it does not fit."""
        if stored == self.shape:
            return self.boxes
        larger, box = self.adapter.slice_of(self.place.value) or (None, None)
        return (box,) if box and (larger, box.shape) == (stored, self.shape) else None


def bulk_target(
    place: Place, infos: Mapping[str, TensorInfo], takes: Callable[[DType, DType], bool]
) -> BulkTarget | None:
    """One target for a dict of tensors that fit, are filled in place and share no memory.

    `takes` says whether a stored dtype may fill another.
    """
    held = place.value
    if len(held) < _MANY or set(map(type, held)) != {str}:
        return None
    arrays, sinks, prefix = list(held.values()), [], "/".join((*place.route, ""))
    keys = [prefix + name for name in held] if prefix else list(held)
    if not all(map(infos.__contains__, keys)):
        return None
    if set(map(type, arrays)) != {np.ndarray}:
        # Elsewhere than at the top, an optimizer beside them may need to find each tensor.
        if place.parent or not (sinks := _sinks_in_memory(arrays)):
            return None
        arrays = [sink.memory for sink in sinks]
    elif len(set(map(id, arrays))) < len(arrays) or not all(map(_owns_memory, arrays)):
        return None
    needs_cast = False
    for array, info in zip(arrays, map(infos.__getitem__, keys), strict=True):
        if array.shape != info.shape:
            return None
        if array.dtype != info.dtype.dtype:
            needs_cast, dtype = True, from_numpy(array.dtype)
            if not (dtype and dtype.dtype == array.dtype and takes(info.dtype, dtype)):
                return None
    return BulkTarget(place, id(held), keys, arrays, sinks, needs_cast)


def _owns_memory(array: Array) -> bool:
    return array.base is None and array.flags.writeable


def _sinks_in_memory(leaves: list[Any]) -> list[Sink]:
    """A sink for each leaf, or none unless they are all plain tensors and no two are one."""
    sinks: list[Sink] = []
    with suppress(TypeError):
        for leaf in leaves:
            kind: type = type(leaf)
            if not (adapter := adapter_for(kind)) or form_of(leaf):
                break
            adapter.describe(leaf)
            if adapter.slices(leaf) is not None:
                break
            if not (sink := adapter.sink(leaf)) or sink.memory is None:
                break
            sinks.append(sink)
    return sinks if len({sink.identity for sink in sinks}) == len(leaves) else []


def hides_ties(targets: list[Target]) -> bool:
    """Whether an array of a `BulkTarget` stands in another place too, itself or as a view."""
    bulks = [target for target in targets if isinstance(target, BulkTarget)]
    if not bulks or len(targets) == 1:
        return False
    owners = [id(array) for bulk in bulks for array in bulk.arrays]
    values = (target.place.value for target in targets)
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    owners += {id(array if array.base is None else array.base) for array in arrays}
    return len(set(owners)) < len(owners)


def bullets(lines: list[str], most: int = 100) -> str:
    rest = [f"... and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + rest)


def target_at(place: Place, *, like: bool, alone: bool) -> Target:
    """With `like` nothing is written in place. A process that restores `alone` has no others' help.

    Raises TypeError.
    """
    leaf = place.value
    kind: type = type(leaf)
    if (adapter := adapter_for(kind)) is None:
        if isinstance(leaf, SCALARS):
            return Target(place, place)
        raise TypeError(
            f"a value of type {kind.__name__} cannot be restored; give it state_dict() and "
            "load_state_dict(), or see ckpt.register_type"
        )
    dtype, shape = adapter.describe_like(leaf) if like else adapter.describe(leaf)
    sinks: Sequence[Sink]
    if (slices := adapter.slices(leaf)) is None:
        sink = None if like else adapter.sink(leaf)
        boxes, sinks, is_whole = WHOLE, (sink,) if sink else (), True
    elif like and not adapter.immutable:
        raise TypeError("it is sliced, and can only be restored in place")
    else:
        boxes = [each.box for each in slices]
        sinks = [sink for each in slices if (sink := adapter.sink(each.data))]
        is_whole = sum(math.prod(box.shape) for box in set(boxes)) == math.prod(shape)
    if alone and not is_whole and not adapter.restores_alone:
        raise TypeError("other processes hold some of it; use ckpt.distributed.torch")
    identity = sinks[0].identity if sinks else place if like or adapter.immutable else id(leaf)
    return TensorTarget(place, identity, adapter, dtype, shape, boxes, sinks, is_whole)
