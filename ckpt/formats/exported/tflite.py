"""A TensorFlow Lite model's constant tensors. The numbers are slots in a FlatBuffer's tables.

Model { 2: [SubGraph { 0: [Tensor] }], 4: [Buffer { 0: bytes, or 1: offset, 2: size }] }
Tensor { 0: shape, 1: dtype, 2: buffer, 3: name, 4: Quantization, 6: sparsity, 10: external }
Quantization { 2: scales, 3: zero points, 4: the kind of details, 5: details, 6: axis }
details of blocks { 0: the tensor of scales, 1: that of zero points or -1, 2: block size }
"""

from __future__ import annotations

import itertools
import math
from functools import partial

import numpy as np

from ckpt.core.dtypes import BY_NAME, STRING, Array, object_array
from ckpt.core.geometry import Shape
from ckpt.core.limits import MAX_EXPANSION, MAX_RANK, MAX_REPEATED_BYTES
from ckpt.core.source import Source, TensorInfo
from ckpt.edits.dequantize import Linear
from ckpt.errors import ResourceExhaustedError
from ckpt.formats.common.packed_bits import packed_extent, packed_size
from ckpt.formats.exported.flatbuffer import Table
from ckpt.formats.exported.listing import Listing, Stored, described, dtype_numbered, unreadable
from ckpt.formats.exported.tflite_sparse import sparse
from ckpt.storage.options import ReadOptions
from ckpt.storage.pages import Pages
from ckpt.storage.reading.extents import Decoded, Extent
from ckpt.storage.versioned_files import VersionedFile

#: A resource and a variant have no stored form.
_NAMES = (
    "float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 "
    "- - uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2"
)
_DTYPES = {code: BY_NAME[name] for code, name in enumerate(_NAMES.split()) if name != "-"}
_BLOCKWISE = 2


def open_tflite(file: VersionedFile, options: ReadOptions) -> Source:
    listing = Listing(file, "tflite", "a TensorFlow Lite model", options)
    with listing.parsing():
        pruned = _Walk(Pages.of_file(file), listing).pruned_bytes
        if pruned > (most := MAX_REPEATED_BYTES + MAX_EXPANSION * file.size):
            raise ResourceExhaustedError(
                f"{file.location}: its sparse tensors stand for {pruned} bytes, which is over the "
                f"limit of {most}"
            )
    return listing.source()


class _Walk:
    def __init__(self, pages: Pages, listing: Listing) -> None:
        self._pages, self._listing = pages, listing
        model = Table(pages, 0)
        self._buffers = model.pointers(4)
        #: Subgraphs list again the tensors that they share.
        self._keys: dict[tuple[str, int, int, TensorInfo], str] = {}
        #: The size of the sparse tensors once they are dense.
        self.pruned_bytes = 0
        self._quantized: list[tuple[str, Table, dict[int, str]]] = []
        if not (subgraphs := model.pointers(2)):
            raise ValueError("it has no graph")
        count = 0
        for pointer in subgraphs:
            tensors = range(0)
            with listing.parsing():
                tensors = Table(pages, pointer).pointers(0)
            if (count := count + len(tensors)) > pages.size // 4:
                raise ValueError("it lists more tensors than it has room for")
            self._subgraph(tensors)
        # Last, so that the model's own tensors keep their names.
        for key, quantization, neighbours in self._quantized:
            with listing.parsing(key):
                how = listing.quantized[key] = self._quantization(key, quantization, neighbours)
                listing.parameters.update([] if isinstance(how, str) else how.inputs)

    def _subgraph(self, tensors: range) -> None:
        keys: dict[int, str] = {}
        for number, pointer in enumerate(tensors):
            with self._listing.parsing():
                tensor = Table(self._pages, pointer)
                name = tensor.text(3) or f"tensor_{number}"
                with self._listing.parsing(name):
                    if stored := self._stored(tensor):
                        keys[number] = self._add(name, tensor, stored, keys)

    def _add(self, name: str, tensor: Table, stored: Stored, neighbours: dict[int, str]) -> str:
        sparsity = tensor.table(6)
        identity = name, tensor.number(2, "I"), sparsity.start if sparsity else 0, stored[0]
        if identity not in self._keys or stored[1] is None:
            self.pruned_bytes += stored[0].nbytes if sparsity else 0
            quantization = tensor.table(4) if stored[0].dtype.kind == "int" else None
            is_quantized = quantization and (
                quantization.vector(2)[1] or quantization.number(4, "B")
            )
            key = self._keys[identity] = self._listing.add(name, stored)
            if quantization and is_quantized:
                self._listing.quantized[key] = "its parameters are damaged"  # until they are read
                self._quantized.append((key, quantization, neighbours))
        return self._keys[identity]

    def _stored(self, tensor: Table) -> Stored | None:
        """None for an activation, which has no values."""
        start, size = self._buffer(tensor.number(2, "I"))
        is_external, sparsity = tensor.number(10, "I") != 0, tensor.table(6)
        if not (size or is_external or sparsity):
            return None
        code = tensor.number(1, "b")
        dtype = _DTYPES.get(code) or dtype_numbered(code)
        info = described(dtype, tensor.integers(0, MAX_RANK + 1), size)
        if info.unreadable:
            return info, None
        if is_external:
            return unreadable(info, "it is stored outside this file")
        if sparsity:
            return sparse(info, sparsity, start, size)
        if dtype is STRING and size >= 4 * (info.size + 2):
            return info, Extent(0, start, size, codec=Decoded(partial(_strings, info.shape)))
        if size != packed_size(dtype, info.size):
            raise ValueError(f"{dtype} {info.shape} cannot take {size} bytes")
        return info, packed_extent(dtype, 0, start, size)

    def _buffer(self, number: int) -> tuple[int, int]:
        if not number and not self._buffers:
            return 0, 0
        if number >= len(self._buffers):
            raise ValueError(f"there is no buffer {number}")
        buffer = Table(self._pages, self._buffers[number])
        # A FlatBuffer ends at 2 GB, so a large model has its data after it. 1 means "not yet".
        if (offset := buffer.number(1, "Q")) > 1:
            if offset + (size := buffer.number(2, "Q")) >= 1 << 62:
                raise ValueError(f"its data cannot lie at offset {offset}")
            return offset, size
        return buffer.vector(0)

    def _quantization(
        self, key: str, quantization: Table, neighbours: dict[int, str]
    ) -> Linear | str:
        shape = self._listing.infos[key].shape
        if kind := quantization.number(4, "B"):
            details = quantization.table(5) if kind == _BLOCKWISE else None
            how = self._in_blocks(shape, details, neighbours) if details else None
            return how or "ckpt does not know its kind of quantization"
        (scales, count), (zeros, zero_count) = quantization.vector(2), quantization.vector(3)
        grid = [1] * len(shape)
        if count > 1:
            # Converters have given a bias the axis of its kernel.
            axis = quantization.number(6, "i") if len(shape) > 1 else 0
            if not 0 <= axis < len(shape) or shape[axis] != count:
                raise ValueError(f"its {count} scales do not fit its shape {shape}")
            grid[axis] = count
        if zero_count not in (0, 1, count):
            raise ValueError(f"it has {count} scales, but {zero_count} zero points")
        scale = self._parameter(f"{key}/scale", "float32", tuple(grid), scales, count)
        zero_point = None
        if zero_count:
            zero_point = self._parameter(
                f"{key}/zero_point", "int64", tuple(grid), zeros, zero_count
            )
        block = tuple(
            1 if blocks > 1 else max(1, size) for size, blocks in zip(shape, grid, strict=True)
        )
        return Linear(scale, zero_point, block)

    def _parameter(self, name: str, dtype: str, grid: Shape, start: int, count: int) -> str:
        """In a shape that broadcasts against its tensor. One stored value may stand for all."""
        info = TensorInfo(BY_NAME[dtype], grid if math.prod(grid) > 1 else ())
        strides = (0,) * len(grid) if count < info.size else None
        extent = Extent(0, start, count * info.dtype.itemsize, strides=strides)
        return self._listing.add(name, (info, extent))

    def _in_blocks(self, shape: Shape, details: Table, neighbours: dict[int, str]) -> Linear | None:
        scale, zero_point = (neighbours.get(details.number(slot, "i")) for slot in (0, 1))
        length, lacks_zeros = details.number(2, "i"), details.number(1, "i") < 0
        if not scale or not (zero_point or lacks_zeros) or length < 1 or not shape:
            return None
        how = Linear(scale, zero_point, (*[1] * (len(shape) - 1), length))
        inputs = [self._listing.infos[key] for key in how.inputs]
        count = math.prod(how.grid(shape))
        fits = all(each.size == count and each.dtype.kind in ("int", "float") for each in inputs)
        return how if fits and not details.vector(3)[1] else None  # or its blocks span more axes


def _strings(shape: Shape, data: bytes) -> Array:
    """i32 count | i32 offset of each string, and of their end | their bytes"""
    count, *ends = np.frombuffer(data, "<i4", math.prod(shape) + 2).tolist()
    if count != len(ends) - 1 or ends != sorted(ends) or not 0 <= ends[0] <= ends[-1] <= len(data):
        raise ValueError("the offsets of its strings do not fit it")
    return object_array([data[start:stop] for start, stop in itertools.pairwise(ends)], shape)
