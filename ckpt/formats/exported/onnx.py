"""An ONNX model's initializers and constants.

ModelProto { 7: GraphProto, 14: metadata { 1: key, 2: value }, 20: training, 25: function }
GraphProto { 1: NodeProto, 5: TensorProto, 12: output { 1: name },
             15: sparse { 1: values, 2: indices, 3: shape } }
NodeProto { 1: input, 2: output, 4: op, 5: attribute { 1: name, 5: tensor, 6, 11: graphs } }
TensorProto { 1: shape, 2: dtype, 8: name, 9: bytes, 13: external data, or N: a list }
"""

from __future__ import annotations

from collections import ChainMap

import numpy as np

from ckpt.core.dtypes import BY_NAME, STRING, DType
from ckpt.core.limits import MAX_NESTING, MAX_RANK
from ckpt.core.source import Source, TensorInfo
from ckpt.formats.common.packed_bits import NARROW, packed_extent, packed_size
from ckpt.formats.exported.listing import Listing, Stored, described, dtype_numbered, unreadable
from ckpt.formats.exported.onnx_quantization import Quantizations, Scope
from ckpt.formats.exported.value_lists import ValueList
from ckpt.formats.exported.wire import Field, whole_file
from ckpt.fs.location import Location
from ckpt.storage.inner_names import file_inside
from ckpt.storage.options import ReadOptions
from ckpt.storage.pages import Pages
from ckpt.storage.reading.extents import Extent
from ckpt.storage.versioned_files import VersionedFile

_NAMES = (
    "float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 "
    "complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn"
)
_DTYPES = {code: BY_NAME[name] for code, name in enumerate(_NAMES.split(), 1)}
#: The list that holds each dtype. All others are varints in `_SMALL_TYPES`.
_PLAIN = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}
_LISTS = _PLAIN | {"string": 6, "int64": 7, "uint32": 11, "uint64": 11}
_SMALL_TYPES = 5
_EXTERNAL = 1
#: The attributes in which a `Constant` may have plain values: their dtype, and their field.
_ATTRIBUTES = {
    "value_float": ("float32", 2),
    "value_int": ("int64", 3),
    "value_string": ("string", 4),
    "value_floats": ("float32", 7),
    "value_ints": ("int64", 8),
    "value_strings": ("string", 9),
}


def open_onnx(file: VersionedFile, options: ReadOptions) -> Source:
    return _Walk(file, options).listing.source()


def onnx_files(file: VersionedFile) -> list[Location]:
    return _Walk(file, ReadOptions()).listing.files.locations[1:]


class _Walk:
    def __init__(self, file: VersionedFile, options: ReadOptions) -> None:
        self.listing = Listing(file, "onnx", "an ONNX model", options)
        self._folder, self._dequantize = file.location.parent, options.dequantize
        #: Whether any tensor so far may be codes. Without those, the nodes are of no interest.
        self._has_codes = False
        self._quantizations = Quantizations(self.listing, _DTYPES)
        with self.listing.parsing():
            self._model(whole_file(Pages.of_file(file)))
        self._quantizations.finish()

    def _model(self, model: Field) -> None:
        main: Scope = ChainMap()
        for field in model.fields(7, 14, 20, 25):
            if field.number == 7:
                self._graph(field, main)
            elif field.number == 14:
                self.listing.metadata[field.text_of(1)] = field.text_of(2)
            elif field.number == 20:
                for graph in field.fields(1, 2):
                    self._graph(graph, main.new_child())
            else:
                self._body(field, 7, ChainMap(), f"{field.text_of(1)}/")
        if model.first(7) is None:
            raise ValueError("it has no graph")

    def _graph(self, graph: Field, scope: Scope, prefix: str = "") -> None:
        if len(scope.maps) > MAX_NESTING:
            raise ValueError(f"its graphs are nested over {MAX_NESTING} deep")
        with self.listing.parsing():
            for field in graph.fields(5, 15):
                values = field if field.number == 5 else field.first(1)
                with self.listing.parsing():
                    name = values.text_of(8) if values else ""
                    with self.listing.parsing(name):
                        if field.number == 5:
                            self._add(name, self._tensor(field), field, 7, scope, prefix)
                        else:
                            self._sparse(prefix + name, field)
        self._body(graph, 1, scope, prefix)

    def _body(self, parent: Field, nodes: int, scope: Scope, prefix: str) -> None:
        """The nodes of a graph or a function. Subgraphs come last, to leave it its names."""
        subgraphs: list[Field] = []
        with self.listing.parsing():
            for node in parent.fields(nodes):
                with self.listing.parsing():
                    op = node.text_of(4)
                    for attribute in node.fields(5):
                        subgraphs += attribute.fields(6, 11)
                        if op == "Constant":
                            self._constant(node.text_of(2), attribute, scope, prefix)
                    if self._dequantize or self._has_codes:
                        self._quantizations.note(node, scope)
        for graph in subgraphs:
            self._graph(graph, inner := scope.new_child(), prefix)
            with self.listing.parsing():
                outputs = graph.fields(12) if self._dequantize else ()
                self._quantizations.lose(
                    (inner.get(o.text_of(1)) for o in outputs), "an outer graph"
                )

    def _constant(self, name: str, attribute: Field, scope: Scope, prefix: str) -> None:
        with self.listing.parsing(name):
            kind = attribute.text_of(1)
            if tensor := attribute.first(5):
                self._add(name, self._tensor(tensor), tensor, 7, scope, prefix)
            elif sparse := attribute.first(22):
                self._sparse(prefix + name, sparse)
            elif kind in _ATTRIBUTES and not attribute.first(21):  # or the caller gives its value
                dtype, number = _ATTRIBUTES[kind]
                values = _listed(attribute, BY_NAME[dtype], number, kind.endswith("s"))
                self._add(name, values, attribute, number, scope, prefix)

    def _add(
        self, name: str, stored: Stored, message: Field, numbers: int, scope: Scope, prefix: str
    ) -> None:
        """`numbers` is the message's field for a list of int64."""
        scope[name] = key = self.listing.add(prefix + name, stored)
        self._quantizations.names[key], (info, extent) = name, stored
        is_shape = info.dtype.name == "int64" and info.size <= MAX_RANK
        self._has_codes |= info.dtype.itemsize == 1 and info.dtype.kind != "bool"
        if self._dequantize and is_shape and extent and not extent.file:
            raw = message.first(9)
            values = np.frombuffer(raw.data(), "<i8").tolist() if raw else message.shape_of(numbers)
            self._quantizations.integers[key] = tuple(values)

    def _sparse(self, name: str, sparse: Field) -> None:
        for field in sparse.fields(1, 2):
            part = "values" if field.number == 1 else "indices"
            self.listing.add(f"{name}/{part}", self._tensor(field))
        self.listing.add(f"{name}/dense_shape", _listed(sparse, BY_NAME["int64"], 3, True))

    def _tensor(self, tensor: Field) -> Stored:
        tensor.pages.require(tensor.start, tensor.size)
        found = {field.number: field for field in tensor.fields(2, 3, 9, 14)}
        code = found[2].integer() if 2 in found else 0
        dtype = _DTYPES.get(code) or dtype_numbered(code)
        info = described(dtype, tensor.shape_of(1), tensor.size)
        if info.unreadable or 3 in found:
            return unreadable(info, info.unreadable or "it is a segment of a larger tensor")
        if 14 in found and found[14].integer() == _EXTERNAL:
            return info, self._external(tensor, info)
        if 9 in found and (found[9].size or not info.size):
            return info, _raw(info, 0, found[9].start, found[9].size)
        number, packs = _LISTS.get(dtype.name, _SMALL_TYPES), NARROW.get(dtype.name) in (2, 4)
        values = ValueList(dtype, info.size, number, dtype.name not in _PLAIN, packs_bits=packs)
        return info, values.extent(tensor)

    def _external(self, tensor: Field, info: TensorInfo) -> Extent:
        place = {entry.text_of(1): entry.text_of(2) for entry in tensor.fields(13)}
        file = self.listing.files.number_of(file_inside(self._folder, place.get("location", "")))
        offset = int(place.get("offset") or 0)
        if not 0 <= offset < 1 << 62:
            raise ValueError(f"its data cannot lie at offset {offset}")
        size = int(place.get("length") or 0) or packed_size(info.dtype, info.size)
        return _raw(info, file, offset, size)


def _raw(info: TensorInfo, file: int, offset: int, size: int) -> Extent:
    if size != packed_size(info.dtype, info.size) or (info.dtype is STRING and info.size):
        raise ValueError(f"{info.dtype} {info.shape} cannot take {size} bytes")
    return packed_extent(info.dtype, file, offset, size)


def _listed(message: Field, dtype: DType, number: int, is_list: bool) -> Stored:
    """A field that is a tensor by itself, and so has no shape but its length."""
    message.pages.require(message.start, message.size)
    varints = dtype.name not in _PLAIN
    shape = (ValueList(dtype, 0, number, varints).length(message),) if is_list else ()
    info = described(dtype, shape, message.size)
    # Writers may leave out a scalar that is zero.
    values = ValueList(dtype, info.size, number, varints, repeats_last=not is_list)
    return info, values.extent(message)
