"""Writing the zip file of `torch.save` in one pass, without PyTorch.

ckpt's notes are an attribute of the saved `OrderedDict`, as PyTorch's own `_metadata` is.
"""

from __future__ import annotations

import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from ckpt.core.collector import collector_paused
from ckpt.core.dtypes import BY_NAME, STRING, bytes_of
from ckpt.core.limits import MAX_UNFOLDED_VALUES
from ckpt.core.source import Source, TensorInfo, stream
from ckpt.core.tree.containers import Place
from ckpt.core.tree.nodes import Leaf, Reviver, stored_leaves
from ckpt.core.tree.value import Tree
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.formats.common.notes import Notes, split_object_graph
from ckpt.formats.torch.named_optimizers import with_named_parameters
from ckpt.formats.torch.pickler import (
    DictConfig,
    DictConfigClass,
    ListConfig,
    Numbers,
    Placeholder,
    TorchName,
    pickled,
)
from ckpt.formats.torch.source import COUNTER, flattened, note_counter
from ckpt.formats.torch.values import NOTES
from ckpt.frameworks.in_memory import InMemory
from ckpt.fs.location import Location
from ckpt.storage.block_sums import copier_for
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import SaveOptions
from ckpt.storage.zip_writer import ZipWriter

_LACKED = {"float8_e4m3b11fnuz", "float4_e2m1fn", "int4", "uint4", "int2", "uint2", "variant"}
_LACKED |= {"float6_e2m3fn", "float6_e3m2fn"}
#: Long lists beyond so many numbers in all stay tensors, or the file could not be read.
_MOST_LISTED = MAX_UNFOLDED_VALUES // 2
_CONFIGS: dict[type, type] = {dict: DictConfig, list: ListConfig, str: DictConfigClass}
_ALIGNMENT = 64  # as PyTorch's own, for `mmap=True`
_COPIED_BYTES = 16 << 10  # a copy of so few is quicker to make than a view
_VALUES = itemgetter(1)

#: A storage's name, its size and its bytes.
Storage = tuple[str, int, Iterable[bytes | memoryview]]


def unsupported(source: Source) -> dict[str, str]:
    return {
        key: f"PyTorch has no {info.dtype} tensors"
        for key, info in source.infos().items()
        if info.dtype.name in _LACKED or (info.dtype is STRING and info.shape)
    }


def write_torch(source: Source, target: Location, options: SaveOptions) -> None:
    with suppress(DataLossError):  # the tensors still convert if their nesting is damaged
        source = with_named_parameters(source, numbered_too=False)
    infos, (index, numbers) = source.infos(), _index_of(source)
    size_hint = len(index) + sum(infos[key].nbytes + 256 for key in numbers) + 1024
    with new_file(target, options, size_hint) as file:
        archive = ZipWriter(file, copier_for(source), _ALIGNMENT)
        write_archive(archive, index, storages_of(source, numbers))


@collector_paused()
def _index_of(source: Source) -> tuple[bytes, dict[str, str]]:
    """The pickle, and the name of the storage for each key that gets one."""
    keys, graph = split_object_graph(source)
    infos, ties = source.infos(), source.ties()
    leaves = _values_in_pickle(source, keys)
    #: For each storage: its number, and the key whose values it gets.
    storages: dict[str, tuple[str, str]] = {}
    for key in (key for key in keys if key not in leaves):
        number, _ = storages.setdefault(ties.get(key, key), (str(len(storages)), key))
        leaves[key] = Placeholder(infos[key], number)
    index = pickled(_saved(source, {key: leaves[key] for key in keys}, graph))
    return index, {key: number for number, key in storages.values()}


def write_archive(archive: ZipWriter, pickle: bytes, storages: Iterable[Storage]) -> None:
    for name, data in {"data.pkl": pickle, "byteorder": b"little", "version": b"3\n"}.items():
        archive.add(f"archive/{name}", len(data), [data])
    for name, size, elements in storages:
        archive.add(f"archive/data/{name}", size, elements)
    archive.finish()


def storages_of(source: Source, names: Mapping[str, str]) -> Iterator[Storage]:
    for key, info, chunks in stream(source, names):
        as_bytes: Any = np.ndarray.tobytes if info.nbytes <= _COPIED_BYTES else bytes_of
        yield names[key], info.nbytes, map(as_bytes, map(_VALUES, chunks))


def _values_in_pickle(source: Source, keys: list[str]) -> dict[str, Any]:
    """The strings and settings, which have no storage."""
    infos, room = source.infos(), _MOST_LISTED
    wanted = dict.fromkeys(key for key in keys if not infos[key].dtype.is_numeric)
    packed = {}
    with suppress(DataLossError):
        root = source.about.tree.root(source.name)
        for leaf in stored_leaves(root) if root else ():
            if leaf.kind == "array" or leaf.key is None or leaf.key not in infos:
                continue
            if not (info := infos[leaf.key]).shape:
                wanted[leaf.key] = None
            elif (kind := _packed_kind(leaf, info)) and (room := room - info.size) >= 0:
                wanted[leaf.key], packed[leaf.key] = None, kind
    arrays = zip(wanted, source.borrow(list(wanted)), strict=True)
    return {k: Numbers(packed[k](array.tolist())) if k in packed else array for k, array in arrays}


def _packed_kind(leaf: Leaf, info: TensorInfo) -> type | None:
    is_exact = len(info.shape) == 1 and info.size and info.dtype in ("bool", "int64", "float64")
    return {"list": list, "tuple": tuple}.get(leaf.types[-1]) if is_exact and leaf.types else None


def _saved(source: Source, leaves: dict[str, Any], graph: bytes | None) -> Any:
    """The object for the pickle, with notes if it would not be read back as it is."""
    nested, saved, implied_tree = _nested(source, leaves)
    infos, tree = source.infos(), source.about.tree
    plain = {k: v for k, v in saved.items() if type(v) not in (Placeholder, Numbers)}
    implied = {key: info.dtype for key, info in InMemory(plain).infos().items()}
    dtypes = {
        key: dtype.name
        for key in saved
        if (dtype := infos[key].dtype).kind == "quantized" or implied.get(key, dtype) is not dtype
    }
    notes = Notes(dict(source.about.metadata), tree.to_json(), {}, dtypes, graph)
    if not replace(notes, structure=None) and _is_implied(tree, implied_tree, saved):
        return nested
    if not isinstance(nested, OrderedDict):
        nested = OrderedDict(nested if isinstance(nested, dict) else saved)
    setattr(nested, NOTES, notes.encode())
    return nested


def _is_implied(tree: Tree, implied: Tree, keys: Iterable[str]) -> bool:
    """Whether a reader would find the same tree with no notes."""
    with suppress(DataLossError):
        root = tree.root("the checkpoint")
        # The usual answer, without the cost of encoding both.
        if root and any(leaf.types[-1:] == ("torch",) for leaf in stored_leaves(root)):
            return False
    return implied.listing(keys) == tree.listing(keys)


def _nested(source: Source, leaves: dict[str, Any]) -> tuple[Any, dict[str, Any], Tree]:
    """The saved nesting, unless it would be read back under other keys, as TF2's would. With it
    come the leaves and the tree that a reader would find."""
    with suppress(InvalidArgumentError, DataLossError):
        nested = source.about.tree.unflatten(leaves, source.name, Classes())
        saved, tree = flattened(nested, _as_read, Placeholder)
        if saved.keys() == leaves.keys():
            return nested, saved, tree
    return leaves, *flattened(leaves, _as_read, Placeholder)


class Classes(Reviver):
    def revived(self, types: tuple[str, ...], value: Any) -> Any:
        if types == ("omegaconf",) and type(value) in _CONFIGS:
            return _CONFIGS[type(value)](value)
        if types[-1] in ("torch.dtype", "torch.device") and _is_torch_name(types[-1], value):
            return TorchName(value)
        return Counter(value) if types[-1] == COUNTER and type(value) is dict else value


def _is_torch_name(kind: str, value: Any) -> bool:
    """A file's text must not become the name of just any function in a pickle."""
    if kind == "torch.device":
        return type(value) is str and bool(
            re.fullmatch(r"(cpu|cuda|meta|mps|xpu|xla)(:\d+)?", value)
        )
    name = value.removeprefix("torch.") if type(value) is str else ""
    return name != value and name in BY_NAME and name not in _LACKED and BY_NAME[name].is_numeric


def _as_read(place: Place) -> None:
    note_counter(place)
    if isinstance(place.value, np.ndarray):
        place.value = place.value.item()
