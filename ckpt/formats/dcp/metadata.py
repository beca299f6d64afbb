"""A folder's `.metadata`: the pickle of an object with these attributes.

state_dict_metadata    {name: properties (dtype, ...), size, chunks [offsets, sizes]},
                       with none of these for a value that is no tensor
storage_data           {(fqn, offset): relative_path, offset, length, transform_descriptors}
planner_data           {name: the keys and positions that lead to it}, or None
mcore_data             Megatron's only: {name: {its true shape}}
"""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt.core.geometry import Box, Shape
from ckpt.core.limits import MAX_ENTRIES, MAX_INDEX_BYTES, MAX_NESTING, MAX_RANK, MAX_SLICES
from ckpt.core.parsing import malformed_as
from ckpt.core.source import TensorInfo
from ckpt.errors import DataLossError, Error, UnimplementedError
from ckpt.formats.dcp import RANK_METADATA
from ckpt.formats.dcp.megatron import TRUE_SHAPE, Stretch, stretches
from ckpt.formats.torch.storages import are_counts, described
from ckpt.formats.torch.unpickle import Unsupported, unpickle
from ckpt.formats.torch.values import dtype_name
from ckpt.fs.location import Location
from ckpt.storage.inner_names import file_inside
from ckpt.storage.versioned_files import VersionedFile

ZSTD = "stream.zstd/1"
_MOST_EXPANSION = 1 << 15  # of zstd
#: More than the zip around one plain tensor takes.
_ZIP_BYTES = 2048


class Piece(NamedTuple):
    """Where one `torch.save` file lies. With safetensors, it has that file's offset instead."""

    file: int
    offset: int
    length: int
    transforms: tuple[str, ...]
    #: Where a box lies in a chunk that Megatron has flattened.
    stretch: Stretch | None = None


@dataclass(eq=False)
class Entry:
    name: str
    route: tuple[str | int, ...]
    #: None for a value that is no tensor. Its one piece has no box.
    info: TensorInfo | None
    pieces: dict[Box | None, Piece] = field(default_factory=dict)
    #: Whether it is a tensor whose one piece has to be looked into, to know what that holds.
    is_pickled: bool = False

    @property
    def is_value(self) -> bool:
        return self.info is None or self.is_pickled

    @property
    def piece(self) -> Piece:
        return next(iter(self.pieces.values()))


class Metadata:
    def __init__(self, folder: Location) -> None:
        self.entries: dict[str, Entry] = {}
        self.files: list[Location] = []
        self.other_manifests: list[Location] = []
        self._folder, self._numbers, self._room = folder, dict[str, int](), MAX_ENTRIES
        self._key_bytes = 0

    def add(self, file: VersionedFile) -> None:
        def explain(cause: ValueError) -> Error:
            if isinstance(cause, Unsupported):
                return UnimplementedError(f"{file.location} cannot be read: {cause}")
            return DataLossError(
                f"{file.location} is damaged or cut short: {cause}. The data files cannot be "
                "read without it; copy it again"
            )

        with file.reading(), malformed_as(explain):
            if file.size > MAX_INDEX_BYTES:
                raise Unsupported(f"it is over the limit of {MAX_INDEX_BYTES} bytes")
            root, _ = unpickle(file.file.read(0, file.size))
            try:
                self._add(root.state)
            except (TypeError, LookupError, AttributeError) as error:
                raise ValueError(f"it lacks a part ({str(error)[:100]})") from None

    def _add(self, fields: dict[str, Any]) -> None:
        pieces = {}
        for index, piece in fields["storage_data"].items():
            name, start = index.state["fqn"], index.state.get("offset")
            pieces[_text(name), start and _size(start)] = piece.state
        records, routes = fields["state_dict_metadata"], fields.get("planner_data")
        routes = routes if type(routes) is dict else {}
        # The routes are in the order of the saved dict, and the records in that of the ranks.
        for name in filter(records.__contains__, routes | records):
            record = records[name]
            is_tensor = not record.name.endswith("BytesStorageMetadata")
            info = _info(record.state) if is_tensor else None
            route = routes.get(name, (name,))
            true = info and _true_info(info, (fields.get("mcore_data") or {}).get(name))
            entry = self.entries.setdefault(_text(name), Entry(name, self._route(route), true))
            if entry.info != true:
                raise ValueError(f"the ranks disagree about the dtype or shape of {name!r}")
            for box in self._boxes(record.state["chunks"], info) if info else [None]:
                if (piece := pieces.get((name, box and box.start))) is None:
                    raise ValueError(f"it does not say where {name!r} lies")
                piece = self._piece(piece)
                if info and true and box and true.shape != info.shape:
                    for part, stretch in stretches(box, info.shape, true.shape):
                        entry.pieces[part] = piece._replace(stretch=stretch)
                else:
                    piece = entry.pieces.setdefault(box, piece)
                if info == true and info and box and _may_be_subclass(piece, box, info):
                    entry.is_pickled = True
                elif info and box and not _can_hold(piece, box, info):
                    raise ValueError(f"{piece.length} bytes cannot hold {box} of {name!r}")

    def _route(self, route: Any) -> tuple[str | int, ...]:
        if len(route) >= MAX_NESTING:
            raise Unsupported(f"it is nested over the limit of {MAX_NESTING} deep")
        names = [step for step in route if type(step) is str]
        positions = [step for step in route if type(step) is not str]
        if type(route[0]) is not str or not are_counts(positions):
            raise ValueError("a value's place is not a list of names and positions")
        self._key_bytes += sum(map(len, names))
        if self._key_bytes > MAX_INDEX_BYTES:
            raise Unsupported(f"its keys are over the limit of {MAX_INDEX_BYTES} bytes in all")
        return tuple(route)

    def _boxes(self, chunks: list[Any], info: TensorInfo) -> list[Box]:
        """The chunks' boxes, without the empty ones of ranks that held nothing of the tensor."""
        self._room -= len(chunks)
        if len(chunks) > MAX_SLICES or self._room < 0:
            raise Unsupported(f"it is over the limit of {MAX_ENTRIES} chunks, or {MAX_SLICES} each")
        boxes = [Box(_size(each.state["offsets"]), _size(each.state["sizes"])) for each in chunks]
        boxes = [box for box in boxes if all(box.shape)]
        for box in boxes:
            if box.shape == info.shape and not any(box.start) and len(box.start) == len(box.shape):
                continue
            axes = zip(box.start, box.shape, info.shape, strict=True)
            if any(start + size > whole for start, size, whole in axes):
                raise ValueError(f"the chunk {box} lies outside the shape {info.shape}")
        return boxes

    def _piece(self, fields: dict[str, Any]) -> Piece:
        name, offset, length = _text(fields["relative_path"]), fields["offset"], fields["length"]
        if not are_counts((offset, length)) or offset + length >= 1 << 62:
            raise ValueError("a chunk has no place in its file")
        if name not in self._numbers:
            self.files.append(file_inside(self._folder, name))
            self._numbers[name] = len(self._numbers)
        transforms = tuple(map(_text, (fields.get("transform_descriptors") or ())[:8]))
        return Piece(self._numbers[name], offset, length, transforms)


def read_metadata(manifest: VersionedFile) -> Metadata:
    folder = manifest.location.parent
    metadata = Metadata(folder)
    metadata.add(manifest)
    if RANK_METADATA.fullmatch(manifest.location.name):
        for name in sorted(filter(RANK_METADATA.fullmatch, folder.children())):
            if name != manifest.location.name:
                metadata.other_manifests.append(folder / name)
                with closing(VersionedFile(folder / name)) as file:
                    metadata.add(file)
    return metadata


def dcp_files(manifest: VersionedFile) -> list[Location]:
    metadata = read_metadata(manifest)
    return [*metadata.files, *metadata.other_manifests]


def _may_be_subclass(piece: Piece, box: Box, info: TensorInfo) -> bool:
    """DCP lists a quantized tensor as the plain one that it stands for. Only its size tells."""
    if box.shape != info.shape or piece.transforms or info.unreadable:
        return False
    return not 0 <= piece.length - info.nbytes <= _ZIP_BYTES


def _can_hold(piece: Piece, box: Box, info: TensorInfo) -> bool:
    most = piece.length * (_MOST_EXPANSION if piece.transforms else 1)
    return math.prod(box.shape) * info.dtype.itemsize <= most


def _info(fields: dict[str, Any]) -> TensorInfo:
    return described(dtype_name(fields["properties"].state[0]), _size(fields["size"]))


def _true_info(stored: TensorInfo, noted: Any) -> TensorInfo:
    shape = (noted or {}).get(TRUE_SHAPE)
    return stored if shape is None else described(stored.dtype.name, _size(shape))


def _size(record: Any) -> Shape:
    """The shape in a pickled `torch.Size`."""
    sizes = record if type(record) in (tuple, list) else record.args[0]
    if len(sizes) > MAX_RANK or not are_counts(sizes):
        raise ValueError(f"a size is not a list of at most {MAX_RANK} whole numbers")
    return tuple(sizes)


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError("a name is not text")
    return value
