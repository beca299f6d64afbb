"""A tensor that is made from stored ones whenever it is read, and a source of such tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    recut,
    unobserved,
)

Read = tuple[Source, Request]


class Derived(ABC):
    def __init__(self, parts: Sequence[Derived], shape: Shape) -> None:
        self.origins: list[Home] = [home for part in parts for home in part.origins]
        self.info: TensorInfo = replace(parts[0].info, shape=shape, slices=())
        if unreadable := next(filter(None, (part.info.unreadable for part in parts)), None):
            self.info = replace(self.info, unreadable=unreadable)

    @abstractmethod
    def reads(self, region: Region, out: Array) -> Iterable[Read]:
        """Put a region, which is never empty, in `out`, or give the reads that will."""

    def fill(self, region: Region, out: Array) -> None:
        _carry_out(self.reads(region, out))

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

    def reads(self, region: Region, out: Array) -> Iterable[Read]:
        return [(self.source, Request(self.key, region, out))]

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
        for source, stored in dict.fromkeys(o for key in keys for o in self._tensors[key].origins):
            source.check([stored])

    def fill(self, requests: Sequence[Request], advance: Advance = unobserved) -> None:
        wanted = ((self._tensors[key], region, out) for key, region, out in requests if out.size)
        _carry_out(read for tensor, region, out in wanted for read in tensor.reads(region, out))
        for request in requests:
            advance(request.out.nbytes)

    def chunks(self, key: str, max_elements: int) -> Iterator[Chunk]:
        tensor = self._tensors[key]
        if not tensor.info.dtype.is_numeric or tensor.info.size <= max_elements:
            return super().chunks(key, max_elements)
        self.check([key])
        return tensor.as_shape(tensor.info.shape, max_elements)


def _carry_out(reads: Iterable[Read]) -> None:
    """Each source gets its reads together, so that it can serve them from one pass."""
    wanted = defaultdict(list)
    for source, request in reads:
        wanted[source].append(request)
    for source, requests in wanted.items():
        source.fill(requests)
