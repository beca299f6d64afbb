"""The start of a safetensors file.

    u64 size | JSON, padded with spaces | the tensors' bytes, end to end

    {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, "__metadata__": {"a": "b"}}

The notes' `crcs` are little-endian CRC-32Cs in hex: that of the JSON, and then one for each block
of each tensor, in the order of the data. Another tool may copy the notes into a file with other
values, even under an equal header. But it writes the JSON anew, and so drops the two spaces that
ckpt puts after "__metadata__". Only with those do the `crcs` count. Damage does not remove them
unseen, since no flipped bit or zero byte in `_OWN_START` leaves a valid header.

Each shard's notes name the CRC of the header before it, which covers the CRCs of that shard's
data. So the shards of two saves do not fit together, and equal values still give equal bytes.

The `safetensors` library maps local files and writes from whole arrays, so this is coded here.
"""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from ckpt.core.dtypes import BY_NAME, Array, DType, unknown_dtype
from ckpt.core.geometry import Shape
from ckpt.core.limits import MAX_TENSOR_BYTES
from ckpt.core.parsing import dump_json, json_fault, parse_json
from ckpt.core.source import TensorInfo, shape_fault
from ckpt.errors import DataLossError, ResourceExhaustedError
from ckpt.formats.common.notes import BEFORE_CRCS, BLANK_CRC, Notes, sealed
from ckpt.formats.common.packed_bits import NARROW, packed_size
from ckpt.fs.location import Location
from ckpt.storage.bad_downloads import HEAD_BYTES, what_is
from ckpt.storage.block_sums import pack_crcs
from ckpt.storage.ranges import Read
from ckpt.storage.reading.checksums import MISMATCH
from ckpt.storage.versioned_files import VersionedFile

METADATA = "__metadata__"
NOTES = "__ckpt__"  # within the metadata
MAX_HEADER_BYTES = 100_000_000  # the library's limit

_PLAIN_START = b'{"__metadata__":{'
_OWN_START = b'{"__metadata__"  :{'
_CRCS_AT = len(_OWN_START) + len(f'"{NOTES}":{json.dumps(BEFORE_CRCS)[:-1]}')
_FOLLOWS = rb"\"follows\":\""

CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
    "float4_e2m1fn": "F4",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: BY_NAME[name] for name, code in CODES.items()}


_Offset = Annotated[int, msgspec.Meta(ge=0, le=MAX_TENSOR_BYTES)]


class _Entry(msgspec.Struct, gc=False):
    """Parsed and checked by msgspec: with `json`, that takes half of a load of small tensors."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[_Offset, _Offset]


class Header(NamedTuple):
    """A file's tensors in columns, in the order of their data, since there may be millions."""

    keys: list[str]
    infos: list[TensorInfo]
    #: Each tensor's (offset in the file, size).
    places: Array
    #: With the file's own metadata folded in.
    notes: Notes
    #: Each tensor's packed block checksums. None unless they are this file's, and were asked for.
    crcs: list[bytes] | None
    #: Bytes after the last tensor, which the library refuses.
    trailing: int = 0
    #: The CRC of the header in hex, if that is the very one that ckpt wrote, and was verified.
    seal: str = ""


def code_of(dtype: DType) -> str | None:
    return CODES.get(dtype.name.removeprefix("q"))


def stored_size(info: TensorInfo) -> int:
    return packed_size(info.dtype, info.size) if info.dtype.name in NARROW else info.nbytes


def ends_inside_a_byte(info: TensorInfo) -> bool:
    """The format allows no tensor that ends inside a byte."""
    return info.dtype.name in NARROW and info.size * NARROW[info.dtype.name] % 8 > 0


def encode_header(
    tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str], notes: Notes
) -> bytes:
    """If the notes have a block size, the header has room for checksums: see `with_crcs`."""
    if notes.block_bytes:
        blocks = sum(-(-stored_size(info) // notes.block_bytes) for info in tensors.values())
        notes = replace(notes, crcs=BLANK_CRC * (1 + blocks))
    if notes and not metadata:  # some loaders take no metadata as this, but refuse any without it
        notes, metadata = replace(notes, adds_format=True), {"format": "pt"}
    metadata = {NOTES: notes.encode(), **metadata} if notes else dict(metadata)
    fields: dict[str, Any] = {METADATA: metadata} if metadata else {}
    end = 0
    for name, info in tensors.items():
        span = [end, end := end + stored_size(info)]
        shape = list(map(int, info.shape))
        fields[name] = {"dtype": code_of(info.dtype), "shape": shape, "data_offsets": span}
    text = dump_json(fields, "the safetensors header").encode()
    if notes.crcs:
        text = _OWN_START + text.removeprefix(_PLAIN_START)
    text += b" " * (-len(text) % 8)
    if fault := _size_fault(len(text)):
        raise ResourceExhaustedError(
            f"cannot write the safetensors header: {fault}; "
            "shorten the metadata, or split it with max_shard_size"
        )
    return len(text).to_bytes(8, "little") + text


def with_crcs(header: bytes, crcs: Sequence[int]) -> bytes:
    """The header with its checksums filled in, which leaves its size as it is."""
    text, digits = header[8:], pack_crcs([0, *crcs]).hex().encode()
    return header[:8] + sealed(text[:_CRCS_AT] + digits + text[_CRCS_AT + len(digits) :], _CRCS_AT)


def following(header: bytes, before: bytes) -> bytes:
    """A shard's header with the CRC of the finished header before it, in place of the blank."""
    if not before.startswith(_OWN_START, 8):
        return header
    seal = before[8 + _CRCS_AT : 8 + _CRCS_AT + len(BLANK_CRC)]
    return header.replace(_FOLLOWS + BLANK_CRC.encode(), _FOLLOWS + seal, 1)


def _size_fault(size: int) -> str | None:
    if size > MAX_HEADER_BYTES:
        return f"{size} bytes of JSON are over the limit of {MAX_HEADER_BYTES}"
    return None


def read_header(file: VersionedFile, verify: bool) -> Header:
    with file.parsing("a safetensors file"):
        if impostor := what_is(file.head[:HEAD_BYTES]):
            raise DataLossError(f"{file.location} is {impostor}")
        return parse_header(file.head, file.file.read, file.size, file.location, verify)


def parse_header(head: bytes, read: Read, size: int, where: Location, verify: bool) -> Header:
    """`head` is the first bytes, at least 8 of them. Raises ValueError."""
    start = 8 + int.from_bytes(head[:8], "little")
    if start > size:
        raise ValueError(f"its header takes {start} bytes, but the file has {size}")
    if fault := _size_fault(start - 8):
        raise ValueError(fault)
    rest = read(len(head), start - len(head)) if start > len(head) else b""
    text = head[8:start] + rest
    is_sealed = verify and text.startswith(_OWN_START)
    if is_sealed and sealed(text, _CRCS_AT) != text:
        raise ValueError(f"its header {MISMATCH} (verify=False reads it as it is)")
    fields = _split(text)
    notes = _notes_in(parse_json(bytes(fields.pop(METADATA, b"{}"))) or {}, where)
    names = list(fields)
    infos, places = _describe(fields)
    order = np.lexsort(places[::-1])
    if (np.diff(order) < 0).any():
        names, infos = ([each[at] for at in order.tolist()] for each in (names, infos))
    places = places[:, order]
    ends = np.concatenate([[0], places.sum(axis=0)])
    for at in np.flatnonzero(places[0] != ends[:-1])[:1]:
        raise ValueError(
            f"{names[at]!r} starts at {places[0, at]}, and the tensor before ends at {ends[at]}"
        )
    # A file that is too short still lists, so that the tensors before the cut can be read.
    trailing = max(0, size - start - int(ends[-1]))
    keys = _keys(names, notes)
    if notes.dtypes:
        infos = list(map(_as_noted, infos, map(notes.dtypes.get, keys)))
    crcs, seal = None, ""
    if is_sealed:
        crcs, seal = _crcs_of_each(notes, places[1]), notes.crcs[: len(BLANK_CRC)]
    elif verify and notes.checksums:
        crcs = [bytes.fromhex(notes.checksums.get(key, "")) for key in keys]
    return Header(keys, infos, places.T + np.array([start, 0]), notes, crcs, trailing, seal)


def _crcs_of_each(notes: Notes, sizes: Array) -> list[bytes]:
    packed = bytes.fromhex(notes.crcs)
    ends = 4 * np.cumsum([1, *(-(-sizes // (notes.block_bytes or 1))).tolist()])
    if ends[-1] != len(packed):
        raise ValueError("its checksums do not fit its tensors")
    return [packed[first:last] for first, last in itertools.pairwise(ends.tolist())]


def _split(text: bytes) -> dict[str, msgspec.Raw]:
    """The header's fields, each still as JSON."""
    if fault := json_fault(text):
        raise ValueError(fault)
    try:
        return msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        # msgspec refuses metadata with a lone surrogate, which ckpt has written.
        fields = parse_json(text.decode())
    if not isinstance(fields, dict):
        raise ValueError("its header is not a JSON object")
    return {name: msgspec.Raw(json.dumps(value).encode()) for name, value in fields.items()}


def _describe(fields: Mapping[str, msgspec.Raw]) -> tuple[list[TensorInfo], Array]:
    """Each tensor's info; and in two rows, their offsets and their sizes."""
    decode = msgspec.json.Decoder(_Entry).decode
    info_of = cache(_info)  # tensors that are alike share one
    infos, firsts, sizes = [], [], []
    for name, text in fields.items():
        try:
            entry = decode(text)
            first, last = entry.data_offsets
            infos.append(info_of(entry.dtype, entry.shape, last - first))
        except msgspec.DecodeError:
            raise ValueError(f"{name!r} lacks a proper dtype, shape or data_offsets") from None
        except ValueError as fault:
            raise ValueError(f"{name!r}: {fault}") from None
        firsts.append(first)
        sizes.append(last - first)
    return infos, np.array([firsts, sizes], np.int64)


def _info(code: str, shape: Shape, size: int) -> TensorInfo:
    dtype = _DTYPES.get(code) or unknown_dtype(code[:40])
    if fault := shape_fault(shape, dtype):
        raise ValueError(fault)
    if not dtype.is_numeric and (meant := _code_before_flip(code, shape, size)):
        raise ValueError(f"its dtype {code!r} is {meant} with a flipped bit")
    why = None if dtype.is_numeric else f"it has the dtype {dtype.name!r}, which ckpt lacks"
    info = TensorInfo(dtype, shape, (), size, why)
    if stored_size(info) != size or ends_inside_a_byte(info) or size < 0:
        raise ValueError(f"{dtype} {shape} cannot take {size} bytes")
    return info


def _code_before_flip(code: str, shape: Shape, size: int) -> str | None:
    """Tells a damaged dtype from one of a later library: a known one is a bit away, and fits."""
    number = int.from_bytes(code.encode(errors="replace"), "big")
    for known, dtype in _DTYPES.items():
        flips = (number ^ int.from_bytes(known.encode(), "big")).bit_count()
        if flips == 1 and stored_size(TensorInfo(dtype, shape)) == size:
            return known
    return None


def _as_noted(info: TensorInfo, noted: str | None) -> TensorInfo:
    """A quantized tensor is stored as plain integers."""
    is_quantized = noted == f"q{info.dtype}" and not info.unreadable
    return TensorInfo(BY_NAME[f"q{info.dtype}"], info.shape) if is_quantized else info


def _keys(names: list[str], notes: Notes) -> list[str]:
    if not notes.keys:
        return names
    keys = [notes.keys.get(name, name) for name in names]
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"two tensors are named {twice[0]!r}")
    return keys


def _notes_in(metadata: Any, where: Location) -> Notes:
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError("its metadata does not map text to text")
    notes = Notes.decode(metadata.pop(NOTES), where) if NOTES in metadata else Notes()
    if notes.adds_format and metadata.get("format") == "pt":
        del metadata["format"]
    notes.metadata = metadata | notes.metadata
    return notes


def shard_owner(file: Location) -> str | None:
    """The name of the checkpoint that ckpt wrote this shard for, if it did."""
    with closing(VersionedFile(file)) as opened:
        return read_header(opened, verify=False).notes.shard_of
