"""The two forms that a framework's tensor takes on its way to a writer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ckpt.caching import cached_property
from ckpt.core.dtypes import Array, from_numpy
from ckpt.core.geometry import Region, index_of, overlap, shape_of, whole
from ckpt.core.source import TensorInfo
from ckpt.core.tiling import BoxIndex


class Tensor(ABC):
    """A value that no plain array can stand for: it is sliced, quantized or on a device."""

    info: TensorInfo

    @abstractmethod
    def borrow(self, region: Region) -> Array:
        """The region's values, which the caller will not change."""


#: An array here is numeric and in native byte order.
Value = Array | Tensor


class SlicedTensor(Tensor):
    """One array for each of `info.slices`, or a single one if there are none."""

    def __init__(self, info: TensorInfo, arrays: Sequence[Array]) -> None:
        self.info = info
        self.arrays = arrays
        self._boxes = info.slices or (whole(info.shape),)

    @cached_property
    def _index(self) -> BoxIndex:
        return BoxIndex(self._boxes)

    def borrow(self, region: Region) -> Array:
        dtype, shape = self.info.dtype.dtype, shape_of(region)
        out = np.empty(shape, dtype)
        for number in self._index.near(region) if self.info.slices else [0]:
            if (shared := overlap(region, self._boxes[number])) is not None:
                values = self.arrays[number][index_of(shared[0])]
                if values.shape == shape:
                    return values.astype(dtype, copy=False)
                out[index_of(shared[1])] = values
        return out


def info_of(value: Value) -> TensorInfo:
    if isinstance(value, Tensor):
        return value.info
    dtype = from_numpy(value.dtype)
    assert dtype is not None
    return TensorInfo(dtype, value.shape)


def borrow(value: Value, region: Region) -> Array:
    return value.borrow(region) if isinstance(value, Tensor) else value[index_of(region)]
