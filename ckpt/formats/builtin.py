"""The formats that ckpt comes with, and how each is recognised. Their code loads on first use."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ckpt.core.source import Source
from ckpt.formats.bundle.detection import BUNDLE_TAG, V1_TAG, first_tag, is_index
from ckpt.formats.common.probe import LIST_ENDING, Probe
from ckpt.formats.dcp import DCP
from ckpt.formats.driver import Driver, Feature, FormatWriter, Lazy, Match
from ckpt.formats.exported import GGUF, GRAPH, ONNX, TFLITE, claim_variables
from ckpt.formats.flax import FLAX
from ckpt.formats.orbax import ORBAX
from ckpt.formats.t5x import T5X
from ckpt.formats.torch import PICKLE, PT2, claim_agent, is_package
from ckpt.formats.trainers import TRAINERS
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow.table import MAGIC as TABLE_MAGIC

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
#: A pickled integer, as bytes or as text.
_OLD_TORCH = re.compile(
    rb"\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|L119547037146038801333356L",
    re.DOTALL,
)
#: The first member of a zip from PyTorch, which tells even if the directory is lost.
_TORCH_ZIP = re.compile(rb"PK\x03\x04.{26}[^/\0]{1,255}/(data\.pkl|data/0|version)FB", re.DOTALL)
_SAFETENSORS_START = re.compile(rb"....\x00{4}[ \t\r\n]*\{", re.DOTALL)
_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe)?[\s\x00]*\{")
_TORCH_SHARD = re.compile(rb'"weight_map"\s*:\s*\{\s*"[^"]*"\s*:\s*"[^"]*\.(bin|pth?)"')


def _lazy(module: str, function: str) -> Callable[..., Any]:
    return Lazy(f"ckpt.formats.{module}", function)


def _certain(is_so: object) -> Match:
    return Match.CERTAIN if is_so else Match.NO


def _format_of_listed(file: Probe) -> str | None:
    """The format of the shards, if the file is a list of them. Three formats share its form."""
    has_list_name = file.name.endswith(LIST_ENDING) and not file.impostor
    if not has_list_name and not (_JSON.match(file.head) and b'"weight_map"' in file.text):
        return None
    if b'.weights.h5"' in file.text or file.name.endswith(".weights.json"):
        return "keras"
    return "torch" if _TORCH_SHARD.search(file.text) else "safetensors"


def _one_or_listed(module: str, open_one: str, open_listed: str) -> Callable[..., Source]:
    def open(manifest: VersionedFile, options: ReadOptions) -> Source:
        function = open_listed if _format_of_listed(Probe(manifest)) else open_one
        source: Source = _lazy(module, function)(manifest, options)
        return source

    return open


def _listed_files(manifest: VersionedFile) -> list[Location]:
    if not _format_of_listed(Probe(manifest)):
        return []
    files: list[Location] = _lazy("common.shard_sets", "listed_files")(manifest)
    return files


def _is_safetensors(file: Probe) -> Match:
    return _certain(_SAFETENSORS_START.match(file.head) or _format_of_listed(file) == "safetensors")


def _is_torch(file: Probe) -> Match:
    if _OLD_TORCH.match(file.head) or _TORCH_ZIP.match(file.head):
        return Match.CERTAIN
    is_zip = any(name.partition("/")[2] == "data.pkl" for name in file.zip_names)
    return _certain(is_zip or is_package(file.zip_names) or _format_of_listed(file) == "torch")


def _is_keras(file: Probe) -> Match:
    names = file.zip_names
    is_archive = "config.json" in names and any(name.startswith("model.weights.") for name in names)
    return _certain(is_archive or _format_of_listed(file) == "keras")


def _is_npz(file: Probe) -> Match:
    is_array = [name.endswith(".npy") for name in file.zip_names]
    has_name = file.name.endswith(".npz")
    return _certain(file.is_zip and (all(is_array) or (any(is_array) and has_name)))


def _is_hdf5(file: Probe) -> Match:
    if file.head.startswith(_HDF5_MAGIC):
        return Match.CERTAIN
    # A user block of any power of two may come first. Looking past the head costs a read for each.
    head = file.file.head
    may_be_long = file.name.endswith((".h5", ".hdf5")) or not any(head[-512:])
    end = file.file.size if may_be_long else len(head)
    starts = (1 << power for power in range(9, (end - 1).bit_length()))
    # An archive that holds an HDF5 file can have the signature at the same places.
    return Match.LIKELY if any(file.has_at(at, _HDF5_MAGIC) for at in starts) else Match.NO


def _is_v1(file: Probe) -> Match:
    if first_tag(file) != BUNDLE_TAG and file.ends_with(TABLE_MAGIC):
        return Match.CERTAIN
    return Match.LIKELY if first_tag(file) == V1_TAG else Match.NO  # cut short


SAFETENSORS = Driver(
    "safetensors",
    "safetensors: one file, or shards and their list",
    _is_safetensors,
    _one_or_listed("safetensors.reader", "open_safetensors", "open_safetensors_shards"),
    _listed_files,
    suffixes=(".safetensors",),
    manifest_ending=LIST_ENDING,
    writer=FormatWriter(
        _lazy("safetensors.writer", "write_safetensors"),
        (".safetensors", ".safetensors" + LIST_ENDING),
        _lazy("safetensors.writer", "unsupported"),
        features=Feature.SHARDS | Feature.BLOCK_CHECKSUMS,
    ),
)
TORCH = Driver(
    "torch",
    "The files of torch.save, TorchScript and torch.package: one, or shards and their list",
    _is_torch,
    _one_or_listed("torch.reader", "open_torch", "open_torch_shards"),
    _listed_files,
    suffixes=(".pt", ".pth"),
    manifest_ending=LIST_ENDING,
    claim=claim_agent,
    aliases=("pt", "pth", "pytorch"),
    writer=FormatWriter(
        _lazy("torch.writer", "write_torch"),
        (".pt", ".pth"),
        _lazy("torch.writer", "unsupported"),
    ),
)
KERAS = Driver(
    "keras",
    "Keras 3's archives and sharded weights; written as an archive, or an .h5 for load_weights",
    _is_keras,
    _one_or_listed("keras.reader", "open_keras", "open_keras_shards"),
    _listed_files,
    suffixes=(".keras", ".weights.json"),
    writer=FormatWriter(
        _lazy("keras.writer", "write_keras"),
        (".keras",),
        rejects=_lazy("keras.writer", "unsupported"),
        ignores=_lazy("keras.writer", "unused"),
        features=Feature.READS_OPTIMIZER,  # the slots help to tell the order of the weights
        check=_lazy("keras.writer", "check"),
        imports=("ckpt.formats.hdf5.writer",),
    ),
)
NPZ = Driver(
    "npz",
    "NumPy's zip of arrays",
    _is_npz,
    _lazy("npz.reader", "open_npz"),
    suffixes=(".npz",),
    writer=FormatWriter(
        _lazy("npz.writer", "write_npz"), (".npz",), _lazy("npz.writer", "unsupported")
    ),
)
NPY = Driver(
    "npy",
    "NumPy's single array",
    lambda file: _certain(file.head.startswith(b"\x93NUMPY")),
    _lazy("npz.single", "open_npy"),
    export_suffixes=(".npy",),
)
HDF5 = Driver(
    "hdf5",
    "HDF5, with Keras's .h5 and .weights.h5",
    _is_hdf5,
    _lazy("hdf5.plain", "open_hdf5"),
    suffixes=(".h5", ".hdf5"),
    aliases=("h5",),
    writer=FormatWriter(
        _lazy("hdf5.plain", "write_hdf5"),
        (".h5", ".hdf5"),
        check_if_guessed=_lazy("hdf5.plain", "refuse_breaking_keras"),
        imports=("ckpt.formats.hdf5.inherited", "ckpt.formats.hdf5.writer"),
    ),
)
BUNDLE = Driver(
    "bundle",
    "TensorFlow's checkpoints, and the variables of a SavedModel",
    lambda file: _certain(is_index(file)),
    _lazy("bundle.reader", "open_bundle"),
    _lazy("bundle.reader", "bundle_files"),
    manifest_ending=".index",
    claim=claim_variables,
    writer=FormatWriter(
        _lazy("bundle.save", "write_bundle"),
        rejects=_lazy("bundle.writer", "unsupported"),
        features=Feature.SHARDS
        | Feature.SLICES
        | Feature.OBJECT_GRAPH
        | Feature.MANY_WRITERS
        | Feature.BLOCK_CHECKSUMS
        | Feature.INCREMENTAL,
    ),
)
V1 = Driver(
    "v1",
    "TensorFlow's first checkpoint format",
    _is_v1,
    _lazy("tf_v1.reader", "open_v1"),
    _lazy("tf_v1.reader", "v1_files"),
)

#: The formats in the order in which they are asked. A bundle and V1 may need a second read, at the
#: file's end. A SavedModel's graph comes after its variables.
BUILT_IN = (
    *TRAINERS,
    SAFETENSORS,
    TORCH,
    PT2,
    DCP,
    KERAS,
    NPZ,
    NPY,
    PICKLE,
    HDF5,
    T5X,
    ORBAX,
    FLAX,
    ONNX,
    TFLITE,
    GGUF,
    BUNDLE,
    V1,
    GRAPH,
)
