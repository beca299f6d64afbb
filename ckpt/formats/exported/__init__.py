"""Exported models, whose weights lie among their graphs: TensorFlow's, ONNX, TFLite and GGUF."""

import re
from collections.abc import Callable

from ckpt.formats.common.probe import Probe
from ckpt.formats.driver import Driver, Lazy, Match

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
#: The first file of a split GGUF model, which stands for them all.
FIRST_GGUF = re.compile(r"(.*)-00001(-of-(\d{5})\.gguf)", re.DOTALL)

_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
#: A protocol buffer has no signature. These are the first fields that each kind has.
_FIRST_NODE = rb"\x0a" + _VARINT + rb"\x0a" + _VARINT + rb"[ -~]+\x12"
_SAVED_MODEL = rb"\x08\x01\x12" + _VARINT + rb"[\x0a\x12]"
_ONNX_VERSION = rb"\x08[\x02-\x20](?:[\x12\x1a\x22\x32\x42]|\x28" + _VARINT + rb"[\x32\x3a]|\x3a)"


def _starts_with(pattern: bytes, match: Match) -> Callable[[Probe], Match]:
    return lambda file: match if re.match(pattern, file.head, re.DOTALL) else Match.NO


GRAPH = Driver(
    "graph",
    "TensorFlow's frozen graphs, and the constants of a SavedModel",
    _starts_with(_FIRST_NODE + b"|" + _SAVED_MODEL, Match.LIKELY),
    Lazy(f"{__name__}.tf_graph", "open_graph"),
    Lazy(f"{__name__}.tf_graph", "graph_files"),
    export_suffixes=(".pb",),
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
