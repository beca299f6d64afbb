"""Following an ONNX model's codes through the ops that only move values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckpt.core.geometry import Shape

MOVES = "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather"


class Moved(NamedTuple):
    """Values of a constant, in any layout."""

    key: str
    #: None where it is known only when the model runs.
    shape: Shape | None
    #: The stored axis that each axis is, if any. Without a shape, these are only the last axes.
    axes: tuple[int | None, ...]

    def stored_axis(self, axis: int) -> int | None:
        most = 0 if self.shape is None else len(self.axes)
        return self.axes[axis] if -len(self.axes) <= axis < most else None


class Mixed(NamedTuple):
    """What an op that ckpt does not follow has made of some codes."""

    op: str
    inputs: list[Moved | Mixed]

    def take_keys(self) -> Iterator[tuple[str, str]]:
        """Each constant, with the first such op that it passed. No path is walked twice."""
        waiting = [self]
        while waiting:
            op, inputs = waiting.pop()
            while inputs:
                if isinstance(value := inputs.pop(), Mixed):
                    waiting.append(value)
                else:
                    yield value.key, op


def after_move(
    value: Moved, op: str, settings: Mapping[str, Shape], argument: Shape | None
) -> Moved:
    """`argument` has the values of the op's second input, if it is known. Gather's is its shape."""
    unknown = Moved(value.key, None, ())
    if (shape := value.shape) is None:
        return unknown
    try:
        if op == "Transpose":
            order = settings.get("perm") or range(len(shape))[::-1]
            turned = tuple(value.axes[at] for at in order)
            return Moved(value.key, tuple(shape[at] for at in order), turned)
        if op == "Gather":
            at = range(len(shape))[sum(settings.get("axis", ()))]
            if argument is None:
                return Moved(value.key, None, value.axes[at + 1 :])
            axes = *value.axes[:at], *[None] * len(argument), *value.axes[at + 1 :]
            return Moved(value.key, (*shape[:at], *argument, *shape[at + 1 :]), axes)
        if argument is None:
            return unknown
        new = _reshaped(shape, op, settings, argument)
    except (ValueError, IndexError, OverflowError):  # no runtime would take the node
        return unknown
    kept = dict(zip(_places(shape), value.axes, strict=True))
    return Moved(value.key, new, tuple(map(kept.get, _places(new))))


def _reshaped(shape: Shape, op: str, settings: Mapping[str, Shape], argument: Shape) -> Shape:
    hollow, axes = np.broadcast_to(0, shape), argument or settings.get("axes")
    if op == "Squeeze":
        return hollow.squeeze(axes).shape
    if op == "Unsqueeze":
        return np.expand_dims(hollow, axes or ()).shape
    if op == "Flatten":
        return hollow.reshape(math.prod(shape[: sum(settings.get("axis", (1,)))]), -1).shape
    return hollow.reshape([size or shape[at] for at, size in enumerate(argument)]).shape


def _places(shape: Sequence[int]) -> list[tuple[int, int]]:
    """An axis outlives a reshape if it keeps its length, and the count of values after it."""
    return [(size, math.prod(shape[at + 1 :])) for at, size in enumerate(shape)]
