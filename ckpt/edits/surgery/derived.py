"""A tensor that is made from stored ones whenever it is read, and a source of such tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ckpt.core.composite import Home
from ckpt.core.dtypes import Array
from ckpt.core.geometry import Region, Shape, region_of, runs
from ckpt.core.source import (
    CHUNK_BYTES,
    Advance,
    Chunk,
    Request,
    Source,
    SourceInfo,
    TensorInfo,
    unobserved,
)
from ckpt.edits.lockstep import recut


class Derived(ABC):
    def __init__(self, parts: Sequence[Derived], shape: Shape) -> None:
        self.origins: list[Home] = [home for part in parts for home in part.origins]
        self.info: TensorInfo = replace(parts[0].info, shape=shape, slices=())
        if unreadable := next(filter(None, (part.info.unreadable for part in parts)), None):
            self.info = replace(self.info, unreadable=unreadable)

    @abstractmethod
    def fill(self, region: Region, out: Array) -> None:
        """Put the values of a region, which is never empty, in `out`."""

    def arrays(self, max_elements: int) -> Iterator[Array]:
        """The tensor's elements in C order, in borrowed arrays of about `max_elements` or less."""
        for box in runs(self.info.shape, max_elements):
            out = np.empty(box.shape, self.info.dtype.dtype)
            self.fill(region_of(box), out)
            yield out

    def as_shape(self, shape: Shape, max_elements: int) -> Iterator[Chunk]:
        """One pass, cut exactly as `runs` cuts that shape."""
        return recut(self.arrays(max_elements), replace(self.info, shape=shape), max_elements)

    @property
    def chunk_elements(self) -> int:
        return CHUNK_BYTES // self.info.dtype.dtype.itemsize


class Stored(Derived):
    def __init__(self, source: Source, key: str) -> None:
        self.source, self.key = source, key
        self.origins, self.info = [(source, key)], source.infos()[key]

    def fill(self, region: Region, out: Array) -> None:
        self.source.fill([Request(self.key, region, out)])

    def arrays(self, max_elements: int) -> Iterator[Array]:
        return (array for _, array in self.source.chunks(self.key, max_elements))


class DerivedSource(Source):
    def __init__(self, about: SourceInfo, tensors: Mapping[str, Derived]) -> None:
        self.about, self._tensors = about, tensors
        self._infos = {key: tensor.info for key, tensor in tensors.items()}
        origins = (source for tensor in tensors.values() for source, _ in tensor.origins)
        self.inputs = list(dict.fromkeys(origins))

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def check(self, keys: Sequence[str]) -> None:
        for key in keys:
            for source, stored in self._tensors[key].origins:
                source.check([stored])

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        for key, region, out in requests:
            if out.size:
                self._tensors[key].fill(region, out)
            advance(out.nbytes)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        tensor = self._tensors[key]
        if not tensor.info.dtype.is_numeric or tensor.info.size <= max_elements:
            return super().chunks(key, max_elements)
        self.check([key])
        return tensor.as_shape(tensor.info.shape, max_elements)
