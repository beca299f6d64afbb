"""Values in memory as a `Source`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np

from ckpt.core.collector import collector_paused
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

    @collector_paused()
    def __init__(self, leaves: Mapping[str, Any], tree: Tree | None = None) -> None:
        self.about = SourceInfo("the tensors", "memory", tree=tree or Tree())
        self.values: dict[str, Value] = dict(leaves)
        #: The keys whose values no later update can change.
        self.snapshots: set[str] = set()
        #: Whether all values have been replaced by a background save's copies.
        self.is_captured = False
        infos, array = [], np.ndarray  # NumPy's module is slow to give an attribute
        # Models repeat a few dtypes and shapes many times over: check and describe each once.
        plain: dict[object, TensorInfo] = {}
        for key, value in leaves.items():
            if type(value) is not array:
                if hasattr(value, "__ckpt_value__"):
                    value = value.__ckpt_value__()
                    self.snapshots.add(key)
                if type(value) is not array:
                    value = as_value(key, value)
                self.values[key] = value
            form = (value.dtype, value.shape) if type(value) is array else None
            if (info := plain.get(form)) is None:
                info = info_of(checked := as_value(key, value) if form else value)
                self.values[key] = checked
                if form and checked is value:
                    plain[form] = info
            infos.append(info)
        self._infos = dict(zip(leaves, infos, strict=True))

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def ties(self) -> Mapping[str, str]:
        # Asking for an address is slow. It is needless for an array that owns its memory, has no
        # view here, and is here once.
        values = self.values.values()
        owners = [v if (base := getattr(v, "base", self)) is None else base for v in values]
        if len(set(map(id, owners))) == len(owners) and all(map(is_, owners, values)):
            return {}
        uses = Counter(map(id, owners))
        addresses = {key: _address_of(v) for key, v in self.values.items() if uses[id(v)] != 1}
        sharers = Counter(addresses.values())
        return ties_among(
            (key, (address, _view_of(self.values[key])))
            for key, address in addresses.items()
            if sharers[address] > 1 and self._infos[key].size
        )

    def is_private(self) -> bool:
        return self.is_captured or len(self.snapshots) == len(self.values)

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        for key, region, out in requests:
            out[...] = borrow(self.values[key], region)
            advance(out.nbytes)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        values, plain = map(self.values.__getitem__, keys), np.ndarray
        return [value if type(value) is plain else _whole(value) for value in values]

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        for box in runs(self._infos[key].shape, max_elements):
            yield box.start, borrow(self.values[key], region_of(box))


def _address_of(value: Value) -> int:
    if isinstance(value, np.ndarray):
        quickly = getattr(value.base, "data_ptr", None)  # the array is all of a PyTorch tensor
        return int(quickly() if quickly else value.__array_interface__["data"][0])
    return (isinstance(value, DeviceTensor) and value.tensor.data_ptr()) or id(value)


def _view_of(value: Value) -> Hashable:
    """Equal for two values at one address only if they are the same view of that memory."""
    if isinstance(value, DeviceTensor):
        held = value.tensor
        return held.device, held.dtype, held.shape, held.stride(), held.is_conj(), held.is_neg()
    return id(value) if isinstance(value, Tensor) else (value.dtype, value.shape, value.strides)


def _whole(value: Value) -> Array:
    return value.borrow(whole_region(value.info.shape)) if isinstance(value, Tensor) else value
