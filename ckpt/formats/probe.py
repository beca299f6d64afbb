"""What a file is, told from its bytes. Its name only helps to word an error."""

from __future__ import annotations

import re
from contextlib import closing
from typing import Literal

from ckpt.errors import DataLossError, Error, UnimplementedError
from ckpt.fs.location import Location
from ckpt.storage.impostors import HEAD_BYTES, what_is
from ckpt.storage.versioned_files import VersionedFile
from ckpt.tensorflow import table

Kind = Literal[
    "bundle",
    "v1",
    "safetensors",
    "safetensors shards",
    "npz",
    "hdf5",
    "keras archive",
    "keras shards",
    "torch",
    "torch shards",
    # These three only lead to a checkpoint.
    "state",
    "zip",
    "tar",
]

#: Added to a checkpoint's name, it names the list of its shards.
LIST_ENDING = ".index.json"

_PEEK_BYTES = 8192
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = (0, 512, 1024, 2048, 4096)  # after a user block
_OLD_TORCH_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # a pickled integer
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ\x00")

_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
#: A table's first entry has the empty key, and a value that differs between V1 and a bundle.
_FIRST_ENTRY = re.compile(rb"\x00\x00" + _VARINT + rb"([\x08\x0a])")
_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe)?[\s\x00]*\{")
_TORCH_SHARD = re.compile(rb'"weight_map"\s*:\s*\{\s*"[^"]*"\s*:\s*"[^"]*\.(bin|pth?)"')
#: From protocol 2 on a pickle has a version; before, it usually starts with a container or a class.
_PICKLE = rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\x00\x01]|c[\w.]+\n\w+\n[pq]"

ORBAX = (
    "an Orbax, Flax or T5X checkpoint, which is not supported; "
    "restore it with that library and pass the tree to ckpt.save"
)
_UNSUPPORTED = {
    _PICKLE: "a Python pickle, which is not supported, since loading one can run any code; "
    "if you trust it, unpickle it yourself and pass the arrays to ckpt.save",
    rb"\x93NUMPY": "a single NumPy array, which is not supported; read it with numpy.load",
    rb"GGUF": "a GGUF model, which is not supported; use the checkpoint it was made from",
    rb"....TFL3": "a TensorFlow Lite model, which is not supported; "
    "use the checkpoint it was made from",
    rb"\x0a" + _VARINT + rb"\x0a" + _VARINT + rb"[ -~]+\x12|node \{": "a TensorFlow graph, such "
    "as a frozen graph, which is not supported; use the checkpoint or SavedModel it was made from",
    rb"\x08[\x01-\x20]\x12" + _VARINT + rb"[ -~]{3}": "an ONNX model, which is not supported; "
    "use the checkpoint it was made from",
    rb"([\x81-\x8f]|\xde..)[\xa1-\xbf][ -~]": ORBAX,  # a msgpack map with a name as its first key
}


def kind_of(location: Location) -> Kind:
    """Raises, saying what the file is instead, unless it holds or leads to a checkpoint."""
    with closing(VersionedFile(location)) as snapshot:
        file, size = snapshot.file, snapshot.size
        head = file.read(0, min(size, _PEEK_BYTES))
        if kind := _by_signature(head, snapshot):
            return kind
        is_table = size > 48 and file.read(size - 8, 8) == table.MAGIC
    first_entry = _FIRST_ENTRY.match(head)
    if is_table and first_entry and first_entry[1] == b"\x08":
        raise DataLossError(
            f"{location} is the index of a bundle under another name; "
            "name it PREFIX.index, after its PREFIX.data-... files"
        )
    if is_table or (first_entry and first_entry[1] == b"\x0a"):
        return "v1"
    if description := what_is(head[:HEAD_BYTES]):
        raise DataLossError(f"{location} is not a checkpoint: it is {description}")
    return _by_text(head, location)


def _by_signature(head: bytes, file: VersionedFile) -> Kind | None:
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _kind_of_zip(file)
    if head.startswith(b"\x80") and _OLD_TORCH_MAGIC in head[:32]:
        return "torch"
    if head[257:262] == b"ustar" or head.startswith(_COMPRESSED):
        return "tar"
    if any(head.startswith(_HDF5_MAGIC, offset) for offset in _HDF5_OFFSETS):
        return "hdf5"
    return None


def _kind_of_zip(file: VersionedFile) -> Kind:
    from ckpt.storage.zip import read_directory

    names = [member.name for member in read_directory(file).members]
    if any(name.partition("/")[2] == "data.pkl" for name in names):
        return "torch"
    if "config.json" in names and any(name.startswith("model.weights.") for name in names):
        return "keras archive"
    is_array = [name.endswith(".npy") for name in names]
    if all(is_array) or (any(is_array) and file.location.name.lower().endswith(".npz")):
        return "npz"
    return "zip"


def _by_text(head: bytes, location: Location) -> Kind:
    name, text = location.name.lower(), head.replace(b"\0", b"")  # as good for UTF-16
    if name.endswith(LIST_ENDING) or (_JSON.match(head) and b'"weight_map"' in text):
        if b'.weights.h5"' in text or name.endswith(".weights.json"):
            return "keras shards"
        return "torch shards" if _TORCH_SHARD.search(text) else "safetensors shards"
    if b"model_checkpoint_path" in text:
        return "state"
    if error := _unsupported(head, location):
        raise error
    if name in ("checkpoint", "checkpoint.txt"):
        return "state"
    raise DataLossError(
        f"{location} is not a checkpoint, or its start is damaged: it begins with {head[:16]!r}. "
        "ckpt reads TensorFlow bundles, SavedModels and V1 files, safetensors, npz, HDF5, Keras "
        "and PyTorch"
    )


def _unsupported(head: bytes, location: Location) -> Error | None:
    for pattern, description in _UNSUPPORTED.items():
        if re.match(pattern, head, re.DOTALL):
            return UnimplementedError(f"{location} is {description}")
    return None
