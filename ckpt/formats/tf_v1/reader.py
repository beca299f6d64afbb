"""TensorFlow's first checkpoint format: one table that holds the values, or a set of such files.

The empty key lists the file's tensors and slices. Every slice is under its slice key.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt.core.dtypes import DType
from ckpt.core.geometry import Box, Shape, whole
from ckpt.core.keys import decode_key
from ckpt.core.limits import MAX_HEADER_BYTES, MAX_KEY_BYTES, MAX_SLICES
from ckpt.core.parsing import parse_message
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.core.tiling import cover_fault
from ckpt.errors import DataLossError, Error, PathNotFoundError, UnimplementedError
from ckpt.formats.folders import V1_SHARD
from ckpt.formats.tf_v1.table import V1Table
from ckpt.formats.tf_v1.values import FIELDS, SliceElements, least_bytes
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.stream_reader import Elements, SequentialSource
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.dtype_codes import BY_CODE
from ckpt.tensorflow.protos import COMMON, define
from ckpt.tensorflow.slice_keys import box_of, decode_extents, decode_shape, slice_key

_VERSION = 1
_REPEATED_TAGS = b"\x0a\x12\x22"  # tensors and extents, sizes, slices
_messages = define(
    {
        **COMMON,
        "Tensor": {
            "name": (1, "bytes"),
            "shape": (2, "Shape"),
            "dtype": (3, "int32"),
            "slices": (4, "Slice[]"),
        },
        "Listing": {"tensors": (1, "Tensor[]"), "version": (2, "Version")},
        "FirstValue": {"listing": (1, "Listing")},
    }
)


class _Slice(NamedTuple):
    snapshot: VersionedFile
    table: V1Table
    key: bytes
    box: Box


@dataclass
class _Tensor:
    dtype: DType
    shape: Shape
    slices: list[_Slice] = field(default_factory=list)
    checked: bool = False

    def info(self) -> TensorInfo:
        boxes = tuple(each.box for each in self.slices)
        # Only the data tells how long strings are. This much is enough to batch them by.
        least = 0 if self.dtype.is_numeric else math.prod(self.shape)
        return TensorInfo(
            self.dtype, self.shape, () if boxes == (whole(self.shape),) else boxes, least
        )


def open_v1(file: VersionedFile, options: ReadOptions) -> Source:
    source = V1(file.location, verify=options.verify, salvage=options.salvage)
    file.close()
    return source


def v1_files(file: VersionedFile) -> list[Location]:
    return [each for each in _whole_set(file.location) if each != file.location]


class V1(SequentialSource):
    """`location` is the only file, or any file of a set."""

    def __init__(self, location: Location, *, verify: bool = True, salvage: bool = False) -> None:
        faults: list[DataLossError] = []
        self.about = SourceInfo(str(location), "v1", checksummed=verify, faults=faults)
        self._snapshots: list[VersionedFile] = []
        self._tensors: dict[str, _Tensor] = {}
        self._key_bytes = 0
        files = _whole_set(location)
        for file in files:
            try:
                self._add_file(file, verify, alone=len(files) == 1)
            except DataLossError as fault:
                if not salvage or len(files) == 1 or len(faults) > 100:
                    self.close()
                    raise
                faults.append(fault)
        self._infos = {key: self._tensors[key].info() for key in sorted(self._tensors)}

    def infos(self) -> Mapping[str, TensorInfo]:
        return self._infos

    def close(self) -> None:
        for snapshot in self._snapshots:
            snapshot.close()

    def check(self, keys: Sequence[str]) -> None:
        for key in keys:
            if (tensor := self._tensors[key]).checked:
                continue
            fault = cover_fault([each.box for each in tensor.slices], whole(tensor.shape))
            for _, table, stored_key, box in tensor.slices:
                if not table.may_hold(stored_key, math.prod(box.shape) * least_bytes(tensor.dtype)):
                    fault = f"{table.file.location} is too small to hold {box}"
            if fault:
                raise DataLossError(
                    f"{self.name}: cannot read {key!r} of shape {tensor.shape}: {fault}. "
                    "`ckpt convert --salvage` keeps the other tensors"
                )
            tensor.checked = True

    def begin(self, key: str, part: int) -> Elements:
        tensor = self._tensors[key]
        _, table, stored_key, box = tensor.slices[part]
        return SliceElements(table.cursor(stored_key), tensor.dtype, math.prod(box.shape))

    @contextmanager
    def reading(self, key: str, part: int) -> Iterator[None]:
        snapshot = self._tensors[key].slices[part].snapshot
        with snapshot.reading():
            try:
                yield
            except DataLossError as error:
                raise DataLossError(f"cannot read {key!r}: {error}") from None
            except Error:
                raise
            except ValueError as error:
                raise DataLossError(
                    f"{snapshot.location}: {key!r} is damaged: {error}. "
                    "`ckpt convert --salvage` keeps the other tensors"
                ) from None

    def _add_file(self, file: Location, verify: bool, alone: bool) -> None:
        try:
            snapshot = VersionedFile(file)
        except PathNotFoundError:
            if alone:
                raise
            raise DataLossError(
                f"{file} is missing; put it back, or keep what the other files of the set hold "
                "with `ckpt convert --salvage`"
            ) from None
        self._snapshots.append(snapshot)
        with snapshot.reading():
            table = V1Table(snapshot.file, verify)
            try:
                for message in _listing(table).tensors:
                    self._add_tensor(message, snapshot, table)
            except Error:
                raise
            except ValueError as error:
                raise DataLossError(
                    f"{file} is damaged: its list of tensors: {error}; copy it again"
                ) from None

    def _add_tensor(self, message: Any, snapshot: VersionedFile, table: V1Table) -> None:
        if len(message.name) > MAX_KEY_BYTES:
            raise ValueError(f"a key is over the limit of {MAX_KEY_BYTES} bytes")
        key, dtype = decode_key(message.name), BY_CODE.get(message.dtype)
        if dtype is None or dtype.name not in FIELDS:
            raise ValueError(f"{key!r} has the dtype {dtype or message.dtype}, which V1 lacks")
        try:
            shape = decode_shape(message.shape, dtype)
        except ValueError as error:
            raise ValueError(f"{key!r}: {error}") from None
        tensor = self._tensors.setdefault(key, _Tensor(dtype, shape))
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(f"{key!r} is both {dtype} {shape} and {tensor.dtype} {tensor.shape}")
        count = len(tensor.slices) + len(message.slices)
        self._key_bytes += len(message.slices) * len(message.name)
        if count > MAX_SLICES or self._key_bytes > MAX_HEADER_BYTES:
            raise ValueError(f"{key[:1000]!r} has more slices than ckpt's limit")
        for extents in map(decode_extents, message.slices):
            box = box_of(extents, shape)
            tensor.slices.append(_Slice(snapshot, table, slice_key(message.name, extents), box))


def _whole_set(file: Location) -> list[Location]:
    match = V1_SHARD.fullmatch(file.name)
    if not match or not (match[2] + match[3]).isdigit() or int(match[2]) >= int(match[3]):
        return [file]
    return [file.parent / f"{match[1]}-{n:05}-of-{match[3]}" for n in range(int(match[3]))]


def _listing(table: V1Table) -> Any:
    value = table.cursor(b"")
    if (size := value.stop - value.at) > MAX_HEADER_BYTES:
        raise ValueError(f"its {size} bytes are over the limit of {MAX_HEADER_BYTES}")
    first = parse_message(_messages.FirstValue, value.read(size), _REPEATED_TAGS)
    if size and not first.HasField("listing"):
        raise ValueError("the table holds something other than a checkpoint")
    version = first.listing.version
    if version.min_consumer > _VERSION or _VERSION in version.bad_consumers:
        raise UnimplementedError(f"{table.file.location} needs a later reader of the V1 format")
    return first.listing
