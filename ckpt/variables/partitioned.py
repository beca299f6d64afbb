"""`PartitionedVariable`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Shape, index_of, partition, region_of
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.adapter import LocalSlice
from ckpt.frameworks.tensor import Value
from ckpt.frameworks.values import ADAPTERS
from ckpt.signals import HeldSignals
from ckpt.variables.locks import new_lock
from ckpt.variables.operands import as_operand
from ckpt.variables.variable import SnapshotAdapter, Variable, initial_value, sliced_value


class PartitionedVariable:
    """One tensor held as several variables, saved as slices and restored from any partitioning.

    `axis` is cut evenly, the first parts one longer, as TensorFlow's partitioners do.
    """

    def __init__(
        self, value: Any, parts: int, axis: int = 0, name: str | None = None, *, dtype: Any = None
    ) -> None:
        try:
            parts, axis = operator.index(parts), operator.index(axis)
        except TypeError:
            raise InvalidArgumentError(
                f"parts and axis must be integers, not {parts!r} and {axis!r}"
            ) from None
        array, dtype = initial_value(value, dtype)
        self.name = name
        self._shape: Shape = array.shape
        self._boxes = partition(array.shape, parts, axis)
        self._axis = axis % array.ndim
        self._lock = new_lock(outer=True)
        self._parts = tuple(
            Variable(array[index_of(region_of(box))], name and f"{name}/part_{n}", dtype=dtype)
            for n, box in enumerate(self._boxes)
        )
        for part, box in zip(self._parts, self._boxes, strict=True):
            part._part = self._shape, box

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<PartitionedVariable{name} {self.dtype} {self.shape} in {len(self._parts)} parts>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=new_lock(outer=True))

    @property
    def dtype(self) -> DType:
        return self._parts[0].dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def axis(self) -> int:
        return self._axis

    @property
    def parts(self) -> tuple[Variable, ...]:
        return self._parts

    def numpy(self) -> Array:
        """The parts joined, in a new array."""
        return np.concatenate(self._snapshots(), self._axis)

    def assign(self, value: Any) -> PartitionedVariable:
        return self._update(Variable.assign, value)

    def assign_add(self, delta: Any) -> PartitionedVariable:
        return self._update(Variable.assign_add, delta)

    def assign_sub(self, delta: Any) -> PartitionedVariable:
        return self._update(Variable.assign_sub, delta)

    def _update(
        self, update: Callable[[Variable, Array], object], value: Any
    ) -> PartitionedVariable:
        array, dtype = as_operand(value, self.dtype)
        if (dtype, array.shape) != (self.dtype, self._shape):
            raise InvalidArgumentError(f"{self!r} cannot take a value of {dtype} {array.shape}")
        with HeldSignals(), self._lock:
            self._check_parts()
            for part, box in zip(self._parts, self._boxes, strict=True):
                update(part, array[index_of(region_of(box))])
        return self

    def _snapshots(self) -> list[Array]:
        with self._lock:
            self._check_parts()
            return [part.numpy() for part in self._parts]

    def _check_parts(self) -> None:
        """An op can give a part any shape through its handle."""
        for part, box in zip(self._parts, self._boxes, strict=True):
            if part.shape != box.shape:
                raise InvalidArgumentError(f"{self!r}: part {box} was given shape {part.shape}")

    def __ckpt_value__(self) -> Value:
        slices = self._boxes if len(self._boxes) > 1 and all(self._shape) else ()
        arrays = self._snapshots() if slices or len(self._boxes) == 1 else [self.numpy()]
        return sliced_value(self.dtype, self._shape, slices, arrays)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError(f"{self!r} cannot become one array without a copy")
        return np.asarray(self.numpy(), dtype)


class _PartitionedAdapter(SnapshotAdapter):
    def slices(self, leaf: PartitionedVariable) -> list[LocalSlice]:
        return list(map(LocalSlice, leaf.parts, leaf._boxes))

    def rebuild(self, leaf: PartitionedVariable, arrays: Sequence[Array]) -> PartitionedVariable:
        for variable, array in zip(leaf.parts, arrays, strict=True):
            variable._resource.adopt(array)
        return leaf


ADAPTERS.append(_PartitionedAdapter(PartitionedVariable))
