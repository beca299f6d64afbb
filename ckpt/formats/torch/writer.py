"""Writing the zip file of `torch.save` in one pass, without PyTorch.

ckpt's notes are an attribute of the saved `OrderedDict`, as PyTorch's own `_metadata` is.
"""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.core.dtypes import STRING, bytes_of, from_numpy
from ckpt.core.source import Source, stream
from ckpt.core.tree.containers import map_leaves
from ckpt.core.tree.value import flatten
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.formats.notes import Notes, split_object_graph
from ckpt.formats.torch.pickler import Placeholder, pickled
from ckpt.formats.torch.values import NOTES
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.location import Location
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import SaveOptions
from ckpt.storage.zip_writer import ZipWriter

_LACKED = {"float8_e4m3b11fnuz", "float4_e2m1fn", "int4", "uint4", "int2", "uint2", "variant"}
_LACKED |= {"float6_e2m3fn", "float6_e3m2fn"}
_ALIGNMENT = 64  # as PyTorch's own, for `mmap=True`


def unsupported(source: Source) -> dict[str, str]:
    return {
        key: f"PyTorch has no {info.dtype} tensors"
        for key, info in source.infos().items()
        if info.dtype.name in _LACKED or (info.dtype is STRING and info.shape)
    }


def write_torch(source: Source, target: Location, options: SaveOptions) -> None:
    keys, graph = split_object_graph(source)
    infos, ties = source.infos(), source.ties()
    leaves = _values_in_pickle(source, keys)
    #: For each storage: its number, and the key whose values it gets.
    storages: dict[str, tuple[str, str]] = {}
    for key in (key for key in keys if key not in leaves):
        number, _ = storages.setdefault(ties.get(key, key), (str(len(storages)), key))
        leaves[key] = Placeholder(infos[key], number)
    numbers = {key: number for number, key in storages.values()}
    index = pickled(_saved(source, {key: leaves[key] for key in keys}, graph))
    size_hint = len(index) + sum(infos[key].nbytes + 256 for key in numbers) + 1024
    with new_file(target, options, size_hint) as file:
        archive = ZipWriter(file, _ALIGNMENT)
        for name, data in {"data.pkl": index, "byteorder": b"little", "version": b"3\n"}.items():
            archive.add(f"archive/{name}", len(data), [data])
        for key, info, chunks in stream(source, numbers):
            elements = (bytes_of(array) for _, array in chunks)
            archive.add(f"archive/data/{numbers[key]}", info.nbytes, elements)
        archive.finish()


def _values_in_pickle(source: Source, keys: list[str]) -> dict[str, Any]:
    """The settings and strings, which have no storage."""
    infos, settings = source.infos(), {}
    with suppress(DataLossError):
        settings = source.about.tree.settings(source.name)
    wanted = [
        key
        for key in keys
        if not infos[key].dtype.is_numeric or (key in settings and not infos[key].shape)
    ]
    return dict(zip(wanted, source.borrow(wanted), strict=True))


def _saved(source: Source, leaves: dict[str, Any], graph: bytes | None) -> Any:
    """The object for the pickle, with notes if it would not be read back as it is."""
    nested = map_leaves(_nested(source, leaves), _as_saved)
    saved, implied_tree = flatten(nested)
    infos, tree = source.infos(), source.about.tree
    plain = InMemory({k: v for k, v in saved.items() if type(v) is not Placeholder}).infos()
    implied = {k: plain[k].dtype if k in plain else from_numpy(infos[k].dtype.dtype) for k in saved}
    dtypes = {key: str(infos[key].dtype) for key in saved if implied[key] is not infos[key].dtype}
    notes = Notes(dict(source.about.metadata), tree.to_json(), {}, dtypes, graph)
    if not replace(notes, structure=None) and implied_tree.listing(saved) == tree.listing(saved):
        return nested
    if not isinstance(nested, OrderedDict):
        nested = OrderedDict(nested if isinstance(nested, dict) else saved)
    setattr(nested, NOTES, notes.encode())
    return nested


def _nested(source: Source, leaves: dict[str, Any]) -> Any:
    """The saved nesting, unless it would be read back under other keys, as TF2's would."""
    with suppress(InvalidArgumentError, DataLossError):
        nested = source.about.tree.unflatten(leaves, source.name)
        if flatten(nested)[0].keys() == leaves.keys():
            return nested
    return leaves


def _as_saved(leaf: Any) -> Any:
    return leaf.item() if isinstance(leaf, np.ndarray) else leaf
