"""The start of a safetensors file.

    u64 size | JSON, padded with spaces | the tensors' bytes, end to end

    {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, "__metadata__": {"a": "b"}}

The `safetensors` library maps local files and writes from whole arrays, so this is coded here.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from functools import cache
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.dtypes import BY_NAME, Array, DType, unknown_dtype
from ckpt.core.limits import MAX_TENSOR_BYTES
from ckpt.core.parsing import _json_fault, dump_json, malformed_as
from ckpt.core.source import TensorInfo, shape_fault
from ckpt.errors import DataLossError, ResourceExhaustedError
from ckpt.formats.notes import Notes
from ckpt.formats.shard_sets import encode_shard_list as encode_shard_list
from ckpt.formats.shard_sets import read_shard_list as read_shard_list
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
    """Its tensors in columns, in the order of their data, since there may be millions."""

    keys: list[str]
    infos: list[TensorInfo]
    #: Each tensor's (offset in the file, size).
    places: Array
    #: With the file's own metadata folded in.
    notes: Notes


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


def read_header(file: VersionedFile) -> Header:
    def damaged(cause: ValueError) -> DataLossError:
        return DataLossError(
            f"{file.location} is a damaged safetensors file: {str(cause)[:300]}; "
            "copy or download it again"
        )

    with file.reading(), malformed_as(damaged):
        if impostor := what_is(file.head[:HEAD_BYTES]):
            raise DataLossError(f"{file.location} is {impostor}")
        return _parse(file, file.head)


def _parse(file: VersionedFile, head: bytes) -> Header:
    start = 8 + int.from_bytes(head[:8], "little")
    if start > file.size:
        raise ValueError(f"its header takes {start} bytes, but the file has {file.size}")
    if fault := _size_fault(start - 8):
        raise ValueError(fault)
    rest = file.file.read(len(head), start - len(head)) if start > len(head) else b""
    fields = _parse_flat((head[8:start] + rest).decode())
    if not isinstance(fields, dict):
        raise ValueError("its header is not a JSON object")
    notes = _notes_in(fields.pop(METADATA, None) or {}, file.location)
    names, entries = list(fields), list(fields.values())
    if (spans := _spans(entries)) is None:
        name = next(name for name in names if _spans([fields[name]]) is None)
        raise ValueError(f"{name!r} lacks a proper dtype, shape or data_offsets")

    order = np.lexsort(spans[::-1])
    if (np.diff(order) < 0).any():
        names, entries = ([each[at] for at in order.tolist()] for each in (names, entries))
    firsts, lasts = spans[:, order]
    ends = np.concatenate([[0], lasts])
    for at in np.flatnonzero(firsts != ends[:-1])[:1]:
        raise ValueError(
            f"{names[at]!r} starts at {firsts[at]}, and the tensor before ends at {ends[at]}"
        )
    keys = _keys(names, notes)
    infos = _infos(keys, entries, (lasts - firsts).tolist(), notes)
    # A file that is too short still lists, so that the tensors before the cut can be read.
    if start + ends[-1] < file.size:
        raise ValueError(f"its tensors end at {start + ends[-1]}, but it has {file.size} bytes")
    return Header(keys, infos, np.column_stack([start + firsts, lasts - firsts]), notes)


def _parse_flat(text: str) -> Any:
    """`parse_json`, with each entry as one tuple: (first, last, dtype, *shape).

    If each kept its dict and two lists, the garbage collector would take as long as the parser.
    """
    if fault := _json_fault(text):
        raise ValueError(fault)
    try:
        return json.loads(text, object_hook=_flattened)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def _flattened(fields: dict[str, Any]) -> object:
    try:
        code, shape, (first, last) = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        return fields
    return (first, last, code, *shape) if type(code) is str and type(shape) is list else fields


def _spans(entries: list[Any]) -> Array | None:
    """The rows of the entries' first and last offsets, or None if any entry is not proper."""
    if set(map(type, entries)) - {tuple}:
        return None
    kinds = list(map(type, chain.from_iterable(entries)))
    if kinds.count(int) + len(entries) != len(kinds):  # all but the dtypes
        return None
    try:
        spans = np.array([np.fromiter(map(itemgetter(at), entries), np.int64) for at in (0, 1)])
    except OverflowError:
        return None
    return spans if ((spans[0] <= spans[1]) & (spans[1] <= MAX_TENSOR_BYTES)).all() else None


def _keys(names: list[str], notes: Notes) -> list[str]:
    if not notes.keys:
        return names
    keys = [notes.keys.get(name, name) for name in names]
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"two tensors are named {twice[0]!r}")
    return keys


def _infos(keys: list[str], entries: list[Any], sizes: list[int], notes: Notes) -> list[TensorInfo]:
    """Tensors that are alike share one, which is checked once."""
    forms = map(itemgetter(slice(2, None)), entries)
    infos: list[TensorInfo] = []
    try:
        infos.extend(map(cache(_info), forms, sizes, map(notes.dtypes.get, keys)))
    except ValueError as fault:
        raise ValueError(f"{keys[len(infos)]!r}: {fault}") from None
    return infos


def _info(form: tuple[Any, ...], size: int, noted: str | None) -> TensorInfo:
    dtype, shape = _DTYPES.get(form[0]) or unknown_dtype(form[0][:40]), form[1:]
    if fault := shape_fault(shape, dtype):
        raise ValueError(fault)
    if not dtype.is_numeric:
        return TensorInfo(
            dtype, shape, (), size, f"it has the dtype {dtype.name!r}, which ckpt lacks"
        )
    info = TensorInfo(BY_NAME[noted] if noted == f"q{dtype}" else dtype, shape)
    if info.nbytes != size:
        raise ValueError(f"{info.dtype} {shape} cannot take {size} bytes")
    return info


def _notes_in(metadata: Any, where: Location) -> Notes:
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError("its metadata does not map text to text")
    notes = Notes.decode(metadata.pop(NOTES), where) if NOTES in metadata else Notes()
    notes.metadata = metadata | notes.metadata
    return notes


def shard_owner(file: Location) -> str | None:
    """The name of the checkpoint that ckpt wrote this shard for, if it did."""
    with closing(VersionedFile(file)) as opened:
        return read_header(opened).notes.shard_of
