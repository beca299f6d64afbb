"""The adapters for ckpt's own variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Box, Shape
from ckpt.frameworks.adapter import Adapter, LocalSlice
from ckpt.frameworks.tensor import Value
from ckpt.frameworks.values import as_value

if TYPE_CHECKING:
    from ckpt.variables.partitioned import PartitionedVariable
    from ckpt.variables.variable import Variable


class _BaseAdapter(Adapter):
    """It gives no sink: snapshots may share a variable's memory, so new memory is swapped in."""

    def __init__(self, kind: type) -> None:
        self._kind = kind  # passed in, since the variables' modules import this one

    def accepts(self, kind: type) -> bool:
        return issubclass(kind, self._kind)

    def describe(self, leaf: Variable | PartitionedVariable) -> tuple[DType, Shape]:
        return leaf.dtype, leaf.shape

    def read(self, data: Variable | PartitionedVariable) -> Value:
        return as_value("the variable", data.__ckpt_value__())


class VariableAdapter(_BaseAdapter):
    def slice_of(self, leaf: Variable) -> tuple[Shape, Box] | None:
        return leaf._part

    def rebuild(self, leaf: Variable, arrays: Sequence[Array]) -> Variable:
        leaf._resource.adopt(arrays[0])
        return leaf


class PartitionedAdapter(_BaseAdapter):
    def slices(self, leaf: PartitionedVariable) -> list[LocalSlice]:
        return list(map(LocalSlice, leaf.parts, leaf._boxes))

    def rebuild(self, leaf: PartitionedVariable, arrays: Sequence[Array]) -> PartitionedVariable:
        for variable, array in zip(leaf.parts, arrays, strict=True):
            variable._resource.adopt(array)
        return leaf
