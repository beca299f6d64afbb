"""Quantized tensors as the floats that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ckpt.core.computing.casts import as_type, cast_into
from ckpt.core.computing.engine import Block, Kernel, in_boxes, over_rows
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
from ckpt.core.source import Chunk, Request, Source, TensorInfo, require_readable
from ckpt.edits.elementwise import Elementwise
from ckpt.edits.names.rekey import without

FLOAT32 = BY_NAME["float32"]

_STEP = 1 << 22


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

    def kernel(self, source: Source, key: str, region: Region) -> Kernel:
        grid, blocks = self.grid(source.infos()[key].shape), self._blocks_of(region)
        scales, *zero_points = (self._parameter(source, each, grid, blocks) for each in self.inputs)

        def decode(block: Block, out: Array) -> None:
            for box, codes, results in in_boxes(block.at, shape_of(region), block.values[0], out):
                part = _part(region, box)
                values = results if out.dtype == np.float32 else np.empty(box.shape, np.float32)
                cast_into(codes, values)
                for each in zero_points:
                    values -= self._spread(each, blocks, part)
                values *= self._spread(scales, blocks, part)
                if values is not results:
                    cast_into(values, results)

        return decode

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
        return values

    def _spread(self, values: Array, blocks: Region, region: Region) -> Array:
        """From a value for each of the blocks, one for each element in a shape that broadcasts."""
        own = self._blocks_of(region)
        values = values[index_of(shifted(own, tuple(-axis.start for axis in blocks)))]
        values = as_type(np.asarray(values), np.float32)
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
        values = np.empty((*stored.shape[:-1], (stop - first) * self.block_values), np.float32)

        def decode(rows: Box) -> None:
            index = index_of(region_of(rows))
            values[index] = self.decode(stored[index])

        over_rows(values.shape, decode)
        return values[..., columns.start - skipped : columns.stop - skipped : columns.step]


Quantization = Linear | Blocks


def at_least_float32(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= FLOAT32.itemsize else FLOAT32


def dequantized(
    source: Source, quantized: Mapping[str, Quantization], parameters: Collection[str]
) -> Source:
    """The source with floats for its quantized tensors, less the `parameters` that served them."""
    return without(_Dequantized(source, quantized), parameters)


class _Dequantized(Elementwise):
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

    def kernel(self, key: str, region: Region) -> Kernel:
        how = self._quantized[key]
        assert isinstance(how, Linear)
        require_readable(self.inner, how.inputs)
        return how.kernel(self.inner, key, region)

    def fill_changed(self, requests: Sequence[Request]) -> None:
        linear = []
        for key, region, out in requests:
            if isinstance(how := self._quantized[key], Linear):
                linear.append(Request(key, region, out))
            elif out.size:
                for start, values in how.chunks(self.inner, key, region, _STEP):
                    out[index_of(region_of(Box(start, values.shape)))] = values
        super().fill_changed(linear)

    def chunks_of_changed(self, key: str, max_elements: int) -> Iterator[Chunk]:
        how, info = self._quantized[key], self.changed[key]
        if isinstance(how, Blocks) and info.size:
            return how.chunks(self.inner, key, whole_region(info.shape), max_elements)
        return super().chunks_of_changed(key, max_elements)


def _part(region: Region, box: Box) -> Region:
    return tuple(axis[at : at + size] for axis, at, size in zip(region, *box, strict=True))


def _read(source: Source, key: str, region: Region) -> Array:
    request = source.allocate(key, region)
    source.fill([request])
    return request.out
