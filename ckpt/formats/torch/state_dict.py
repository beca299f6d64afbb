"""PyTorch state dicts, through PyTorch itself. A file is read whole when it is opened.

ckpt's notes are an attribute of the saved `OrderedDict`, as PyTorch's own `_metadata` is.
"""

from __future__ import annotations

import io
import pickle
import re
import warnings
from collections import OrderedDict
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME, STRING, Array, DType
from ckpt.core.keys import OBJECT_GRAPH_KEY, some
from ckpt.core.source import Source, SourceInfo, TensorInfo
from ckpt.core.tree.containers import map_leaves, require_bounded
from ckpt.core.tree.value import Tree, flatten
from ckpt.errors import DataLossError, InvalidArgumentError, UnimplementedError
from ckpt.formats.notes import Notes, split_object_graph
from ckpt.formats.shard_sets import open_shards, read_shard_list
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.tensor import SlicedTensor
from ckpt.frameworks.torch import array_as_torch
from ckpt.frameworks.values import as_value
from ckpt.fs.location import Location, NewFile
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import ReadOptions, SaveOptions
from ckpt.storage.versioned_files import VersionedFile
from ckpt.storage.zip import check_members

_NOTES = "_ckpt"
_BUFFER_BYTES = 64 << 10
_LACKED = {"float8_e4m3b11fnuz", "float4_e2m1fn", "int4", "uint4", "int2", "uint2", "variant"}
_LACKED |= {"float6_e2m3fn", "float6_e3m2fn"}


def _torch(where: Location) -> Any:
    try:
        import torch
    except ImportError:
        raise UnimplementedError(
            f"{where}: a PyTorch file needs PyTorch, which is not installed: pip install torch"
        ) from None
    if torch.__version__ < "2.6":  # compared as a version
        raise UnimplementedError(
            f"{where}: before version 2.6 PyTorch may run code from a file even with weights_only; "
            "pip install --upgrade torch"
        )
    return torch


def open_torch(snapshot: VersionedFile, options: ReadOptions) -> Source:
    location, verify = snapshot.location, options.verify
    torch = _torch(location)
    with closing(snapshot):
        checksummed = snapshot.file.read(0, 2) == b"PK" and check_members(snapshot, verify)
        saved = _unpickle(torch, snapshot)
    text = getattr(saved, _NOTES, None) if isinstance(saved, OrderedDict) else None
    notes = None if text is None else Notes.decode(text, location)
    try:
        require_bounded(saved)
        nested = {"tensor": saved} if isinstance(saved, torch.Tensor) else saved
        leaves, tree = flatten(map_leaves(nested, _as_leaf))
        if notes is not None:
            tree = Tree.from_json(notes.structure)
            for key in notes.dtypes.keys() & leaves.keys():
                leaves[key] = _retyped(as_value(key, leaves[key]), BY_NAME[notes.dtypes[key]])
            if notes.object_graph is not None:
                leaves[OBJECT_GRAPH_KEY] = notes.object_graph
        source = InMemory(leaves, tree)
    except (ValueError, TypeError, OverflowError) as error:
        problem = str(error).replace("cannot save", "cannot read")
        raise UnimplementedError(f"{location} is not a plain state dict: {problem}") from error
    metadata = notes.metadata if notes else {}
    source.about = SourceInfo(str(location), "torch", metadata, tree, checksummed and verify)
    return source


def open_torch_shards(snapshot: VersionedFile, options: ReadOptions) -> Source:
    """`pytorch_model.bin.index.json`, which has the form of safetensors' list."""
    with closing(snapshot):
        location, files = snapshot.location, read_shard_list(snapshot)
    source = open_shards(location, "torch", files.values(), partial(open_torch, options=options))
    if absent := files.keys() - source.infos().keys():
        raise DataLossError(
            f"{location} lists {some(sorted(absent))}, which its shards lack; "
            "the files may come from different saves"
        )
    return source


def _unpickle(torch: Any, snapshot: VersionedFile) -> Any:
    with snapshot.lend("a PyTorch file") as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about PyTorch's own internals
        try:
            buffered = io.BufferedReader(stream, _BUFFER_BYTES)
            return torch.load(buffered, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if not (code := re.search(r"(?<=GLOBAL )\S+|TorchScript", str(error))):
                raise
            raise UnimplementedError(
                f"{snapshot.location} holds more than tensors ({code[0]}), and loading that can "
                "run any code. If you trust it, load it yourself and save only the state_dict()"
            ) from None


def _as_leaf(leaf: Any) -> Any:
    import torch

    if isinstance(leaf, torch.dtype | torch.device):  # as in a training run's settings
        return str(leaf)
    if isinstance(leaf, set):
        return sorted(leaf, key=repr)
    return bytes(leaf) if isinstance(leaf, bytearray) else leaf


def _retyped(value: Any, dtype: DType) -> SlicedTensor:
    if not isinstance(value, np.ndarray) or not dtype.is_numeric:
        raise ValueError(f"its notes call a value {dtype} that cannot be")
    return SlicedTensor(TensorInfo(dtype, value.shape), [value.astype(dtype.dtype, copy=False)])


def unsupported(source: Source) -> dict[str, str]:
    return {
        key: f"PyTorch has no {info.dtype} tensors"
        for key, info in source.infos().items()
        if info.dtype.name in _LACKED or (info.dtype is STRING and info.shape)
    }


def write_torch(source: Source, target: Location, options: SaveOptions) -> None:
    torch, infos = _torch(target), source.infos()
    size_hint = sum(info.nbytes + len(key) + 512 for key, info in infos.items())
    with new_file(target, options, size_hint) as file:
        keys, graph = split_object_graph(source)
        arrays = dict(zip(keys, source.borrow(keys), strict=True))
        nested = map_leaves(_nested(source, arrays), _as_saved)
        leaves, implied_tree = flatten(map_leaves(nested, _as_leaf))
        implied, tree = InMemory(leaves).infos(), source.about.tree
        dtypes = {k: str(infos[k].dtype) for k in keys if implied[k].dtype is not infos[k].dtype}
        notes = Notes(dict(source.about.metadata), tree.to_json(), {}, dtypes, graph)
        if replace(notes, structure=None) or implied_tree.listing(leaves) != tree.listing(leaves):
            nested = OrderedDict(nested if isinstance(nested, dict) else flatten(nested)[0])
            setattr(nested, _NOTES, notes.encode())
        sink = _Sink(file)
        torch.save(nested, sink)
        if sink.failure is not None:
            raise sink.failure


def _nested(source: Source, arrays: dict[str, Array]) -> Any:
    """The saved nesting, unless it would be read back under other keys, as TF2's would."""
    with suppress(InvalidArgumentError, DataLossError):
        nested = source.about.tree.unflatten(arrays, source.name)
        if flatten(nested)[0].keys() == arrays.keys():
            return nested
    return arrays


def _as_saved(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype == object:
        leaf = leaf.item()
    if isinstance(leaf, bytes):
        return leaf or bytearray()  # `weights_only` refuses the pickle of empty bytes
    return array_as_torch(leaf) if isinstance(leaf, np.ndarray) else leaf


class _Sink:
    """Keeps the error of a failed write, which PyTorch would replace with one of its own."""

    def __init__(self, file: NewFile) -> None:
        self._file = file
        self.failure: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        if self.failure is None:
            try:
                self._file.write(memoryview(data).cast("B") if len(data) else b"")
            except BaseException as error:
                self.failure = error
        return len(data)

    def flush(self) -> None:
        """Nothing is held back."""
