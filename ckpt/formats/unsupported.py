"""Formats that ckpt knows of and cannot read or write, and what to do instead.

They are looked at after the plugins, so a plugin for one of them takes its place.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from ckpt.errors import Error
from ckpt.formats.common.probe import Probe, is_file

_EXPORT = "save its weights with its own library as .npz or .safetensors, or export it to ONNX"
_SOURCE = "open the checkpoint that it was made from"
_TREES = "it holds trees, not tensors"
_TABLE = "read it with pyarrow, and pass the arrays to ckpt.save"
_UNPACK = "unpack it first"
_MATLAB = "save it with -v7.3, which is HDF5"

_SIZE = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_NAME = _SIZE + rb"[ -~]{0,200}"


class _Foreign(NamedTuple):
    #: Finishes "the file is ...".
    what: str
    advice: str
    #: How the file starts. No file that ckpt reads may start so.
    signature: bytes = b""
    #: These count only for a file whose content tells nothing.
    suffixes: tuple[str, ...] = ()
    #: The suffix of the graph that lies beside its weights, which are a bare `.bin`.
    graph: str = ""


_FOREIGN = (
    _Foreign(
        "a TensorFlow.js model",
        "install the plugin in ckpt's examples/tfjs_plugin",
        rb'\s*\{.*"(weightsManifest|modelTopology)"',
    ),
    _Foreign(
        "a TensorFlow graph as text",
        "write it with as_text=False",
        rb"(node|saved_model_schema_version)\s*[{:]",
    ),
    _Foreign("a file of MXNet arrays", _EXPORT, rb"\x12\x01\0{14}"),
    _Foreign(
        "a Caffe model",
        _EXPORT,
        rb"(\x0a%b)?\xa2\x06%b\x0a%b\x12" % (_NAME, _SIZE, _NAME),
        (".caffemodel", ".solverstate"),
    ),
    _Foreign("a Caffe2 model", _EXPORT, rb"[\x0a\x12].{0,200}\x22\x0fGivenTensorFill"),
    _Foreign(
        "a Lua Torch7 file", _EXPORT, rb"\x04\0{3}\x01\0{3}\x03\0{3}V 1|4\n1\n3\nV 1", (".t7",)
    ),
    # It comes before Darknet's weights, whose version reads as the start of a small matrix.
    _Foreign(
        "a MATLAB 4 file",
        _MATLAB,
        rb"[\0-\x34]\0{3}.{8}[\0\x01]\0{3}[\x02-\x40]\0{3}[A-Za-z]\w*\0"
        rb"|\0\0[\x03\x04].{9}\0{3}[\0\x01]\0{3}[\x02-\x40][A-Za-z]\w*\0",
    ),
    _Foreign(
        "a file of Darknet weights",
        _EXPORT,
        rb"\0{4}[\x01\x02]\0{3}[\0-\x05]\0{3}(?!\0{16})",
        (".weights",),
    ),
    _Foreign(
        "a Core ML model",
        _SOURCE,
        # Its first input has a name and a type, where ONNX has a producer and TensorFlow a graph.
        rb"\x08[\x01-\x20]\x12%b\x0a%b\x0a%b(\x12%b)?\x1a" % (_SIZE, _SIZE, _NAME, _NAME),
        (".mlmodel",),
    ),
    _Foreign(
        "a MindSpore checkpoint",
        _EXPORT,
        rb"\x0a%b\x0a%b\x12%b(\x08%b)*\x12.(B?Float|U?Int|Bool|str)" % (_SIZE, _NAME, _SIZE, _SIZE),
    ),
    _Foreign("a MindSpore model", _SOURCE, rb"..\0\0MSL[12]", (".mindir",)),
    _Foreign(
        "a Paddle inference model",
        "save its state dict with paddle.save, as .pdparams",
        rb"\0{16}[\x02-\x7f]\0{3}\x08.\x10",
        (".pdiparams", ".pdmodel"),
    ),
    _Foreign(
        "a TensorRT engine", _SOURCE, rb"(..\0\0\{.*\})?[pf]trt", (".engine", ".plan", ".trt")
    ),
    _Foreign("an ncnn model", _SOURCE, rb"7767517\s|\xdd\x85\x76\0|\x47\x6b\x30\x01", (), ".param"),
    _Foreign("an OpenVINO model", _SOURCE, rb"(<\?xml[^>]*>\s*)?<net\s", (), ".xml"),
    _Foreign("an ExecuTorch program", _SOURCE, rb"..\0\0ET\d\d", (".pte",)),
    _Foreign("a PyTorch Mobile flatbuffer", _SOURCE, rb"....PTMF"),
    _Foreign("an ONNX Runtime model", "open the .onnx that it was made from", rb"..\0\0ORTM"),
    _Foreign("an MNN model", _SOURCE, suffixes=(".mnn",)),
    _Foreign("a GGML model from before GGUF", "convert it to GGUF", rb"(lm|fm|tj|al)gg"),
    _Foreign("a MATLAB 5 file", _MATLAB, rb"MATLAB 5\.0 MAT-file"),
    _Foreign("a classic netCDF file", "make it HDF5 with `nccopy -k nc4`", rb"CDF[\x01\x02\x05]"),
    _Foreign(
        "an XGBoost model", _TREES, rb'binf|\{L\0{7}.(learner|Config)|\{\s*"learner"', (".ubj",)
    ),
    _Foreign("a LightGBM model", _TREES, rb"tree\r?\nversion="),
    _Foreign("a CatBoost model", _TREES, rb"CBM1"),
    _Foreign("a Parquet table", _TABLE, rb"PAR1"),
    _Foreign("an Arrow table", _TABLE, rb"ARROW1", (".arrow", ".arrows", ".feather")),
    _Foreign("a zstd file", _UNPACK, rb"\x28\xb5\x2f\xfd"),
    _Foreign("an lz4 file", _UNPACK, rb"\x04\x22\x4d\x18"),
    _Foreign(
        "an lzma file",
        "unpack it first, or if joblib wrote it and you trust it, read it with joblib.load",
        rb"\x5d\0\0..\xff{8}",
    ),
    _Foreign("a 7z archive", _UNPACK, rb"7z\xbc\xaf\x27\x1c"),
    _Foreign("a RAR archive", _UNPACK, rb"Rar!\x1a\x07"),
)

#: What a suffix stands for, and what to do instead. Those of the formats that ckpt only reads are
#: refused as well, and need an entry only for advice of their own.
_UNWRITABLE = {
    r"weights\.json": "Keras's sharded weights, which ckpt cannot write; for one file that Keras "
    "loads, end the name in .weights.h5",
    "bin": "no one format; for a PyTorch state dict pass format='torch' (--format torch)",
    "npy": "a single NumPy array; end the name in .npz",
    "index": "one file of a bundle; drop the suffix to name the bundle's prefix",
    r"pth?\.tar|(py)?torch|pt[le2]": "a PyTorch file; end the name in .pt",
    r"safeten\w*|sft": "safetensors; end the name in .safetensors",
    "hdf|h[de]5|h5py": "HDF5; end the name in .h5",
    "pkl|pickle|joblib": "a pickle, which ckpt cannot write",
    "zip|tar|t?gz|bz2|xz|zst": "an archive, which ckpt cannot write",
    "json|txt|csv|yaml|pbtxt": "a text file, which ckpt cannot write",
    "zarr|lite|ggml|engine|mlmodel|mat|nemo|pdparams|caffemodel|t7|distcp": (
        "another tool's model, which ckpt cannot write; try .safetensors"
    ),
}


def unwritable_suffix(name: str) -> tuple[str, str] | None:
    """The suffix of a name in lower case, and what it stands for, if that is in the table."""
    found = ((re.search(rf"\.({ending})$", name), text) for ending, text in _UNWRITABLE.items())
    return next(((match[0], text) for match, text in found if match), None)


def foreign_by_content(file: Probe) -> str | None:
    """Finish "the file ..." if it has the signature of such a format."""
    for each in _FOREIGN:
        if each.signature and re.match(each.signature, file.head, re.DOTALL):
            return f"is {each.what}, which ckpt does not read; {each.advice}"
    return None


def foreign_by_name(file: Probe) -> str | None:
    """Finish "the file ..." if it is named as one of such a format."""
    for each in _FOREIGN:
        if file.name.endswith(each.suffixes) or (each.graph and _lies_beside(file, each.graph)):
            return f"is named as {each.what}, which ckpt does not read; {each.advice}"
    return None


def _lies_beside(weights: Probe, suffix: str) -> bool:
    place = weights.file.location
    with suppress(Error):
        return weights.name.endswith(".bin") and is_file(place.parent / (place.name[:-4] + suffix))
    return False
