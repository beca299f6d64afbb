"""Fixing a source's values as they are now, so that training can go on changing the originals."""

from __future__ import annotations

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import index_of, region_of, runs, whole_region
from ckpt.core.source import Source
from ckpt.core.threads import for_each
from ckpt.errors import ResourceExhaustedError
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.tensor import SlicedTensor, Tensor, Value

_CHUNK_BYTES = 8 << 20
_SMALL_BYTES = 64 << 10  # copied sooner than it is handed to a thread
_THREADS = 4  # most of a copy's time goes on faulting new pages in, which threads share well


def capture(source: Source) -> Source:
    """Copy, in place, whatever the caller could change. Variables and open files need no copy."""
    for inner in source.inputs:
        capture(inner)
    if isinstance(source, InMemory):
        copier = _Copier()
        try:
            for key, value in source.values.items():
                if key not in source.snapshots:
                    source.values[key] = copier.value(value)
        except MemoryError:
            raise ResourceExhaustedError(
                f"no memory to copy {key!r} for a background save; a blocking save needs no copy"
            ) from None
        copier.finish()
    return source


class _Copier:
    """Hands out copies at once, and fills the large ones in `finish`."""

    def __init__(self) -> None:
        self._chunks: list[tuple[Array, Array]] = []

    def value(self, value: Value) -> Value:
        if isinstance(value, SlicedTensor):
            return SlicedTensor(value.info, [self._array(array) for array in value.arrays])
        if isinstance(value, Tensor):  # on a device: bringing it over is the copy
            return value.borrow(whole_region(value.info.shape))
        return self._array(value)

    def _array(self, array: Array) -> Array:
        if array.nbytes < _SMALL_BYTES or array.dtype.hasobject:
            return array.copy("K")
        copy = np.empty_like(array)  # in the same layout: transposing is left to the write
        if array.nbytes <= _CHUNK_BYTES:
            self._chunks.append((copy, array))
            return copy
        axes = np.argsort(copy.strides, kind="stable")[::-1]
        new, old = copy.transpose(axes), array.transpose(axes)
        for box in runs(new.shape, _CHUNK_BYTES // array.itemsize):
            index = index_of(region_of(box))
            self._chunks.append((new[index], old[index]))
        return copy

    def finish(self) -> None:
        large = sum(new.nbytes for new, _ in self._chunks) > _CHUNK_BYTES
        for_each(lambda chunk: np.copyto(*chunk), self._chunks, _THREADS if large else 1)
