"""The arithmetic of the ops, on bare arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ckpt.core.dtypes import BY_NAME, Array, DType
from ckpt.core.geometry import Shape
from ckpt.errors import InvalidArgumentError

_REAL = frozenset(
    name
    for name, dtype in BY_NAME.items()
    if dtype.kind in ("int", "float") and (dtype.itemsize > 1 or name in ("int8", "uint8"))
)
_NUMBERS = _REAL | {"complex64", "complex128"}
_MANY_ROUNDS = 32


class Rule(NamedTuple):
    """How an update meets the value that is there."""

    verb: str
    combine: Callable[[Array, Array], Array]
    dtypes: frozenset[str]

    def check(self, dtype: DType) -> None:
        if dtype.name not in self.dtypes:
            raise InvalidArgumentError(f"cannot {self.verb} {dtype} values")


def _divide(old: Array, by: Array) -> Array:
    if old.dtype.kind not in "iu":
        return old / by
    floor, remainder = np.divmod(old, by)
    toward_zero: Array = floor + ((remainder != 0) & (floor < 0))
    return toward_zero


UPDATE = Rule("write", lambda old, new: new, frozenset(BY_NAME))
ADD = Rule("add", np.add, _NUMBERS)
SUB = Rule("subtract", np.subtract, _NUMBERS)
MUL = Rule("multiply", np.multiply, _NUMBERS)
DIV = Rule("divide", _divide, _NUMBERS)
DESCEND = Rule("descend on", np.subtract, frozenset(n for n in _NUMBERS if "int" not in n))
# Unlike NumPy's, MIN and MAX keep a NaN in the variable and ignore one in the update.
MIN = Rule("compare", lambda old, new: np.where(new < old, new, old), _REAL)
MAX = Rule("compare", lambda old, new: np.where(new > old, new, old), _REAL)


class Rows(NamedTuple):
    """Positions in an array whose first `depth` axes are taken as one."""

    positions: Array
    depth: int

    def table(self, array: Array) -> Array:
        """A view of a contiguous array, with those axes joined."""
        return array.reshape(math.prod(array.shape[: self.depth]), *array.shape[self.depth :])

    def shape_in(self, shape: Shape) -> Shape:
        return self.positions.shape + shape[self.depth :]


def rows_by_index(indices: Array, shape: Shape, batch_dims: int = 0) -> Rows:
    """Each index picks along the first axis after the batch axes, within its own batch."""
    if not 0 <= batch_dims < len(shape):
        raise InvalidArgumentError(f"shape {shape} has no axis {batch_dims} to index")
    batch, size = shape[:batch_dims], shape[batch_dims]
    if indices.shape[:batch_dims] != batch:
        raise InvalidArgumentError(f"indices of shape {indices.shape} must begin with {batch}")
    _refuse(indices, (indices < 0) | (indices >= size), f"[0, {size})")
    starts = np.arange(math.prod(batch)).reshape(batch + (1,) * (indices.ndim - batch_dims))
    return Rows(np.asarray(indices + starts * size), batch_dims + 1)


def outside(coordinates: Array, shape: Shape) -> Array:
    """Which of the coordinates, along the last axis, miss the shape."""
    if not shape or not coordinates.ndim or coordinates.shape[-1] > len(shape):
        raise InvalidArgumentError(
            f"indices of shape {coordinates.shape} are not coordinates in shape {shape}"
        )
    bounds = np.array(shape[: coordinates.shape[-1]], np.int64)
    return np.asarray(((coordinates < 0) | (coordinates >= bounds)).any(axis=-1))


def rows_by_coordinates(coordinates: Array, shape: Shape) -> Rows:
    _refuse(coordinates, outside(coordinates, shape), f"shape {shape}")
    depth = coordinates.shape[-1]
    steps = np.array([math.prod(shape[axis + 1 : depth]) for axis in range(depth)], np.int64)
    return Rows(np.asarray(coordinates @ steps), depth)


def _refuse(indices: Array, bad: Array, bounds: str) -> None:
    if bad.any():
        at = tuple(np.argwhere(bad)[0].tolist())
        raise InvalidArgumentError(f"indices{list(at)} = {indices[at].tolist()} is not in {bounds}")


def take(array: Array, rows: Rows) -> Array:
    picked = rows.table(array).take(rows.positions.reshape(-1), axis=0)
    return picked.reshape(rows.shape_in(array.shape))


def turns(positions: Array) -> list[Array]:
    """Which updates come first at their position, which second, and so on."""
    order = np.argsort(positions, kind="stable")
    _, first, counts = np.unique(positions[order], return_index=True, return_counts=True)
    turn = np.arange(len(order)) - np.repeat(first, counts)
    ends = np.cumsum(np.bincount(turn))
    return np.split(order[np.argsort(turn, kind="stable")], ends[:-1])


def combined(table: Array, positions: Array, updates: Array, rule: Rule) -> tuple[Array, Array]:
    """The distinct positions, and what their rows become when the updates are applied in order.

    Round n applies each position's nth update, so without duplicates there is one.
    """
    order = np.argsort(positions, kind="stable")
    distinct, first, counts = np.unique(positions[order], return_index=True, return_counts=True)
    if rule is UPDATE:
        return distinct, updates[order[first + counts - 1]]
    rows = table[distinct]
    rounds = counts.max(initial=0)
    if rounds > _MANY_ROUNDS and isinstance(rule.combine, np.ufunc):
        rule.combine.at(rows, np.searchsorted(distinct, positions), updates)
        return distinct, rows
    rows = rule.combine(rows, updates[order[first]])
    live = np.arange(len(distinct))
    for n in range(1, rounds):
        live = live[counts[live] > n]
        rows[live] = rule.combine(rows[live], updates[order[first[live] + n]])
    return distinct, rows
