"""The leaves of the tree that `restore` writes into."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ckpt.core.dtypes import DType
from ckpt.core.geometry import Box, Shape
from ckpt.core.tree.containers import Place, children, walk
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.adapter import Adapter, Sink
from ckpt.frameworks.values import adapter_for

_PLAIN = (type(None), int, float, complex, str, bytes, np.generic)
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


@dataclass(eq=False, slots=True)
class TensorTarget(Target):
    adapter: Adapter
    dtype: DType
    shape: Shape
    #: Those of the slices that this process holds.
    boxes: Sequence[Box | None]
    #: One for each slice, or none if the leaf is rebuilt.
    sinks: Sequence[Sink]
    #: Whether the slices make up the whole tensor.
    is_whole: bool

    def boxes_in(self, stored: Shape) -> Sequence[Box | None] | None:
        """What to read of a stored tensor of this shape, or None if it does not fit."""
        if stored == self.shape:
            return self.boxes
        larger, box = self.adapter.slice_of(self.place.value) or (None, None)
        return (box,) if box and (larger, box.shape) == (stored, self.shape) else None


def targets_of(tree: object, *, alone: bool) -> list[Target]:
    """A process that restores `alone` must hold its tensors whole."""
    if children(tree) is None:
        hint = "its state_dict()" if hasattr(tree, "state_dict") else "it by name: {'name': value}"
        raise InvalidArgumentError(
            "restore needs a mapping, list, tuple or dataclass to write into, "
            f"not {type(tree).__name__}; pass {hint}"
        )
    targets, refused = [], []
    for place in walk(Place(tree), skip_cycles=True):
        try:
            if place.is_leaf:
                targets.append(_target_at(place, alone))
        except (TypeError, InvalidArgumentError) as error:
            refused.append(f"{'/'.join(place.route)!r}: {error}")
    if refused:
        raise InvalidArgumentError("cannot restore into" + bullets(refused))
    return targets


def bullets(lines: list[str], most: int = 100) -> str:
    rest = [f"... and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + rest)


def _target_at(place: Place, alone: bool) -> Target:
    leaf = place.value
    kind: type = type(leaf)
    if (adapter := adapter_for(kind)) is None:
        if isinstance(leaf, _PLAIN):
            return Target(place, place)
        hint = "pass its state_dict()" if hasattr(leaf, "state_dict") else "use load_tree"
        raise TypeError(f"a value of type {kind.__name__} cannot be written in place; {hint}")
    dtype, shape = adapter.describe(leaf)
    sinks: Sequence[Sink]
    if (slices := adapter.slices(leaf)) is None:
        sink = adapter.sink(leaf)
        boxes, sinks, is_whole = WHOLE, (sink,) if sink else (), True
    else:
        boxes = [each.box for each in slices]
        sinks = [sink for each in slices if (sink := adapter.sink(each.data))]
        is_whole = sum(math.prod(box.shape) for box in set(boxes)) == math.prod(shape)
    if alone and not is_whole:
        raise TypeError("other processes hold some of it; use ckpt.distributed.torch")
    identity = sinks[0].identity if sinks else place if adapter.immutable else id(leaf)
    return TensorTarget(place, identity, adapter, dtype, shape, boxes, sinks, is_whole)
