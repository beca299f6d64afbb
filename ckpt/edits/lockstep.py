"""Passing over tensors as chunks that follow one another in C order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from ckpt.core.dtypes import Array
from ckpt.core.geometry import runs
from ckpt.core.source import Chunk, TensorInfo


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
