"""Values in memory as a `Source`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import region_of, runs, whole_region
from ckpt.core.source import (
    Advance,
    Chunk,
    Request,
    Source,
    SourceInfo,
    TensorInfo,
    ties_among,
    unobserved,
)
from ckpt.core.tree.value import Tree
from ckpt.frameworks.tensor import Tensor, Value, borrow, info_of
from ckpt.frameworks.torch import DeviceTensor
from ckpt.frameworks.values import as_value


class InMemory(Source):
    """Holds the leaves themselves, not copies; variables give a snapshot at construction."""

    def __init__(self, leaves: Mapping[str, Any], tree: Tree | None = None) -> None:
        self.about = SourceInfo("the tensors", "memory", tree=tree or Tree())
        self.values: dict[str, Value] = dict(leaves)
        #: The keys whose values no later update can change.
        self.snapshots: set[str] = set()
        #: Whether all values have been replaced by a background save's copies.
        self.is_captured = False
        infos = []
        # Models repeat a few dtypes and shapes many times over: check and describe each once.
        plain: dict[object, TensorInfo] = {}
        for key, leaf in leaves.items():
            if type(leaf) is not np.ndarray and hasattr(leaf, "__ckpt_value__"):
                leaf = self.values[key] = leaf.__ckpt_value__()
                self.snapshots.add(key)
            form = (leaf.dtype, leaf.shape) if type(leaf) is np.ndarray else None
            if (info := plain.get(form)) is None:
                value = self.values[key] = as_value(key, leaf)
                info = info_of(value)
                if form and value is leaf:
                    plain[form] = info
            infos.append(info)
        self._infos = dict(zip(leaves, infos, strict=True))

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def ties(self) -> Mapping[str, str]:
        # Asking for an address is slow. It is needless for an array that owns its memory, has no
        # view here, and is here once.
        owners = Counter([id(_owner_of(value)) for value in self.values.values()])
        return ties_among(
            (key, _memory_of(value))
            for key, value in self.values.items()
            if owners[id(value)] != 1 and self._infos[key].size
        )

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        for key, region, out in requests:
            out[...] = borrow(self.values[key], region)
            advance(out.nbytes)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return [
            value if type(value) is np.ndarray else _whole(value)
            for value in map(self.values.__getitem__, keys)
        ]

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        for box in runs(self._infos[key].shape, max_elements):
            yield box.start, borrow(self.values[key], region_of(box))


def _owner_of(value: Value) -> object:
    if not isinstance(value, np.ndarray):
        return None
    return value if value.base is None else value.base


def _memory_of(value: Value) -> Hashable:
    """Equal for two values only if they are the same view of the same memory."""
    if isinstance(value, DeviceTensor):
        held = value.tensor
        view = held.dtype, held.shape, held.stride(), held.is_conj(), held.is_neg()
        return held.device, held.data_ptr() or id(value), view
    if isinstance(value, Tensor):
        return id(value)
    return value.__array_interface__["data"][0], value.dtype, value.shape, value.strides


def _whole(value: Value) -> Array:
    return value.borrow(whole_region(value.info.shape)) if isinstance(value, Tensor) else value
