"""A GGUF model, in one file or split over several.

    "GGUF" | u32 version | u64 count of tensors | u64 count of settings
    each setting:  string name | u32 type | value
    each tensor:   string name | u32 rank | u64 sizes, the last axis first | u32 type | u64 offset
    padding | the tensors' bytes, from whose start the offsets count

A string is a u64 length and its bytes; a list is a u32 type, a u64 count and the values. The gguf
package maps a local file to read it, so it only decodes the quantized blocks.
"""

from __future__ import annotations

import json
import struct
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.dtypes import BY_NAME
from ckpt.core.geometry import Shape
from ckpt.core.limits import (
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    MAX_JSON_VALUES,
    MAX_NESTING,
    MAX_RANK,
    MAX_SHARDS,
)
from ckpt.core.source import Source
from ckpt.edits.dequantize import Blocks
from ckpt.errors import FailedPreconditionError, UnimplementedError
from ckpt.formats.common.cursor import Cursor
from ckpt.formats.common.shard_sets import examine_shards
from ckpt.formats.exported import FIRST_GGUF
from ckpt.formats.exported.listing import Listing, Stored, described, dtype_numbered
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.extents import Extent
from ckpt.storage.versioned_files import VersionedFile


class BlockType(NamedTuple):
    name: str
    values: int
    size: int


PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18),
    3: BlockType("Q4_1", 32, 20),
    6: BlockType("Q5_0", 32, 22),
    7: BlockType("Q5_1", 32, 24),
    8: BlockType("Q8_0", 32, 34),
    9: BlockType("Q8_1", 32, 40),
    10: BlockType("Q2_K", 256, 84),
    11: BlockType("Q3_K", 256, 110),
    12: BlockType("Q4_K", 256, 144),
    13: BlockType("Q5_K", 256, 176),
    14: BlockType("Q6_K", 256, 210),
    15: BlockType("Q8_K", 256, 292),
    16: BlockType("IQ2_XXS", 256, 66),
    17: BlockType("IQ2_XS", 256, 74),
    18: BlockType("IQ3_XXS", 256, 98),
    19: BlockType("IQ1_S", 256, 50),
    20: BlockType("IQ4_NL", 32, 18),
    21: BlockType("IQ3_S", 256, 110),
    22: BlockType("IQ2_S", 256, 82),
    23: BlockType("IQ4_XS", 256, 136),
    29: BlockType("IQ1_M", 256, 56),
    34: BlockType("TQ1_0", 256, 54),
    35: BlockType("TQ2_0", 256, 66),
    39: BlockType("MXFP4", 32, 17),
    40: BlockType("NVFP4", 64, 36),
    41: BlockType("Q1_0", 128, 18),
}

#: By a setting's type, its letter in `struct`.
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _LIST = 8, 9
_WHAT = "a GGUF model"
_READ_AHEAD = 256 << 10


class _Tensor(NamedTuple):
    name: str
    shape: Shape
    code: int
    offset: int


class _Header(NamedTuple):
    settings: dict[str, Any]
    tensors: list[_Tensor]
    data_start: int
    big_endian: bool


def open_gguf(file: VersionedFile, options: ReadOptions) -> Source:
    listing = Listing(file, "gguf", _WHAT, options)
    first = _read_header(file)

    def examine(part: VersionedFile) -> _Header:
        return first if part is file else _read_header(part)

    parts = dict.fromkeys([file.location, *_other_parts(file, first)], ())
    files, headers, faults = examine_shards(file, parts, examine, options)
    listing.faults |= {str(fault): fault for fault in faults}
    listing.metadata = {name: _as_text(value) for name, value in first.settings.items()}
    for number, header in enumerate(headers):
        for tensor in header.tensors:
            with listing.parsing(tensor.name):
                key = listing.add(tensor.name, _stored(tensor, number, header))
                if tensor.code in BLOCK_TYPES and options.dequantize:
                    listing.quantized[key] = _blocks(file, tensor.code, header.big_endian)
                elif tensor.code in BLOCK_TYPES:
                    listing.metadata[f"{key}/quantization"] = BLOCK_TYPES[tensor.code].name
    with listing.parsing():
        count = sum(len(header.tensors) for header in headers)
        if (
            len(parts) > 1
            and not faults
            and first.settings.get("split.tensors.count", count) != count
        ):
            raise ValueError(
                f"its parts have {count} tensors, which is not the count that it states"
            )
    return listing.source(files)


def gguf_files(file: VersionedFile) -> list[Location]:
    return _other_parts(file, _read_header(file))


def _other_parts(file: VersionedFile, header: _Header) -> list[Location]:
    """The first file of a split model stands for them all, as it does for llama.cpp."""
    count = header.settings.get("split.count")
    if type(count) is not int or count < 2 or header.settings.get("split.no"):
        return []
    name = FIRST_GGUF.fullmatch(file.location.name)
    if not name or int(name[3]) != count or count > MAX_SHARDS:
        raise FailedPreconditionError(
            f"{file.location} is the first of {count} parts, which are found by its name; "
            f"name it NAME-00001-of-{count:05}.gguf, beside the others"
        )
    return [file.location.parent / f"{name[1]}-{at:05}{name[2]}" for at in range(2, count + 1)]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _stored(tensor: _Tensor, file: int, header: _Header) -> Stored:
    """A quantized tensor is its bytes, in rows as the gguf package gives them."""
    offset, shape = header.data_start + tensor.offset, tensor.shape
    if offset >= 1 << 62:
        raise ValueError(f"its data cannot lie at offset {offset}")
    if block := BLOCK_TYPES.get(tensor.code):
        described(BY_NAME["float32"], shape)
        if not shape or shape[-1] % block.values:
            raise ValueError(f"its shape {shape} is not made of {block.name}'s blocks")
        info = described(BY_NAME["uint8"], (*shape[:-1], shape[-1] // block.values * block.size))
    elif tensor.code in PLAIN_TYPES:
        info = described(BY_NAME[PLAIN_TYPES[tensor.code]], shape)
    else:
        return described(dtype_numbered(tensor.code), shape), None
    return info, Extent(file, offset, info.nbytes, big_endian=header.big_endian)


def _blocks(file: VersionedFile, code: int, big_endian: bool) -> Blocks | str:
    try:
        import gguf
    except ImportError:
        raise FailedPreconditionError(
            f"{file.location}: dequantizing GGUF needs the gguf package; "
            "pip install 'ckpt-toolkit[gguf]'"
        ) from None
    block = BLOCK_TYPES[code]
    if big_endian:
        return "the gguf package cannot dequantize big-endian blocks"
    try:
        decode = partial(gguf.dequantize, qtype=gguf.GGMLQuantizationType(code))
        decode(np.zeros(block.size, np.uint8))
    except (ValueError, NotImplementedError):
        return f"the installed gguf package cannot dequantize {block.name}"
    return Blocks(block.values, block.size, decode)


def _read_header(file: VersionedFile) -> _Header:
    with file.parsing(_WHAT):
        return _Parser(file).header()


class _Parser:
    def __init__(self, file: VersionedFile) -> None:
        self._cursor, self._values = Cursor.of_file(file, _READ_AHEAD), 0
        magic, version = self._take(4), self._take(4)
        self._order = "<" if any(version[:2]) else ">"
        if magic != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if (number := struct.unpack(f"{self._order}I", version)[0]) not in (2, 3):
            raise UnimplementedError(
                f"{file.location} has version {number} of GGUF, and ckpt reads versions 2 and 3"
            )

    def header(self) -> _Header:
        tensor_count, setting_count = self._numbers("Q", 2)
        if max(tensor_count, setting_count) > MAX_ENTRIES:
            raise ValueError(f"it is over the limit of {MAX_ENTRIES} tensors or settings")
        settings = {self._text(): self._setting() for _ in range(setting_count)}
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = settings.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError("its alignment is not a power of two")
        end = self._cursor.at
        return _Header(settings, tensors, end + -end % alignment, self._order == ">")

    def _tensor(self) -> _Tensor:
        name, (rank,) = self._text("surrogateescape"), self._numbers("I", 1)
        if rank > MAX_RANK:
            raise ValueError(f"the rank of {name[:200]!r} is over the limit of {MAX_RANK}")
        shape = self._numbers("Q", rank)[::-1]
        return _Tensor(name, shape, *self._numbers("I", 1), *self._numbers("Q", 1))

    def _setting(self) -> Any:
        return self._list(self._numbers("I", 1)[0], 1, 0)[0]

    def _list(self, kind: int, count: int, depth: int) -> list[Any]:
        self._values += count
        if self._values > MAX_JSON_VALUES or depth > MAX_NESTING:
            raise ValueError(
                f"its settings are over the limit of {MAX_JSON_VALUES} values, "
                f"or nested over {MAX_NESTING} deep"
            )
        if kind in _NUMBERS:
            return list(self._numbers(_NUMBERS[kind], count))
        if kind == _STRING:
            return [self._text() for _ in range(count)]
        if kind != _LIST:
            at = self._cursor.at
            raise ValueError(f"a setting before offset {at} has the unknown type {kind}")
        heads = (struct.unpack(f"{self._order}IQ", self._take(12)) for _ in range(count))
        return [self._list(inner, length, depth + 1) for inner, length in heads]

    def _text(self, errors: str = "backslashreplace") -> str:
        return self._take(*self._numbers("Q", 1)).decode(errors=errors)

    def _numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        form = f"{self._order}{count}{letter}"
        return struct.unpack(form, self._take(struct.calcsize(form)))

    def _take(self, size: int) -> bytes:
        if self._cursor.at + size > MAX_HEADER_BYTES and size <= self._cursor.left:
            raise ValueError(f"it is over the limit of {MAX_HEADER_BYTES} bytes")
        return self._cursor.read(size)
