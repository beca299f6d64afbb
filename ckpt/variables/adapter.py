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


class VariableAdapter(Adapter):
    """It gives no sink: snapshots may share a variable's memory, so new memory is swapped in."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def accepts(self, kind: type) -> bool:
        return issubclass(kind, self._kind)

    def describe(self, leaf: Variable) -> tuple[DType, Shape]:
        return leaf.dtype, leaf.shape

    def slice_of(self, leaf: Variable) -> tuple[Shape, Box] | None:
        return getattr(leaf, "_part", None)

    def read(self, data: Variable) -> Value:
        return as_value("the variable", data.__ckpt_value__())

    def rebuild(self, leaf: Variable, arrays: Sequence[Array]) -> Variable:
        for (variable, _), array in zip(self.slices(leaf), arrays, strict=True):
            variable._resource.adopt(array)
        return leaf


class PartitionedAdapter(VariableAdapter):
    def slices(self, leaf: PartitionedVariable) -> list[LocalSlice]:
        return list(map(LocalSlice, leaf.parts, leaf._boxes))
