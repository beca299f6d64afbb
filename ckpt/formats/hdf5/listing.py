"""What an HDF5 file holds, found without leaving the file or reading a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5t, h5z

from ckpt.core.dtypes import unknown_dtype
from ckpt.core.geometry import Shape
from ckpt.core.keys import decode_key, natural_order, printable
from ckpt.core.limits import MAX_NESTING
from ckpt.core.source import TensorInfo, shape_fault
from ckpt.errors import DataLossError, ResourceExhaustedError
from ckpt.formats.hdf5 import dtype_codes, fletcher32
from ckpt.formats.hdf5.attributes import is_carried
from ckpt.formats.hdf5.names import MANIFEST, MANIFEST_CRC, RootNotes

#: Groups may be linked from many places, so a small file can have any number of paths.
_MAX_EXTRA_PATHS = 200_000
_MAX_SOFT_LINKS = 16  # for one path; HDF5's own limit
#: h5py always has these, so under one of their names an unknown number is damage.
_BUILT_IN_FILTERS = {b"deflate", b"shuffle", b"fletcher32", b"lzf"}
_LONG_DOUBLE_BYTES = 16


@dataclass(frozen=True)
class Dataset:
    #: A path of hard links alone, so that opening it follows no other kind.
    path: bytes
    address: int
    info: TensorInfo
    #: The dataset's own type and shape, which may only stand for the tensor's.
    stored: np.dtype[Any]
    shape: Shape
    packed: bool = False
    #: Where its values start, if they are plain numbers in one range.
    offset: int | None = None
    #: The shape of its HDF5 chunks, if they are plain numbers followed by a checksum.
    chunk: Shape | None = None
    #: Where those chunks are, if that is known without reading an index.
    offsets: dict[Shape, int] | None = None
    checksummed: bool = False
    #: How many HDF5 chunks its shape takes, stored or not.
    chunk_count: int = 0


def _no_tensor(why: str, address: int = 0) -> Dataset:
    """What has a name but cannot be read. It is listed, so that it is not lost unseen."""
    info = TensorInfo(unknown_dtype("unknown"), (), unreadable=why)
    return Dataset(b"", address, info, np.dtype("V0"), ())


DANGLING = _no_tensor("it is a link that leads nowhere")
_EXTERNAL = _no_tensor("it is a link to another file, which ckpt never follows")


@dataclass
class _Group:
    path: bytes
    #: To an object's address, to a path in this file, or to None for another file.
    links: dict[bytes, int | bytes | None] = field(default_factory=dict)


class Listing(NamedTuple):
    #: By key, in the order of their data.
    datasets: dict[str, Dataset]
    #: None unless ckpt wrote the file.
    manifest: RootNotes | None
    #: As in `SourceInfo`.
    simplified: set[str]


#: Goes around the reading of the part that it is told of. A salvage passes over damage there.
Attempt = Callable[[str], AbstractContextManager[object]]


def list_file(file: h5py.File, name: str, attempt: Attempt) -> Listing:
    tree = _Tree(file, name, attempt)
    found = {decode_key(path): dataset for path, dataset in tree.paths()}
    manifest, layers = None, []
    with attempt("its attributes"):
        if MANIFEST_CRC in file.attrs:
            manifest = RootNotes.decode(file.attrs.get(MANIFEST), file.attrs[MANIFEST_CRC], name)
        layers = list(_keras2_order(tree))
    notes = manifest or RootNotes()
    order = [*notes.paths, *layers, *_creation_order(found)]
    paths = [path for path in dict.fromkeys(order) if path in found]
    datasets = {notes.keys.get(path, path): found[path] for path in paths}
    if len(datasets) < len(paths):
        raise DataLossError(
            f"{name}: a dataset was added under a name that ckpt had given to another; rename it"
        )
    return Listing(datasets, manifest, tree.simplified)


class _Tree:
    """Every object once, by address. Links are resolved here, where none can open a file."""

    def __init__(self, file: h5py.File, name: str, attempt: Attempt) -> None:
        self.file, self.name, self._attempt = file, name, attempt
        self._plain = not file.userblock_size  # else HDF5's versions disagree about offsets
        self.simplified = {"a user block"} if file.userblock_size else set()
        self._types: dict[bytes, tuple[np.dtype[Any] | None, bool]] = {}
        self.root = _Group(b"")
        root = h5g.open(file.id, b"/")
        #: None is a named type, or lost to damage.
        self.objects: dict[int, _Group | Dataset | None] = {h5o.get_info(root).addr: self.root}
        self.link_count = 0
        self._visit(root, self.root, 0)

    def _visit(self, handle: Any, group: _Group, depth: int) -> None:
        self._check_depth(depth)
        links: list[tuple[bytes, int, int]] = []
        with self._attempt(f"the group {decode_key(group.path or b'/')!r}"):
            # In any other order, HDF5 first makes a table, and crashes if damage cuts that short.
            handle.links.iterate(
                lambda name, to: links.append((name, to.type, to.u)),
                info=True,
                order=h5.ITER_NATIVE,
            )
            self._note_attributes(handle)
        self.link_count += len(links)
        for name, kind, address in sorted(links):
            if b"/" in name or name in (b"", b"."):
                raise ValueError(f"a link is named {name!r}")
            if kind == h5l.TYPE_SOFT or (kind == h5l.TYPE_HARD and address in self.objects):
                self.simplified.add("links")
            if not name.isascii() and name.decode(errors="ignore").encode() != name:
                self.simplified.add("names that are not UTF-8")
            if kind != h5l.TYPE_HARD:
                group.links[name] = handle.links.get_val(name) if kind == h5l.TYPE_SOFT else None
                continue
            group.links[name] = address
            if address in self.objects:
                continue
            self.objects[address], path = None, group.path + b"/" + name
            with self._attempt(repr(decode_key(path[1:]))):
                child = h5o.open(handle, name)
                if isinstance(child, h5g.GroupID):
                    self.objects[address] = inner = _Group(path)
                    self._visit(child, inner, depth + 1)
                elif isinstance(child, h5d.DatasetID):
                    self.objects[address] = self._describe(child, path, address)
                else:
                    self.simplified.add("named types")

    def _note_attributes(self, handle: Any) -> None:
        names: list[bytes] = []
        if h5a.get_num_attrs(handle):
            h5a.iterate(handle, names.append, order=h5.ITER_NATIVE)
        if not all(is_carried(h5a.open(handle, name)) for name in names):
            self.simplified.add("attributes of references or ragged arrays")

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise ResourceExhaustedError(
                f"{self.name}: its groups are nested over {MAX_NESTING} deep, which is ckpt's limit"
            )

    def paths(self) -> Iterator[tuple[bytes, Dataset]]:
        """Each path that does not loop, with its dataset."""
        budget = self.link_count + _MAX_EXTRA_PATHS
        stack: list[tuple[bytes, _Group, tuple[int, ...]]] = [(b"", self.root, (id(self.root),))]
        while stack:
            prefix, group, above = stack.pop()
            self._check_depth(len(above) - 1)
            if (budget := budget - len(group.links)) < 0:
                raise ResourceExhaustedError(
                    f"{self.name}: its links make over {_MAX_EXTRA_PATHS} further paths to the "
                    "same objects, which is ckpt's limit"
                )
            for name in group.links:
                target = self.follow(group, name)
                if isinstance(target, _Group):
                    if id(target) not in above:
                        stack.append((prefix + name + b"/", target, (*above, id(target))))
                elif target is not None:
                    yield prefix + name, target

    def follow(self, group: _Group, path: bytes) -> _Group | Dataset | None:
        at: _Group | Dataset | None = group
        names, hops = path.split(b"/")[::-1], 0
        while names:
            name = names.pop()
            if name in (b"", b"."):
                continue
            if not isinstance(at, _Group) or name not in at.links or hops > _MAX_SOFT_LINKS:
                return DANGLING
            link = at.links[name]
            if link is None:
                return _EXTERNAL
            if isinstance(link, int):
                at = self.objects[link]
            else:
                names += link.split(b"/")[::-1]
                at, hops = self.root if link.startswith(b"/") else at, hops + 1
        return at

    def _describe(self, handle: Any, path: bytes, address: int) -> Dataset:
        properties = handle.get_create_plist()
        layout = properties.get_layout()
        if layout == h5d.VIRTUAL:  # even asking for its shape can open other files
            return _no_tensor("it is a virtual dataset, which ckpt never follows", address)
        shape = handle.shape
        if shape is None:
            return _no_tensor("it is a dataset with neither shape nor values", address)
        if h5a.exists(handle, b"DIMENSION_LIST"):  # it holds addresses in this file
            self.simplified.add("dimension scales")
        else:
            self._note_attributes(handle)
        stored, plain = self._numpy_type(handle)
        label, packed_shape = _labels(handle)
        packed = packed_shape is not None
        dtype = None if stored is None else dtype_codes.dtype_of(stored, label, packed)
        if stored is None or dtype is None:
            kind, name = handle.get_type(), printable(str(stored or "unknown"))
            if (
                kind.get_class() in (h5t.INTEGER, h5t.FLOAT)
                and kind.get_size() != _LONG_DOUBLE_BYTES
            ):
                raise self._damaged(path, "its type is a number that no machine has")
            return _no_tensor(f"a checkpoint cannot hold its type, {name}", address)

        size = math.prod(shape) * stored.itemsize
        tensor_shape = shape
        if packed := packed and not dtype.is_numeric and stored == np.uint8:
            tensor_shape = packed_shape
        fault = shape_fault(tensor_shape, dtype)
        if packed and not fault and not dtype_codes.can_pack(tensor_shape, size):
            fault = f"{size} bytes cannot hold its shape {tensor_shape}"
        if fault:
            raise self._damaged(path, fault)

        pipeline = list(map(properties.get_filter, range(properties.get_nfilters())))
        filters = [code for code, *_ in pipeline]
        refusal = None
        if properties.get_external_count():
            refusal = "its values are in another file, which ckpt never follows"
        elif missing := [code for code in filters if not h5z.filter_avail(code)]:
            if pipeline[filters.index(missing[0])][-1] in _BUILT_IN_FILTERS:
                raise self._damaged(path, f"its filter has the wrong number {missing[0]}")
            refusal = (
                f"it is compressed with HDF5 filter {missing[0]}, which h5py lacks; "
                "pip install hdf5plugin and import it before opening the file"
            )
        plain = plain and self._plain and dtype.is_numeric and not refusal
        tile = properties.get_chunk() if layout == h5d.CHUNKED else None
        features = {
            "enumerations": h5py.check_enum_dtype(stored),
            "strings of variable length": stored.kind == "O",
            "resizable datasets": tile and handle.get_space().get_simple_extent_dims(True) != shape,
            f"an attribute named {dtype_codes.DTYPE}": label
            and dtype == dtype_codes.dtype_of(stored, None, False),
        }
        self.simplified.update(name for name, is_used in features.items() if is_used)
        chunk = tile if plain and filters == [h5z.FILTER_FLETCHER32] else None
        grid = [-(-full // step) for full, step in zip(shape, tile or (), strict=False)]
        offsets = None
        if chunk == shape:
            offsets = chunk_offsets(handle, shape, shape, stored.itemsize)
        # A compact dataset lies in its object header, which has a checksum from version 2 on.
        in_header = layout == h5d.COMPACT and h5o.get_info(handle).hdr.version >= 2
        covered = h5z.FILTER_FLETCHER32 in filters or in_header
        return Dataset(
            path,
            address,
            TensorInfo(dtype, tensor_shape, (), 0 if dtype.is_numeric else size, refusal),
            stored,
            shape,
            packed,
            offset=handle.get_offset() if plain and layout == h5d.CONTIGUOUS else None,
            chunk=chunk,
            offsets=offsets,
            checksummed=not size or (covered and stored.kind != "O"),
            chunk_count=math.prod(grid),
        )

    def _damaged(self, path: bytes, fault: str) -> DataLossError:
        return DataLossError(f"{self.name}: dataset {decode_key(path)!r} is damaged: {fault}")

    def _numpy_type(self, handle: Any) -> tuple[np.dtype[Any] | None, bool]:
        """A dataset's type, and whether the file has its values just as NumPy would."""
        kind = handle.get_type()
        if (known := self._types.get(encoded := kind.encode())) is None:
            try:
                dtype = kind.dtype
                plain = dtype.kind != "O" and kind == h5t.py_create(dtype, logical=True)
                known = dtype, plain
            except (TypeError, ValueError):
                known = None, False
            self._types[encoded] = known
        return known


def chunk_offsets(
    handle: Any, shape: Shape, chunk: Shape, itemsize: int
) -> dict[Shape, int] | None:
    """Where each HDF5 chunk of an h5py dataset is. None unless all were written, with checksums."""
    size = math.prod(chunk) * itemsize + fletcher32.SIZE
    if not hasattr(handle, "chunk_iter") or len(chunk) != len(shape):  # it needs HDF5 1.12.3
        return None
    axes = [range(0, full, step) for full, step in zip(shape, chunk, strict=True)]
    stored: list[Any] = []
    handle.chunk_iter(stored.append)
    offsets = {
        one.chunk_offset: one.byte_offset
        for one in stored
        if one.size == size
        and not one.filter_mask
        and all(at in axis for at, axis in zip(one.chunk_offset, axes, strict=True))
    }
    return offsets if len(offsets) == math.prod(map(len, axes)) else None


def _labels(handle: Any) -> tuple[str | None, Any]:
    """The attributes that name a dataset's true dtype and shape, where it has them."""
    if not h5a.exists(handle, dtype_codes.DTYPE.encode()):
        return None, None
    attributes = h5py.Dataset(handle).attrs
    label, shape = attributes[dtype_codes.DTYPE], attributes.get(dtype_codes.SHAPE)
    if not isinstance(label, bytes | str):
        return None, None
    is_shape = isinstance(shape, np.ndarray) and shape.ndim == 1 and shape.dtype == np.int64
    return _text(label), tuple(shape.tolist()) if is_shape else None


def _text(value: object) -> str:
    return decode_key(value) if isinstance(value, bytes) else str(value)


def _keras2_order(tree: _Tree) -> Iterator[str]:
    """Keras 2 names its layers, and the weights of each, in attributes."""

    def names(path: str, attribute: str) -> list[str]:
        group = tree.follow(tree.root, path.encode("utf-8", "surrogateescape"))
        if not isinstance(group, _Group):
            return []
        attributes = tree.file[group.path or b"/"].attrs
        parts = [attributes[attribute]] if attribute in attributes else []
        while (numbered := f"{attribute}{len(parts)}") in attributes:  # a list over 64 KB
            parts.append(attributes[numbered])
        return [_text(name) for part in parts if isinstance(part, np.ndarray) for name in part.flat]

    layers = [
        root + layer
        for root in ("", "model_weights/")
        for layer in [*names(root, "layer_names"), "top_level_model_weights"]
    ]
    for layer in [*layers, "optimizer_weights"]:
        for weight in names(layer, "weight_names"):
            yield f"{layer}/{weight}"


def _creation_order(found: dict[str, Dataset]) -> list[str]:
    """As far as addresses tell it. Keras 3 numbers a layer's weights, in its group `vars`."""
    ranks = {path: dataset.address for path, dataset in found.items()}
    layers = {path: path.rpartition("/")[0] for path in found if "/vars/" in f"/{path}"}
    first = {layers[path]: ranks[path] for path in sorted(layers, key=lambda path: -ranks[path])}
    ranks |= {path: first[layer] for path, layer in layers.items()}
    return sorted(found, key=lambda path: (ranks[path], natural_order(path)))
