"""Quantized tensors as the floats that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME, Array, DType
from ckpt.core.geometry import (
    Box,
    Region,
    Shape,
    index_of,
    region_of,
    runs,
    shape_of,
    shifted,
    whole_region,
)
from ckpt.core.source import Chunk, Request, Source, TensorInfo, cut, require_readable
from ckpt.edits.names.rekey import without
from ckpt.edits.view import Edited
from ckpt.threads import cores, for_each

FLOAT32 = BY_NAME["float32"]

_STEP = 1 << 22
#: A thread computes this many values at a time, which stay in its cache.
_PIECE = 1 << 17


@dataclass(frozen=True)
class Linear:
    """(stored - zero point) * scale, where both are tensors with a value for each block."""

    scale: str
    zero_point: str | None
    #: A block's length on each axis. Those at the edges may be shorter.
    block: Shape
    dtype: DType = FLOAT32
    #: Whether the scales are E8M0 floats that are stored as plain bytes.
    exponents: bool = False

    def grid(self, shape: Shape) -> Shape:
        """The count of blocks along each axis."""
        return tuple(-(-size // length) for size, length in zip(shape, self.block, strict=True))

    @property
    def inputs(self) -> list[str]:
        return [self.scale] if self.zero_point is None else [self.scale, self.zero_point]

    def info(self, stored: TensorInfo) -> TensorInfo:
        return TensorInfo(self.dtype, stored.shape)

    def chunks(self, source: Source, key: str, region: Region, most: int) -> Iterator[Chunk]:
        """The region's floats, cut as `Source.chunks` cuts a tensor."""
        shape = source.infos()[key].shape
        stored = (
            source.chunks(key, most)
            if shape_of(region) == shape
            else (
                (run.start, _read(source, key, _part(region, run)))
                for run in runs(shape_of(region), most)
            )
        )
        for start, codes in stored:
            part = _part(region, Box(start, codes.shape))
            yield start, self._decoded(source, self.grid(shape), part, codes)

    def _decoded(self, source: Source, grid: Shape, region: Region, codes: Array) -> Array:
        out, blocks = np.empty(codes.shape, self.dtype.dtype), self._blocks_of(region)
        scales, *zero_points = (self._parameter(source, key, grid, blocks) for key in self.inputs)

        def decode(piece: Box) -> None:
            index, part = index_of(region_of(piece)), _part(region, piece)
            values = _widened(codes[index])
            with np.errstate(all="ignore"):
                for each in zero_points:
                    values -= self._spread(each, blocks, part)
                values *= self._spread(scales, blocks, part)
                out[index] = values

        for_each(decode, list(runs(codes.shape, _PIECE)), cores())
        return out

    def _blocks_of(self, region: Region) -> Region:
        pairs = zip(region, self.block, strict=True)
        return tuple(range(axis[0] // length, axis[-1] // length + 1) for axis, length in pairs)

    def _parameter(self, source: Source, key: str, grid: Shape, blocks: Region) -> Array:
        if source.infos()[key].shape == grid:
            values = _read(source, key, blocks)
        else:  # a value for each channel, so there are few
            values = source.borrow([key])[0].reshape(grid)[index_of(blocks)]
        if self.exponents and key == self.scale:
            values = values.view(BY_NAME["float8_e8m0fnu"].dtype)
        return _widened(values)

    def _spread(self, values: Array, blocks: Region, region: Region) -> Array:
        """From a value for each of the blocks, one for each element in a shape that broadcasts."""
        own = self._blocks_of(region)
        values = values[index_of(shifted(own, tuple(-axis.start for axis in blocks)))]
        for number in reversed(range(len(region))):
            if len(own[number]) > 1:
                axis = region[number]
                picked = np.arange(axis.start, axis.stop, axis.step) // self.block[number]
                values = values.take(picked - own[number].start, number)
        return values


@dataclass(frozen=True)
class Blocks:
    """Bytes in which each run of so many along the last axis codes so many floats."""

    block_values: int
    block_bytes: int
    #: From rows of whole blocks to rows of floats.
    decode: Callable[[Array], Array]

    @property
    def inputs(self) -> list[str]:
        return []

    def info(self, stored: TensorInfo) -> TensorInfo:
        *rows, size = stored.shape
        return TensorInfo(FLOAT32, (*rows, size // self.block_bytes * self.block_values))

    def chunks(self, source: Source, key: str, region: Region, most: int) -> Iterator[Chunk]:
        for run in runs(shape_of(region), most):
            yield run.start, self._values(source, key, _part(region, run))

    def _values(self, source: Source, key: str, region: Region) -> Array:
        *rows, columns = region
        first, stop = columns[0] // self.block_values, columns[-1] // self.block_values + 1
        stored = _read(
            source, key, (*rows, range(first * self.block_bytes, stop * self.block_bytes))
        )
        skipped = first * self.block_values
        with np.errstate(all="ignore"):
            values = self.decode(stored)
        return values[..., columns.start - skipped : columns.stop - skipped : columns.step]


Quantization = Linear | Blocks


def at_least_float32(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= FLOAT32.itemsize else FLOAT32


def dequantized(
    source: Source, quantized: Mapping[str, Quantization], parameters: Collection[str]
) -> Source:
    """The source with floats for its quantized tensors, less the `parameters` that served them."""
    return without(_Dequantized(source, quantized), parameters)


class _Dequantized(Edited):
    def __init__(self, inner: Source, quantized: Mapping[str, Quantization]) -> None:
        infos = inner.infos()
        super().__init__(inner, {key: how.info(infos[key]) for key, how in quantized.items()})
        self._quantized = quantized

    def unrounded(self) -> Source:
        linear = {key: how for key, how in self._quantized.items() if isinstance(how, Linear)}
        wider = {
            key: replace(how, dtype=at_least_float32(how.dtype)) for key, how in linear.items()
        }
        return _Dequantized(self.inner, {**self._quantized, **wider})

    def check(self, keys: Sequence[str]) -> None:
        inputs = [
            each for key in keys if key in self.changed for each in self._quantized[key].inputs
        ]
        self.inner.check([*keys, *inputs])

    def fill_changed(self, requests: Sequence[Request]) -> None:
        for key, region, out in requests:
            for start, values in self._chunks(key, region, _STEP):
                out[index_of(region_of(Box(start, values.shape)))] = values

    def chunks_of_changed(self, key: str, max_elements: int) -> Iterator[Chunk]:
        return self._chunks(key, whole_region(self.changed[key].shape), max_elements)

    def _chunks(self, key: str, region: Region, most: int) -> Iterator[Chunk]:
        how = self._quantized[key]
        require_readable(self.inner, how.inputs)
        if not all(region):
            return cut(self.allocate(key, region).out, most)
        return how.chunks(self.inner, key, region, most)


def _part(region: Region, box: Box) -> Region:
    return tuple(axis[at : at + size] for axis, at, size in zip(region, *box, strict=True))


def _widened(stored: Array) -> Array:
    """A new array of float32. A table converts small floats four times as fast as NumPy does."""
    if stored.itemsize == 1 and stored.dtype.kind not in "iu" and stored.ndim:
        return _table(stored.dtype).take(stored.view(np.uint8), mode="wrap")
    return stored.astype(np.float32)


@cache
def _table(dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def _read(source: Source, key: str, region: Region) -> Array:
    request = source.allocate(key, region)
    source.fill([request])
    return request.out
