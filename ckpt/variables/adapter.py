"""What the adapters of `Variable` and `PartitionedVariable` share."""

from __future__ import annotations

from typing import Any

from ckpt.core.dtypes import DType
from ckpt.core.geometry import Shape
from ckpt.frameworks.adapter import Adapter
from ckpt.frameworks.tensor import Value
from ckpt.frameworks.values import as_value


class SnapshotAdapter(Adapter):
    """An adapter with no sink: snapshots may share a variable's memory, so a restore swaps it."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def accepts(self, kind: type) -> bool:
        return issubclass(kind, self._kind)

    def describe(self, leaf: Any) -> tuple[DType, Shape]:
        return leaf.dtype, leaf.shape

    def read(self, data: Any) -> Value:
        return as_value("the variable", data.__ckpt_value__())
