"""The start of a safetensors file, and the JSON file that lists a set of them.

    u64 size | JSON, padded with spaces | the tensors' bytes, end to end

    {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, "__metadata__": {"a": "b"}}

The `safetensors` library maps local files and writes from whole arrays, so this is coded here.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from ckpt.core.dtypes import BY_NAME, DType
from ckpt.core.parsing import dump_json, parse_json
from ckpt.core.source import TensorInfo, shape_fault
from ckpt.errors import DataLossError, Error, ResourceExhaustedError, UnimplementedError
from ckpt.formats.notes import Notes
from ckpt.fs.location import Location
from ckpt.storage.impostors import HEAD_BYTES, what_is
from ckpt.storage.versioned_files import VersionedFile

METADATA = "__metadata__"
NOTES = "__ckpt__"  # within the metadata
MAX_HEADER_BYTES = 100_000_000  # the library's limit

CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: BY_NAME[name] for name, code in CODES.items()}


class Header(NamedTuple):
    #: Each tensor with its offset in the file, in the order of their data.
    tensors: dict[str, tuple[TensorInfo, int]]
    #: With the file's own metadata folded in.
    notes: Notes
    #: The tensors of a dtype that ckpt lacks.
    unreadable: dict[str, Error]


def code_of(dtype: DType) -> str | None:
    return CODES.get(dtype.name.removeprefix("q"))


def encode_header(tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> bytes:
    fields: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, info in tensors.items():
        span = [end, end := end + info.nbytes]
        shape = list(map(int, info.shape))
        fields[name] = {"dtype": code_of(info.dtype), "shape": shape, "data_offsets": span}
    text = dump_json(fields, "the safetensors header").encode()
    text += b" " * (-len(text) % 8)
    if fault := _size_fault(len(text)):
        raise ResourceExhaustedError(
            f"cannot write the safetensors header: {fault}; "
            "shorten the metadata, or split it with max_shard_size"
        )
    return len(text).to_bytes(8, "little") + text


def _size_fault(size: int) -> str | None:
    if size > MAX_HEADER_BYTES:
        return f"{size} bytes of JSON are over the limit of {MAX_HEADER_BYTES}"
    return None


def read_header(snapshot: VersionedFile) -> Header:
    with snapshot.reading():
        head = snapshot.head
        if impostor := what_is(head[:HEAD_BYTES]):
            raise DataLossError(f"{snapshot.location} is {impostor}")
        try:
            return _parse(snapshot, head)
        except Error:
            raise
        except ValueError as error:
            raise DataLossError(
                f"{snapshot.location} is a damaged safetensors file: {str(error)[:300]}; "
                "copy or download it again"
            ) from None


def _parse(snapshot: VersionedFile, head: bytes) -> Header:
    start = 8 + int.from_bytes(head[:8], "little")
    if start > snapshot.size:
        raise ValueError(f"its header takes {start} bytes, but the file has {snapshot.size}")
    if fault := _size_fault(start - 8):
        raise ValueError(fault)
    rest = snapshot.file.read(len(head), start - len(head)) if start > len(head) else b""
    fields = parse_json((head[8:start] + rest).decode())
    if not isinstance(fields, dict):
        raise ValueError("its header is not a JSON object")
    header = Header({}, _notes_in(fields.pop(METADATA, None) or {}, snapshot.location), {})

    end = 0
    for first, last, name, code, shape in sorted(map(_entry, fields.items())):
        if first != end:
            raise ValueError(f"{name!r} starts at {first}, and the tensor before ends at {end}")
        end, key = last, header.notes.keys.get(name, name)
        if key in header.tensors:
            raise ValueError(f"two tensors are named {key!r}")
        if (dtype := _DTYPES.get(code)) is None:
            header.unreadable[key] = UnimplementedError(
                f"{snapshot.location}: {key!r} has the dtype {code[:40]!r}, which ckpt lacks; "
                "`ckpt convert --salvage` keeps the other tensors"
            )
            continue
        if header.notes.dtypes.get(key) == f"q{dtype}":
            dtype = BY_NAME[f"q{dtype}"]
        if fault := shape_fault(shape, dtype):
            raise ValueError(f"{name!r}: {fault}")
        if math.prod(shape) * dtype.itemsize != last - first:
            raise ValueError(f"{name!r}, {dtype} {shape}, cannot take {last - first} bytes")
        header.tensors[key] = TensorInfo(dtype, shape), start + first
    # A file that is too short still lists, so that the tensors before the cut can be read.
    if start + end < snapshot.size:
        raise ValueError(f"its tensors end at {start + end}, but it has {snapshot.size} bytes")
    return header


def _entry(field: tuple[str, Any]) -> tuple[int, int, str, str, tuple[int, ...]]:
    match field:
        case name, {"dtype": str(code), "shape": [*shape], "data_offsets": [first, last]} if (
            all(type(number) is int for number in (first, last, *shape)) and first <= last
        ):
            return first, last, name, code, tuple(shape)
    raise ValueError(f"{field[0]!r} lacks a proper dtype, shape or data_offsets")


def _notes_in(metadata: Any, where: Location) -> Notes:
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError("its metadata does not map text to text")
    notes = Notes.decode(metadata.pop(NOTES), where) if NOTES in metadata else Notes()
    notes.metadata = metadata | notes.metadata
    return notes


def shard_owner(file: Location) -> str | None:
    """The name of the checkpoint that ckpt wrote this shard for, if it did."""
    with closing(VersionedFile(file)) as snapshot:
        return read_header(snapshot).notes.shard_of


def encode_shard_list(files: Mapping[str, str], total_size: int) -> bytes:
    fields = {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(files.items()))}
    return json.dumps(fields, indent=2).encode() + b"\n"


def read_shard_list(snapshot: VersionedFile) -> dict[str, str]:
    """The file of each tensor, relative to the list's folder and inside it."""
    fault = _size_fault(snapshot.size)
    with snapshot.reading():
        data = b"" if fault else snapshot.file.read(0, snapshot.size)
    try:
        if fault:
            raise ValueError(fault)
        match parse_json(data):
            case {"weight_map": dict(files)} if all(isinstance(v, str) for v in files.values()):
                pass
            case _:
                raise ValueError('it has no "weight_map" from tensors to file names')
        for name in set(files.values()):
            parts = name.encode().replace(b"\\", b"/").split(b"/")
            if not parts[0] or b":" in parts[0][1:2] or b".." in parts or "\0" in name:
                raise ValueError(f"{name[:200]!r} is not a file in its folder")
    except ValueError as error:
        raise DataLossError(
            f"{snapshot.location} is not a usable list of shards: {error}; fetch it again"
        ) from None
    return files
