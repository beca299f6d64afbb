"""TensorFlow's first checkpoint format: one table that holds the values, or a set of such files.

The empty key lists the file's tensors and slices. Every slice is under its slice key.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from ckpt.core.dtypes import DType
from ckpt.core.geometry import Box, Shape, whole, whole_region
from ckpt.core.keys import decode_key
from ckpt.core.limits import MAX_HEADER_BYTES, MAX_KEY_BYTES, MAX_SLICES
from ckpt.core.parsing import malformed_as, parse_message
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.errors import DataLossError, UnimplementedError
from ckpt.formats.common.shard_sets import examine_shards
from ckpt.formats.tf_v1 import V1_SHARD
from ckpt.formats.tf_v1.table import V1Table
from ckpt.formats.tf_v1.values import FIELDS, SliceElements, least_bytes
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.extent_reader import ExtentSource
from ckpt.storage.reading.extents import Elements, Extent, StoredBytes, Streamed
from ckpt.storage.versioned_files import FileSet, VersionedFile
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
    file: int
    table: V1Table
    key: bytes
    box: Box


@dataclass
class _Tensor:
    dtype: DType
    shape: Shape
    slices: list[_Slice] = field(default_factory=list)

    def info(self) -> TensorInfo:
        boxes = tuple(each.box for each in self.slices)
        # Only the data tells how long strings are. This much is enough to batch them by.
        least = 0 if self.dtype.is_numeric else math.prod(self.shape)
        return TensorInfo(
            self.dtype, self.shape, () if boxes == (whole(self.shape),) else boxes, least
        )

    def extents(self) -> list[Extent]:
        """Each is the table's block that has the slice."""
        return [
            Extent(
                file,
                *table.place_of(key),
                box,
                codec=Streamed(partial(_begin, table, key, self.dtype, box)),
            )
            for file, table, key, box in self.slices
        ]


def _begin(table: V1Table, key: bytes, dtype: DType, box: Box, block: StoredBytes) -> Elements:
    return SliceElements(table.cursor(key, block.read), dtype, math.prod(box.shape))


def open_v1(file: VersionedFile, options: ReadOptions) -> Source:
    """`file` is the only one, or any of a set."""

    def examine(shard: VersionedFile) -> tuple[V1Table, Any]:
        with shard.reading(), malformed_as(partial(_bad_listing, shard.location)):
            table = V1Table(shard.file, options.verify)
            return table, _listing(table)

    shards = dict.fromkeys(_whole_set(file.location), ())
    options = replace(options, salvage=options.salvage and len(shards) > 1)
    files, listings, faults = examine_shards(file, shards, examine, options)
    catalog = _Catalog()
    for number, (table, listing) in enumerate(listings):
        try:
            with malformed_as(partial(_bad_listing, table.file.location)):
                for message in listing.tensors:
                    catalog.add(message, number, table)
        except DataLossError as fault:
            if not options.salvage:
                raise
            faults.append(fault)
    about = SourceInfo(str(file.location), "v1", checksummed=options.verify, faults=faults)
    return _V1(about, files, catalog.tensors)


def v1_files(file: VersionedFile) -> list[Location]:
    return [each for each in _whole_set(file.location) if each != file.location]


class _V1(ExtentSource):
    def __init__(self, about: SourceInfo, files: FileSet, tensors: Mapping[str, _Tensor]) -> None:
        infos = {key: tensors[key].info() for key in sorted(tensors)}
        super().__init__(about, files, infos, {key: tensors[key].extents() for key in infos})
        self._tensors = tensors

    def check(self, keys: Sequence[str]) -> None:
        """A block may be compressed, so its size gives only a bound on what it holds."""
        for key in keys:
            tensor = self._tensors[key]
            self.check_cover(key, whole_region(tensor.shape))
            for _, table, stored_key, box in tensor.slices:
                if not table.may_hold(stored_key, math.prod(box.shape) * least_bytes(tensor.dtype)):
                    raise DataLossError(
                        f"{self.name}: cannot read {key!r} of shape {tensor.shape}: "
                        f"{table.file.location} is too small to hold {box}. "
                        "`ckpt convert --salvage` keeps the other tensors"
                    )


class _Catalog:
    """The tensors of all the files of a set."""

    def __init__(self) -> None:
        self.tensors: dict[str, _Tensor] = {}
        self._key_bytes = 0

    def add(self, message: Any, file: int, table: V1Table) -> None:
        if len(message.name) > MAX_KEY_BYTES:
            raise ValueError(f"a key is over the limit of {MAX_KEY_BYTES} bytes")
        key, dtype = decode_key(message.name), BY_CODE.get(message.dtype)
        if dtype is None or dtype.name not in FIELDS:
            raise ValueError(f"{key!r} has the dtype {dtype or message.dtype}, which V1 lacks")
        try:
            shape = decode_shape(message.shape, dtype)
        except ValueError as error:
            raise ValueError(f"{key!r}: {error}") from None
        tensor = self.tensors.setdefault(key, _Tensor(dtype, shape))
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(f"{key!r} is both {dtype} {shape} and {tensor.dtype} {tensor.shape}")
        count = len(tensor.slices) + len(message.slices)
        self._key_bytes += len(message.slices) * len(message.name)
        if count > MAX_SLICES or self._key_bytes > MAX_HEADER_BYTES:
            raise ValueError(f"{key[:1000]!r} has more slices than ckpt's limit")
        for extents in map(decode_extents, message.slices):
            box = box_of(extents, shape)
            tensor.slices.append(_Slice(file, table, slice_key(message.name, extents), box))


def _bad_listing(file: Location, cause: ValueError) -> DataLossError:
    return DataLossError(f"{file} is damaged: its list of tensors: {cause}; copy it again")


def _whole_set(file: Location) -> list[Location]:
    match = V1_SHARD.fullmatch(file.name)
    if not match or not (match[2] + match[3]).isdigit() or int(match[2]) >= int(match[3]):
        return [file]
    return [file.parent / f"{match[1]}-{n:05}-of-{match[3]}" for n in range(int(match[3]))]


def _listing(table: V1Table) -> Any:
    start, _ = table.place_of(b"")
    value = table.cursor(b"", lambda at, size: table.fetch(start + at, size))
    if (size := value.stop - value.at) > MAX_HEADER_BYTES:
        raise ValueError(f"its {size} bytes are over the limit of {MAX_HEADER_BYTES}")
    first = parse_message(_messages.FirstValue, value.read(size), _REPEATED_TAGS)
    if size and not first.HasField("listing"):
        raise ValueError("the table holds something other than a checkpoint")
    version = first.listing.version
    if version.min_consumer > _VERSION or _VERSION in version.bad_consumers:
        raise UnimplementedError(f"{table.file.location} needs a later reader of the V1 format")
    return first.listing
