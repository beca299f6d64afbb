"""Passing over tensors as chunks that follow one another in C order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import runs
from ckpt.core.source import Chunk, Source, TensorInfo

#: Arithmetic goes this many elements at a time, so that its float64 temporaries stay in cache.
CACHE_ELEMENTS = 1 << 16

_CHUNK_BYTES = 8 << 20
_ALL_SOURCES_BYTES = 32 << 20

#: The same elements of one tensor from each of several sources, flat and borrowed.
ChunksInStep = tuple[Array, ...]


def in_step(
    sources: Sequence[Source], keys: Iterable[str]
) -> Iterator[tuple[str, Iterator[ChunksInStep]]]:
    """`stream` for sources whose tensors agree in shape, cut alike whatever their dtypes.

    Use up a tensor's chunks before taking the next: its checksums are checked at their end.
    """
    budget = min(_CHUNK_BYTES, _ALL_SOURCES_BYTES // len(sources))
    listings = [source.infos() for source in sources]
    batch: list[str] = []
    held = 0
    for key in keys:
        infos = [listing[key] for listing in listings]
        size = max(info.nbytes for info in infos)
        if held + size > budget:
            yield from _together(sources, batch)
            batch, held = [], 0
        if size <= budget or not all(info.dtype.is_numeric for info in infos):
            batch.append(key)
            held += size
            continue
        elements = budget // max(info.dtype.itemsize for info in infos)
        passes = zip(*(source.chunks(key, elements) for source in sources), strict=True)
        yield key, (each for chunks in passes for each in _small([array for _, array in chunks]))
    yield from _together(sources, batch)


def _together(
    sources: Sequence[Source], keys: list[str]
) -> Iterator[tuple[str, Iterator[ChunksInStep]]]:
    if keys:
        for key, *arrays in zip(keys, *(source.borrow(keys) for source in sources), strict=True):
            yield key, _small(arrays)


def _small(arrays: Sequence[Array]) -> Iterator[ChunksInStep]:
    flat = [array.reshape(-1) for array in arrays]
    for at in range(0, flat[0].size, CACHE_ELEMENTS):
        yield tuple(array[at : at + CACHE_ELEMENTS] for array in flat)


def recut(arrays: Iterable[Array], info: TensorInfo, max_elements: int) -> Iterator[Chunk]:
    """A tensor's elements, given in C order in arrays of any size, as `Source.chunks` cuts them."""
    remaining = iter(arrays)
    rest: Array = np.empty(0)
    for box in runs(info.shape, max_elements):
        size = math.prod(box.shape)
        if size and not rest.size:
            rest = next(remaining).reshape(-1)
        if 0 < size <= rest.size:
            yield box.start, rest[:size].reshape(box.shape)
            rest = rest[size:] if size < rest.size else np.empty(0)  # lets the array go
            continue
        chunk = np.empty(box.shape, info.dtype.dtype)
        empty = chunk.reshape(-1)
        while empty.size:
            if not rest.size:
                rest = next(remaining).reshape(-1)
            count = min(empty.size, rest.size)
            empty[:count] = rest[:count]
            empty, rest = empty[count:], rest[count:]
        yield box.start, chunk
    for _ in remaining:  # nothing is left but the checksum
        pass
