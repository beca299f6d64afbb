"""The formats that can be written: which one a name asks for, and what each cannot hold."""

from __future__ import annotations

import posixpath
from importlib import import_module
from typing import NamedTuple

from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.source import Source
from ckpt.edits.rekey import selected
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.file_names import delete_bundle, index_file
from ckpt.formats.bundle.writer import write_bundle
from ckpt.formats.folders import is_file, is_prefix
from ckpt.formats.probe import LIST_ENDING
from ckpt.fs.location import Location
from ckpt.storage.options import SaveOptions
from ckpt.storage.single_file import taken
from ckpt.tensorflow.state_file import STATE_FILE


class _Format(NamedTuple):
    """Where a writer lives. Its module also has `unsupported`, and loads on first use."""

    module: str
    writer: str
    suffixes: tuple[str, ...] = ()


_FILE_FORMATS = {
    "safetensors": _Format(
        "safetensors.writer", "write_safetensors", (".safetensors", ".safetensors.index.json")
    ),
    "npz": _Format("npz.writer", "write_npz", (".npz",)),
    "hdf5": _Format("hdf5.plain", "write_hdf5", (".h5", ".hdf5")),
    "torch": _Format("torch.state_dict", "write_torch", (".pt", ".pth")),
    "keras": _Format("keras.writer", "write_keras"),
}
FORMATS = ("bundle", *_FILE_FORMATS)

_OTHER_NAMES = {"h5": "hdf5", "pt": "torch", "pth": "torch", "pytorch": "torch"}

#: Suffixes that promise something other than a bundle, and what to do instead.
_REFUSED = {
    ".keras": "a whole Keras model, which ckpt cannot write; for weights that Keras loads, "
    "end the name in .h5 and pass format='keras' (--format keras)",
    ".bin": "no one format; for a PyTorch state dict pass format='torch' (--format torch)",
    ".npy": "a single NumPy array; end the name in .npz",
    ".gguf": "GGUF, which ckpt cannot write; try .safetensors",
    ".onnx": "an ONNX model, which ckpt cannot write; try .safetensors",
    ".zarr": "Zarr, which ckpt cannot write; try .h5",
    ".pb": "a TensorFlow graph, which ckpt cannot write; drop the suffix to write a bundle",
    ".index": "one file of a bundle; drop the suffix to name the bundle's prefix",
}


def format_for(path: str, format: str | None = None) -> str:
    """The format to write: the one asked for, or the one that the path, as typed, promises."""
    name = posixpath.basename(path.replace("\\", "/")).lower()
    if name in ("", ".", ".."):  # the path is not shown: as typed, it may hold a password
        raise InvalidArgumentError(
            "the destination names a folder; add a name, such as model.ckpt or model.safetensors"
        )
    if format is not None:
        wanted = str(format).lower()
        if (wanted := _OTHER_NAMES.get(wanted, wanted)) not in FORMATS:
            raise InvalidArgumentError(
                f"cannot write the format {format!r}; choose from {', '.join(FORMATS)}"
            )
        return wanted
    for suffix, promise in _REFUSED.items():
        if name.endswith(suffix):
            raise InvalidArgumentError(
                f"a name that ends in {suffix} stands for {promise}. To keep the name, choose a "
                f"format with format= (--format): {', '.join(FORMATS)}"
            )
    matches = (format for format, spec in _FILE_FORMATS.items() if name.endswith(spec.suffixes))
    return next(matches, "bundle")


def unsupported(source: Source, format: str) -> dict[str, str]:
    """The keys that keep a source from being written in a format, each with the reason."""
    return {key: why for key, why in _misfits(source, format).items() if key != OBJECT_GRAPH_KEY}


def check_target(target: Location, format: str, options: SaveOptions) -> None:
    """Raise whatever refusal of `write_source` can be known without the tensors."""
    if options.max_shard_size is not None and format not in ("bundle", "safetensors"):
        raise InvalidArgumentError(
            f"{target}: {format} is always one file; drop max_shard_size (--max-shard-size), "
            "or write a bundle or safetensors"
        )
    if options.overwrite:
        return
    # Whatever this name opens would be replaced or hidden, in any format.
    files = [index_file(target), target, target.with_ending(LIST_ENDING)]
    if format == "bundle" and target.name == STATE_FILE:
        files.remove(target)
    if format == "safetensors" and target.name.lower().endswith(LIST_ENDING):
        files.append(target.parent / target.name[: -len(LIST_ENDING)])
    for file in filter(is_file, files):
        raise taken(file)


def write_source(source: Source, target: Location, format: str, options: SaveOptions) -> None:
    check_target(target, format, options)
    if format == "bundle":
        write_bundle(source, target, options)
        return
    if misfits := _misfits(source, format):
        if misfits.keys() != {OBJECT_GRAPH_KEY}:
            raise refusal(unsupported(source, format), format, target)
        source = selected(source, None, OBJECT_GRAPH_KEY)
    spec = _FILE_FORMATS[format]
    getattr(import_module(f"ckpt.formats.{spec.module}"), spec.writer)(source, target, options)
    # A bundle with this prefix would be opened in place of the new file.
    if is_prefix(target):
        delete_bundle(target)


def refusal(misfits: dict[str, str], format: str, target: object) -> InvalidArgumentError:
    """The error that lists all that `unsupported` found."""
    count = "1 tensor" if len(misfits) == 1 else f"{len(misfits)} tensors"
    lines = "".join(f"\n  {key!r}: {why}" for key, why in sorted(misfits.items()))
    return InvalidArgumentError(
        f"{target}: {format} cannot hold {count}:{lines}\nNothing was written. Leave them out "
        "with --skip-unsupported or --exclude (in Python, exclude=), or write a bundle."
    )


def _misfits(source: Source, format: str) -> dict[str, str]:
    if format == "bundle":
        return {}
    return dict(import_module(f"ckpt.formats.{_FILE_FORMATS[format].module}").unsupported(source))
