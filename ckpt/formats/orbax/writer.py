"""Writing the folder of Orbax's `StandardCheckpointer`: zarr 2 arrays in an OCDBT database.

A folder whose name is a number is a step of a `CheckpointManager`, with the tree in `default`.
"""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ckpt.core.dtypes import STRING, DType, bytes_of
from ckpt.core.geometry import Shape, runs
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.parsing import dump_json
from ckpt.core.source import CHUNK_BYTES, Source, TensorInfo, stream
from ckpt.core.tree.nodes import Branch, Leaf, Node
from ckpt.formats.common.jax_containers import with_sequences
from ckpt.formats.common.spelled import (
    Spelled,
    long_integers,
    require_distinct_when_dotted,
    unspellable,
)
from ckpt.formats.orbax import (
    COMMIT_FILE,
    IN_MAPPING,
    IN_SEQUENCE,
    KEYS_FILE,
    NOTES,
    ONLY_ITEM,
    STEP_FILE,
    STRINGS_FILE,
    TREE_FILE,
)
from ckpt.formats.orbax.ocdbt_writer import new_database
from ckpt.frameworks.objects.jax import KEY
from ckpt.fs.location import Location
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import SaveOptions

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_LACKED = {"uint2", "uint4", "float6_e2m3fn", "float6_e3m2fn"}
_VALUE_TYPES = {"bool": "scalar", "int": "scalar", "float": "scalar", "str": "string"}

#: The names that lead to a value, each with the code for its container.
_Path = tuple[tuple[str, int], ...]


def unsupported(source: Source) -> dict[str, str]:
    infos = source.infos()
    lacked = [key for key, info in infos.items() if info.dtype.name in _LACKED]
    if texts := [key for key, info in infos.items() if info.dtype is STRING]:
        kinds = source.about.tree.settings(source.name)
        lacked += [key for key in texts if kinds.get(key) != "str" and key != OBJECT_GRAPH_KEY]
    reasons = {key: f"Orbax has no {infos[key].dtype} tensors" for key in lacked}
    return reasons | unspellable(source, "Orbax") | long_integers(source, "Orbax")


def write_orbax(source: Source, draft: Location, options: SaveOptions) -> None:
    is_step = draft.parent.name.isascii() and draft.parent.name.isdecimal()
    spelled = Spelled(with_sequences(source))
    _write_tree(spelled, draft / ONLY_ITEM if is_step else draft, options, draft.parent)
    now = time.time_ns()
    step = {
        "item_handlers": {ONLY_ITEM: _HANDLER} if is_step else _HANDLER,
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
    }
    _write_json(draft / STEP_FILE, step, options)
    for folder in [draft, draft / ONLY_ITEM] if is_step else [draft]:
        _write_text(folder / COMMIT_FILE, "Checkpoint commit was successful", options)


def _write_tree(spelled: Spelled, folder: Location, options: SaveOptions, shown: Location) -> None:
    ends = list(_ends(spelled.root, ()))
    leaves = {node.key: node for _, node in ends if isinstance(node, Leaf) and node.key is not None}
    names = {
        node.key: ".".join(name for name, _ in path)
        for path, node in ends
        if isinstance(node, Leaf) and node.key is not None
    }
    require_distinct_when_dotted(names, shown)
    infos, settings = spelled.source.infos(), spelled.settings()
    texts = {key: value for key, value in settings.items() if isinstance(value, str)}
    arrays = {key: names[key] for key in spelled.source.order() if key not in texts}
    metadata = {
        "tree_metadata": {str(tuple(name for name, _ in p)): _entry(p, node) for p, node in ends},
        "use_ocdbt": bool(arrays),
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,  # or a lost chunk would load as zeros
        NOTES: spelled.notes.encode(),
        # A store may know a file by its content, and a reader must notice another save.
        f"{NOTES}_save_id": uuid.uuid4().hex,
    }
    _write_json(folder / TREE_FILE, metadata, options)
    if texts:
        _write_json(folder / STRINGS_FILE, {names[key]: texts[key] for key in texts}, options)
    if keys := [
        _random_key(names[key], infos[key], name.removeprefix(f"{KEY}:"))
        for key, leaf in leaves.items()
        for name in leaf.types
        if name.startswith(f"{KEY}:")
    ]:
        _write_json(folder / KEYS_FILE, {"array_metadatas": keys}, options)
    if arrays:
        _write_arrays(spelled.source, arrays, folder, options)


def _ends(branch: Branch, path: _Path) -> Iterator[tuple[_Path, Node]]:
    """The leaves and the empty containers."""
    code = IN_MAPPING if branch.kind == "dict" else IN_SEQUENCE
    for name, child in branch.children.items():
        if isinstance(child, Branch) and child.children:
            yield from _ends(child, (*path, (str(name), code)))
        else:
            yield (*path, (str(name), code)), child


def _entry(path: _Path, node: Node) -> dict[str, Any]:
    if isinstance(node, Branch):  # Orbax has None for an empty named tuple
        kind, is_empty = node.kind.title() if node.fields is None else "None", True
    elif is_empty := node.key is None:
        kind = "None"
    else:
        kind = _VALUE_TYPES.get(node.kind, "np.ndarray")
    return {
        "key_metadata": [{"key": name, "key_type": code} for name, code in path],
        "value_metadata": {"value_type": kind, "skip_deserialize": is_empty},
    }


def _random_key(name: str, info: TensorInfo, algorithm: str) -> dict[str, Any]:
    shapes = {"write_shape": info.shape, "chunk_shape": _chunk_shape(info)}
    facts = {"param_name": name, **shapes, "ext_metadata": {"random_key_impl": algorithm}}
    return {"array_metadata": facts}


def _write_arrays(
    source: Source, names: dict[str, str], folder: Location, options: SaveOptions
) -> None:
    infos = source.infos()
    size_hint = sum(infos[key].nbytes + 2 * len(key) + 256 for key in names)
    with new_database(folder, options, size_hint) as database:
        small = stream(source, [key for key in names if infos[key].nbytes <= CHUNK_BYTES])
        for key, name in names.items():
            shape = _chunk_shape(info := infos[key])
            database.put_in_node(f"{name}/.zarray", _zarray(info.dtype, info.shape, shape))
            is_small = info.nbytes <= CHUNK_BYTES
            chunks = next(small)[2] if is_small else source.chunks(key, math.prod(shape))
            for start, array in chunks if info.size else ():
                cell = ".".join([str(at // step) for at, step in zip(start, shape, strict=True)])
                size = math.prod(shape) * info.dtype.itemsize
                database.put(f"{name}/{cell or 0}", bytes_of(array), size)


def _chunk_shape(info: TensorInfo) -> Shape:
    """The last chunk is padded to the size of the others, so they are made about equal."""
    if info.nbytes <= CHUNK_BYTES:
        return info.shape if info.size else tuple(max(size, 1) for size in info.shape)
    largest = next(runs(info.shape, CHUNK_BYTES // info.dtype.itemsize)).shape
    counts = (-(-size // step) for size, step in zip(info.shape, largest, strict=True))
    return tuple(-(-size // count) for size, count in zip(info.shape, counts, strict=True))


@lru_cache(1024)
def _zarray(dtype: DType, shape: Shape, chunk: Shape) -> bytes:
    """NumPy's own dtypes go by their codes, and those of ml_dtypes by name."""
    is_numpys = dtype.dtype.type.__module__ == "numpy"
    array = {
        "zarr_format": 2,
        "dtype": dtype.dtype.str if is_numpys else dtype.name,
        "shape": list(map(int, shape)),
        "chunks": list(map(int, chunk)),
        "order": "C",
        "dimension_separator": ".",
        **dict.fromkeys(["compressor", "fill_value", "filters"]),
    }
    return dump_json(array, "an array's description").encode()


def _write_json(file: Location, value: object, options: SaveOptions) -> None:
    _write_text(file, dump_json(value, f"Orbax's {file.name}"), options)


def _write_text(file: Location, text: str, options: SaveOptions) -> None:
    with new_file(file, options, len(text)) as new:
        new.write(text.encode())
