"""A zarr array as extents. It is a grid of zarr chunks, and those at its edges are full size.

    zarr 2  NAME/.zarray     NAME/0.1
    zarr 3  NAME/zarr.json   NAME/c/0/1

With zarr 3's `sharding_indexed` codec each value holds a grid of inner chunks, and an index:

    inner chunks | (offset (8) | size (8)) for each, all ones if absent | CRC-32C (4)
"""

from __future__ import annotations

import io
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from ckpt.core.crc32c import crc32c
from ckpt.core.dtypes import Array
from ckpt.core.geometry import Box, Shape
from ckpt.core.limits import MAX_FILL_BYTES, MAX_SLICES, MAX_TENSOR_BYTES
from ckpt.core.source import TensorInfo
from ckpt.formats.common import compression
from ckpt.formats.common.nested import StoredArray, described
from ckpt.formats.orbax.stores import NoteTrailing, Store, Value, part_of, read, read_json, size_of
from ckpt.fs.location import Location
from ckpt.storage.reading.extents import Decoded, Elements, Extent, StoredBytes, Streamed

_ABSENT = (1 << 64) - 1
#: How far from a file's end a chunk index is sought, and the most bytes checksummed in doing so.
_SOUGHT_BYTES, _SUMMED_BYTES = 1 << 20, 1 << 28
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


class _Compressor(msgspec.Struct):
    id: str


class _Zarr2(msgspec.Struct):
    shape: list[int]
    chunks: list[int]
    dtype: Any
    compressor: _Compressor | None = None
    fill_value: Any = None
    filters: list[Any] | None = None
    order: str = "C"
    dimension_separator: str = "."


class _Settings(msgspec.Struct):
    chunk_shape: list[int] = []
    separator: str = "/"
    endian: str = "little"
    codecs: list[_Named] = []
    index_codecs: list[_Named] = []
    index_location: str = "end"


class _Named(msgspec.Struct):
    name: str
    configuration: _Settings = msgspec.field(default_factory=_Settings)


class _Zarr3(msgspec.Struct):
    shape: list[int]
    data_type: Any
    chunk_grid: _Named
    chunk_key_encoding: _Named
    codecs: list[_Named]
    fill_value: Any = None


def as_model(parsed: object, model: Any) -> Any:
    """Raises ValueError."""
    try:
        return msgspec.convert(parsed, model)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None


@dataclass(frozen=True)
class _Layout:
    info: TensorInfo
    chunk: Shape
    name_of: Callable[[Shape], str]
    compressor: str | None
    fill: Any
    #: The shape of the inner chunks, if there are such.
    inner: Shape | None = None


@dataclass(frozen=True)
class Arrays:
    """The zarr arrays of one store. Its methods raise ValueError."""

    store: Store
    number_of: Callable[[Location], int]
    note_trailing: NoteTrailing
    verify: bool
    #: Whether the writer left out the zarr chunks that hold only the fill value.
    omits_fill: bool

    def has(self, name: str) -> bool:
        return any(self.store(f"{name}/{file}") is not None for file in (".zarray", "zarr.json"))

    def named(self, name: str) -> StoredArray:
        if (value := self.store(f"{name}/.zarray")) is not None:
            return self.of_zarr2(name, read_json(value, self.note_trailing))
        if (value := self.store(f"{name}/zarr.json")) is not None:
            return self._array(name, _zarr3(as_model(read_json(value, self.note_trailing), _Zarr3)))
        raise ValueError("its .zarray or zarr.json is missing")

    def of_zarr2(self, name: str, metadata: object) -> StoredArray:
        return self._array(name, _zarr2(as_model(metadata, _Zarr2)))

    def _array(self, name: str, layout: _Layout) -> StoredArray:
        info, inner = layout.info, layout.chunk if layout.inner is None else layout.inner
        if layout.compressor not in (None, *compression.BY_NAME):
            info = _refused(info, f"the compression {layout.compressor!r:.40}")
        if info.unreadable or not info.size:
            return StoredArray(info)
        fits = len(info.shape) == len(layout.chunk) == len(inner)
        if (
            not fits
            or min((1, *layout.chunk, *inner)) < 1
            or any(map(int.__mod__, layout.chunk, inner))
        ):
            raise ValueError(f"chunks of {layout.chunk} do not fit its shape {info.shape}")
        if math.prod(layout.chunk) * info.dtype.itemsize > MAX_TENSOR_BYTES:
            raise ValueError(f"its chunks of {layout.chunk} are too large for any array")
        if max(math.prod(_grid(shape, inner)) for shape in (info.shape, layout.chunk)) > MAX_SLICES:
            raise ValueError(f"it is over the limit of {MAX_SLICES} chunks")
        return StoredArray(info, partial(self._extents, name, layout))

    def _extents(self, name: str, layout: _Layout) -> list[Extent]:
        extents, filled = [], 0
        for cell, outer in _cells(Box((0,) * len(layout.chunk), layout.info.shape), layout.chunk):
            value = self.store(chunk_name := f"{name}/{layout.name_of(cell)}")
            for box, piece in _pieces(layout, outer, value, self.note_trailing):
                if piece is not None:
                    extents.append(self._extent(layout, box, piece))
                    continue
                if not self.omits_fill or layout.fill is None:
                    raise ValueError(f"its chunk {chunk_name!r} is missing")
                filled += math.prod(map(min, box.shape, layout.info.shape))
                if filled * layout.info.dtype.itemsize > MAX_FILL_BYTES:
                    raise ValueError(f"it claims over {MAX_FILL_BYTES} bytes that are not stored")
                extents.append(Extent(0, 0, 0, box, codec=Streamed(partial(_Fill, _fill(layout)))))
        return extents

    def _extent(self, layout: _Layout, box: Box, value: Value) -> Extent:
        itemsize = layout.info.dtype.itemsize
        size = math.prod(box.shape) * itemsize
        method = compression.BY_NAME.get(layout.compressor or "")
        if size > size_of(value) * (method.most_ratio if method else 1):
            raise ValueError(f"a chunk of {size_of(value)} bytes cannot hold its shape {box.shape}")
        checked = self.verify and method is not None and method.has_checksum

        def note_trailing() -> None:
            if isinstance(value, bytes):
                raise ValueError("a chunk has bytes after its end")
            self.note_trailing(value.file)

        if method is None and size_of(value) > size:
            note_trailing()
            value = part_of(value, 0, size)

        def begin(stored: StoredBytes) -> Elements:
            assert method is not None
            raw = io.BytesIO(value) if isinstance(value, bytes) else compression.Ahead(stored)
            return compression.Decompressed(
                method.open(raw), size, itemsize, checked, note_trailing
            )

        codec = Streamed(begin) if method else None
        own = None if box.shape == layout.info.shape else box
        if isinstance(value, bytes):
            return Extent(0, 0, 0, own, codec=codec or Decoded(lambda _: value))
        if value.offset + value.size > MAX_TENSOR_BYTES:
            raise ValueError(f"a chunk lies past the end of {value.file}")
        return Extent(self.number_of(value.file), value.offset, value.size, own, codec=codec)


def _zarr2(metadata: _Zarr2) -> _Layout:
    dtype = str(metadata.dtype)
    if dtype == "|b1":
        dtype = "bool"
    elif dtype[:1] in ("<", "|") and dtype[1:2] in _KINDS and dtype[2:].isdecimal():
        dtype = f"{_KINDS[dtype[1]]}{int(dtype[2:]) * 8}"
    info = described(dtype, metadata.shape)
    if metadata.filters or metadata.order != "C":
        info = _refused(info, "filters or Fortran order")
    return _Layout(
        info,
        tuple(metadata.chunks),
        lambda cell: metadata.dimension_separator.join(map(str, cell)) or "0",
        metadata.compressor.id if metadata.compressor else None,
        metadata.fill_value,
    )


def _zarr3(metadata: _Zarr3) -> _Layout:
    info = described(str(metadata.data_type), metadata.shape)
    codecs, inner, keys = metadata.codecs, None, metadata.chunk_key_encoding
    if [codec.name for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0].configuration
        codecs, inner = sharding.codecs, tuple(sharding.chunk_shape)
        index = sharding.index_codecs, sharding.index_location
        if index != ([_Named("bytes"), _Named("crc32c")], "end"):
            info = _refused(info, "an index of chunks that Orbax does not write")
    if codecs[:1] != [_Named("bytes")] or len(codecs) > 2:
        info = _refused(info, f"the codecs {[codec.name for codec in codecs]!r:.100}")
    if (metadata.chunk_grid.name, keys.name) != ("regular", "default"):
        info = _refused(info, "a grid of chunks that Orbax does not write")
    return _Layout(
        info,
        tuple(metadata.chunk_grid.configuration.chunk_shape),
        lambda cell: keys.configuration.separator.join(["c", *map(str, cell)]),
        codecs[1].name if len(codecs) > 1 else None,
        metadata.fill_value,
        inner,
    )


def _refused(info: TensorInfo, feature: str) -> TensorInfo:
    return replace(info, unreadable=f"ckpt cannot read a zarr array with {feature}")


def _grid(shape: Shape, chunk: Shape) -> Shape:
    return tuple(-(-size // step) for size, step in zip(shape, chunk, strict=True))


def _cells(within: Box, chunk: Shape) -> Iterator[tuple[Shape, Box]]:
    for cell in itertools.product(*map(range, _grid(within.shape, chunk))):
        start = (at + n * step for at, n, step in zip(within.start, cell, chunk, strict=True))
        yield cell, Box(tuple(start), chunk)


def _pieces(
    layout: _Layout, outer: Box, value: Value | None, note_trailing: NoteTrailing
) -> Iterator[tuple[Box, Value | None]]:
    """What one value holds of the array."""
    if value is None or layout.inner is None:
        yield outer, value
        return
    boxes = [box for _, box in _cells(outer, layout.inner)]
    size = 16 * len(boxes) + 4
    index = read(part_of(value, size_of(value) - size, size))
    if not _is_index(index):
        if isinstance(value, bytes) or not (index := _last_index(value, size)):
            raise ValueError(f"the index of its chunk {outer} does not match its checksum")
        note_trailing(value.file)
    for box, (offset, length) in zip(boxes, struct.iter_unpack("<QQ", index[:-4]), strict=True):
        if all(map(int.__lt__, box.start, layout.info.shape)):
            yield box, None if length == _ABSENT else part_of(value, offset, length)


def _is_index(data: bytes) -> bool:
    return crc32c(data[:-4]) == int.from_bytes(data[-4:], "little")


def _last_index(value: Value, size: int) -> bytes:
    """The index that other bytes follow, or b"". Nothing but its checksum shows where it lies."""
    length = min(size_of(value), size + min(_SOUGHT_BYTES, _SUMMED_BYTES // size))
    tail = read(part_of(value, size_of(value) - length, length))
    candidates = (tail[at : at + size] for at in reversed(range(length - size)))
    return next(filter(_is_index, candidates), b"")


def _fill(layout: _Layout) -> Array:
    """JSON has a pair for a complex number, and text for NaN and the infinities."""
    fill = layout.fill
    try:
        if isinstance(fill, list):
            fill = complex(*map(float, fill))
        return np.array(float(fill) if isinstance(fill, str) else fill, layout.info.dtype.dtype)
    except (TypeError, OverflowError):
        raise ValueError(f"its fill value {layout.fill!r:.40} does not fit its dtype") from None


class _Fill(Elements):
    """A zarr chunk that is not stored."""

    def __init__(self, value: Array, stored: StoredBytes) -> None:
        self._value = value

    def read_into(self, out: Array) -> None:
        out[...] = self._value

    def skip(self, count: int) -> None:
        """All elements are alike."""
