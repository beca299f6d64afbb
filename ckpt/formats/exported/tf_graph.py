"""The constants of a TensorFlow graph: a frozen one, or those of a SavedModel.

SavedModel { 2: MetaGraphDef { 2: GraphDef } }
GraphDef { 1: NodeDef, 2: library { 1: FunctionDef { 1: signature { 1: name }, 3: NodeDef } } }
NodeDef { 1: name, 2: op, 3: input, 5: attribute { 1: "value", 2: AttrValue { 8: TensorProto } } }
TensorProto { 1: dtype, 2: shape { 2: Dim { 1: size } }, 4: bytes, or N: a list of values }
"""

from __future__ import annotations

import itertools
import re
from contextlib import closing, suppress
from functools import partial

from ckpt.core.dtypes import BY_NAME, STRING, Array, object_array
from ckpt.core.geometry import Shape
from ckpt.core.limits import MAX_RANK, MAX_REPEATED_BYTES
from ckpt.core.source import Source, TensorInfo
from ckpt.errors import (
    FailedPreconditionError,
    PathNotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from ckpt.formats.exported.listing import Listing, Stored, described, dtype_numbered, unreadable
from ckpt.formats.exported.value_lists import ValueList
from ckpt.formats.exported.wire import Field, whole_file
from ckpt.formats.tf_v1.values import FIELDS, PLAIN_FIELDS
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.pages import Pages
from ckpt.storage.reading.extents import Decoded, Extent
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.dtype_codes import BY_CODE, CODES
from ckpt.tensorflow.varint import decode_varint

#: What a SavedModel's keys begin with, beside those of its variables.
CONSTANTS, ASSETS = "constants/", "assets/"

_CONTENT = 4
_FLOAT8 = {name: 18 for name in CODES if name.startswith("float8")}
_PLAIN = PLAIN_FIELDS | _FLOAT8
#: The list that holds each dtype. All other integers share one.
_LISTS = FIELDS | _FLOAT8 | {"bfloat16": 13, "uint32": 16, "uint64": 17, "float4_e2m1fn": 18}
_INTEGERS = FIELDS["int32"]
_VARIABLE_OPS = {"VarHandleOp", "Variable", "VariableV2"}
#: The number in a traced function's name differs from one run of a program to the next.
_TRACED = re.compile(r"__inference_(.*)_(\d{1,18})")
#: What TensorFlow adds to a SavedModel in order to save and restore its variables.
_SAVER = re.compile(r"_traced_(save|restore)/|(.*/)?save(_\d+)?/|saver_filename$")


def open_graph(file: VersionedFile, options: ReadOptions) -> Source:
    return _Walk(file, options).listing.source()


def graph_files(file: VersionedFile) -> list[Location]:
    return list(_assets(file)) if _is_saved_model(file) else []


def is_frozen(location: Location) -> bool:
    """Whether the graph is known to have no variables."""
    with closing(VersionedFile(location)) as file:
        walk = _Walk(file, ReadOptions(salvage=True))
    return not (walk.has_variables or walk.listing.faults)


def _is_saved_model(file: VersionedFile) -> bool:
    """A GraphDef begins with a node, and a SavedModel with its version."""
    return file.head.startswith(b"\x08")


def _assets(file: VersionedFile) -> dict[Location, int]:
    """The files that a SavedModel fills its tables from, with their sizes."""
    folder = file.location.parent / "assets"
    with suppress(
        PathNotFoundError, FailedPreconditionError, PermissionDeniedError, UnimplementedError
    ):
        entries = sorted(folder.scan().items())
        return {folder / name: stat.size for name, stat in entries if not stat.is_dir}
    return {}


class _Walk:
    def __init__(self, file: VersionedFile, options: ReadOptions) -> None:
        self._in_saved_model = _is_saved_model(file)
        what = "a SavedModel" if self._in_saved_model else "a TensorFlow graph"
        self.listing = Listing(file, "graph", what, options)
        self.has_variables, self._repeated_bytes = False, 0
        top = whole_file(Pages.of_file(file))
        with self.listing.parsing():
            if self._in_saved_model:
                self._saved_model(top)
            else:
                self._graph(top)
        for asset, size in _assets(file).items() if self._in_saved_model else ():
            extent = Extent(self.listing.files.number_of(asset), 0, size)
            self.listing.add(ASSETS + asset.name, (TensorInfo(BY_NAME["uint8"], (size,)), extent))

    def _saved_model(self, model: Field) -> None:
        if model.first(2) is None:
            raise ValueError("it has no graph")
        for meta_graph in model.fields(2):
            for graph in meta_graph.fields(2):
                self._graph(graph)

    def _graph(self, graph: Field) -> None:
        functions: list[tuple[str, int, Field]] = []
        with self.listing.parsing():
            for field in graph.fields(1, 2):
                if field.number == 1:
                    self._node(field, "")
                    continue
                for function in field.fields(1):
                    signature = function.first(1)
                    name = signature.text_of(1) if signature else ""
                    traced = _TRACED.fullmatch(name)
                    stem, age = (traced[1], int(traced[2])) if traced else (name, 0)
                    functions.append((stem, age, function))
        # In the order in which they were traced, so that namesakes are always numbered alike.
        for name, _, function in sorted(functions, key=lambda each: each[:2]):
            with self.listing.parsing(name):
                for node in function.fields(3):
                    self._node(node, f"{name}/")

    def _node(self, node: Field, scope: str) -> None:
        with self.listing.parsing():
            op = node.text_of(2)
            self.has_variables |= op in _VARIABLE_OPS
            if not op:
                raise ValueError(f"the node at offset {node.start} has no op")
            is_call = self._in_saved_model and not scope and op.endswith("PartitionedCall")
            if is_call and node.text_of(3) == "saver_filename":
                # The saver's last input is its copy of the object graph.
                *_, last = node.fields(3)
                self.listing.infos.pop(CONSTANTS + last.text(), None)
            if op not in ("Const", "HostConst"):
                return
            name = scope + node.text_of(1)
            if self._in_saved_model and _SAVER.match(name):
                return
            with self.listing.parsing(name):
                prefix = CONSTANTS if self._in_saved_model else ""
                self.listing.add(prefix + name, self._tensor(value_of(node)))

    def _tensor(self, tensor: Field) -> Stored:
        code, form = tensor.integer_of(1), tensor.first(2)
        dtype = BY_CODE.get(code) or dtype_numbered(code)
        axes = itertools.islice(form.fields(2), MAX_RANK + 1) if form else ()
        info = described(dtype, tuple(axis.integer_of(1) for axis in axes), tensor.size)
        if dtype.kind in ("unknown", "variant"):
            return unreadable(info, info.unreadable or "it is a variant inside a graph")
        tensor.pages.require(tensor.start, tensor.size)
        if (content := tensor.first(_CONTENT)) and content.size:
            if content.size < info.size or (dtype.is_numeric and content.size != info.nbytes):
                raise ValueError(f"{dtype} {info.shape} cannot take {content.size} bytes")
            codec = None if dtype.is_numeric else Decoded(partial(_strings, info.shape))
            return info, Extent(0, content.start, content.size, codec=codec)
        number = _LISTS.get(dtype.name, _INTEGERS)
        if dtype is STRING:
            count = last = 0
            for field in tensor.fields(number):
                count, last = count + 1, field.size
            repeated = max(0, info.size - count) * (last + 8)
            info = described(dtype, info.shape, tensor.size + repeated)
        else:
            repeated = max(0, info.size - tensor.size) * dtype.itemsize
        if self._repeated_bytes + repeated > MAX_REPEATED_BYTES:
            limit = f"the limit of {MAX_REPEATED_BYTES} bytes for a graph"
            return unreadable(info, f"it repeats one value, beyond {limit}")
        self._repeated_bytes += repeated
        values = ValueList(dtype, info.size, number, dtype.name not in _PLAIN, repeats_last=True)
        return info, values.extent(tensor)


def attribute_of(node: Field, name: str) -> Field | None:
    return next((each.first(2) for each in node.fields(5) if each.text_of(1) == name), None)


def value_of(constant: Field) -> Field:
    value = attribute_of(constant, "value")
    if value and (tensor := value.first(8)):
        return tensor
    raise ValueError("the constant has no value")


def _strings(shape: Shape, data: bytes) -> Array:
    """varint length of each | their bytes"""
    at, lengths = 0, []
    for _ in range(TensorInfo(STRING, shape).size):
        length, at = decode_varint(data, at)
        lengths.append(length)
    ends = list(itertools.accumulate(lengths, initial=at))
    if ends[-1] != len(data):
        raise ValueError("the lengths of its strings do not add up")
    return object_array([data[start:stop] for start, stop in itertools.pairwise(ends)], shape)
