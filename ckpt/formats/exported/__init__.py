"""Exported models, whose weights lie among their graphs: TensorFlow's, ONNX, TFLite and GGUF."""

import re
from collections.abc import Callable

from ckpt.errors import PathNotFoundError
from ckpt.formats.common.probe import FolderProbe, Probe, is_file
from ckpt.formats.driver import Driver, FolderClaim, Lazy, Match
from ckpt.tensorflow.state_file import STATE_FILE

_GRAPH_FILE, _VARIABLES_INDEX = "saved_model.pb", "variables/variables.index"
SAVED_MODEL_FILES = (_GRAPH_FILE, "saved_model.pbtxt")
#: The first file of a split GGUF model, which stands for them all.
FIRST_GGUF = re.compile(r"(.*)-00001(-of-(\d{5})\.gguf)", re.DOTALL)

_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
#: A protocol buffer has no signature. These are the first fields that each kind has.
_FIRST_NODE = rb"\x0a" + _VARINT + rb"\x0a" + _VARINT + rb"[ -~]+\x12"
_SAVED_MODEL = rb"\x08\x01\x12" + _VARINT + rb"[\x0a\x12]"
_ONNX_VERSION = rb"\x08[\x02-\x20](?:[\x12\x1a\x22\x32\x42]|\x28" + _VARINT + rb"[\x32\x3a]|\x3a)"


def _starts_with(pattern: bytes, match: Match) -> Callable[[Probe], Match]:
    return lambda file: match if re.match(pattern, file.head, re.DOTALL) else Match.NO


def claim_variables(folder: FolderProbe) -> FolderClaim | None:
    """A SavedModel means its variables, which are a bundle. A frozen one is left to `GRAPH`."""
    if not _is_saved_model(folder):
        return None
    if is_file(index := folder.location / _VARIABLES_INDEX):
        return FolderClaim(_VARIABLES_INDEX)
    is_frozen = Lazy(f"{__name__}.tf_graph", "is_frozen")
    if is_file(graph := folder.location / _GRAPH_FILE) and is_frozen(graph):
        return None
    fault = PathNotFoundError(f"{folder} is a SavedModel without {index}; copy all of its folder")
    return FolderClaim(fault=fault)


def _claim_graph(folder: FolderProbe) -> FolderClaim | None:
    return FolderClaim(_GRAPH_FILE) if _is_saved_model(folder) else None


def _is_saved_model(folder: FolderProbe) -> bool:
    """A run that exports its model into its own folder still means its latest step."""
    has_graph = any(name in folder.names for name in SAVED_MODEL_FILES)
    return has_graph and not (STATE_FILE in folder.names and is_file(folder.location / STATE_FILE))


GRAPH = Driver(
    "graph",
    "TensorFlow's frozen graphs, and the constants of a SavedModel",
    _starts_with(_FIRST_NODE + b"|" + _SAVED_MODEL, Match.LIKELY),
    Lazy(f"{__name__}.tf_graph", "open_graph"),
    Lazy(f"{__name__}.tf_graph", "graph_files"),
    export_suffixes=(".pb",),
    claim=_claim_graph,
    member_suffixes=SAVED_MODEL_FILES,
)
ONNX = Driver(
    "onnx",
    "ONNX models, with their external data",
    _starts_with(_ONNX_VERSION, Match.LIKELY),
    Lazy(f"{__name__}.onnx", "open_onnx"),
    Lazy(f"{__name__}.onnx", "onnx_files"),
    export_suffixes=(".onnx",),
)
TFLITE = Driver(
    "tflite",
    "TensorFlow Lite models",
    _starts_with(b"....TFL3", Match.CERTAIN),
    Lazy(f"{__name__}.tflite", "open_tflite"),
    export_suffixes=(".tflite",),
)
GGUF = Driver(
    "gguf",
    "GGUF models: one file, or a split",
    _starts_with(b"GGUF", Match.CERTAIN),
    Lazy(f"{__name__}.gguf", "open_gguf"),
    Lazy(f"{__name__}.gguf", "gguf_files"),
    export_suffixes=(".gguf",),
)
