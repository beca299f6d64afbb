"""Opening an Orbax folder: one tree, or a step with a subfolder for each item.

A tree's `_METADATA` lists each leaf's route and type. Its array has the route, joined by dots, as
its name. Older versions keep the nesting and the small arrays in a Flax file, `checkpoint`.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec

from ckpt.core.limits import MAX_NESTING
from ckpt.core.source import Source
from ckpt.errors import FailedPreconditionError
from ckpt.formats.common.nested import LOST, NestedSource, StoredArray, described, unreadable
from ckpt.formats.common.notes import Notes
from ckpt.formats.flax.scan import scan
from ckpt.formats.orbax import (
    AGGREGATE_FILE,
    COMMIT_FILE,
    IN_SEQUENCE,
    KEYS_FILE,
    NOT_RESTORED,
    NOTES,
    OCDBT_FILE,
    ONLY_ITEM,
    STEP_FILE,
    STRINGS_FILE,
    TREE_FILE,
    UNFINISHED,
    files_below,
    is_added_item,
)
from ckpt.formats.orbax.ocdbt import open_ocdbt
from ckpt.formats.orbax.stores import FileRange, Store, plain_files, read, read_json
from ckpt.formats.orbax.zarr import Arrays, as_model
from ckpt.frameworks.objects.jax import KEY
from ckpt.fs.location import Location
from ckpt.storage.options import ReadOptions
from ckpt.storage.reading.extents import Extent
from ckpt.storage.threads import each
from ckpt.storage.versioned_files import VersionedFile

_PLACEHOLDER = "PLACEHOLDER://"
_EMPTY: dict[str, Any] = {"None": None, "NamedTuple": None, "Dict": {}, "List": [], "Tuple": ()}
_JSON_ITEMS = ("metadata", "data.json")
_MARKS = {COMMIT_FILE, STEP_FILE}
_ARRAY_TYPES = {"jax.Array", "np.ndarray", "scalar"}


class _Key(msgspec.Struct):
    key: str | int
    key_type: int


class _Type(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Entry(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Type


class _TreeMetadata(msgspec.Struct):
    tree_metadata: dict[str, _Entry]
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False
    notes: str | None = msgspec.field(default=None, name=NOTES)


class _ArrayFacts(msgspec.Struct):
    param_name: str
    ext_metadata: dict[str, Any] | None = None


class _ArrayList(msgspec.Struct):
    array_metadatas: list[dict[str, _ArrayFacts]]


class _StepMetadata(msgspec.Struct):
    item_handlers: dict[str, Any] | str | None = None


class _Sequence(dict[str, Any]):
    """A list while it is being built."""


def open_orbax(manifest: VersionedFile, options: ReadOptions) -> Source:
    folder = manifest.location.parent
    if not options.salvage and UNFINISHED in folder.name + folder.parent.name:
        raise FailedPreconditionError(
            f"{folder} is a save that Orbax has not finished; open another step, "
            "or keep what is there with `ckpt convert --salvage`"
        )
    source = NestedSource(manifest, "orbax", options)
    nested: Any = {}
    with manifest.reading(), source.parsing(manifest.location):
        is_step = manifest.location.name == STEP_FILE
        nested = _step(source, folder) if is_step else _item(source, folder)
    opened = source.holding(nested if isinstance(nested, dict | list) else {ONLY_ITEM: nested})
    if source.notes is None:
        opened.about = replace(opened.about, simplified={"Orbax's shardings and handlers"})
    return opened


def _json(source: NestedSource, folder: Location, name: str) -> Any:
    if (value := plain_files(folder)(name)) is None:
        raise ValueError(f"{folder / name} is missing")
    return read_json(value, source.note_trailing)


def _step(source: NestedSource, folder: Location) -> Any:
    handlers = as_model(_json(source, folder, STEP_FILE), _StepMetadata).item_handlers
    listing = folder.scan()
    names = [name for name, stat in listing.items() if stat.is_dir]
    is_old_tree = AGGREGATE_FILE in listing and AGGREGATE_FILE not in names
    if isinstance(handlers, str) or is_old_tree or OCDBT_FILE in listing:
        return _item(source, folder)
    listed = {*(handlers or names)}
    unlisted = {*names} - listed - NOT_RESTORED
    added = {name for name in unlisted if is_added_item(name, (folder / name).children())}
    wanted, items = sorted((listed | added) - NOT_RESTORED), {}
    for name in wanted:
        with source.parsing(f"{folder}: the item {name!r}"):
            if name not in names or UNFINISHED in name:
                raise ValueError("it is missing or unfinished")
            items[name] = _item(source, folder / name)
    if not wanted:
        raise ValueError("its folder has no items")
    if wanted == list(items) == [ONLY_ITEM]:
        return items[ONLY_ITEM]
    source.notes = None  # they are of one item, and not of the whole
    return items


def _item(source: NestedSource, folder: Location) -> Any:
    listing = folder.scan()
    files = {name for name, stat in listing.items() if not stat.is_dir} - _MARKS
    if TREE_FILE in files:
        return _tree(source, folder, AGGREGATE_FILE in files, KEYS_FILE.split("/")[0] in listing)
    if AGGREGATE_FILE in files:
        return _aggregate(source, folder, _arrays(source, folder, None, True))
    if len(files) == 1 and (name := min(files)) in _JSON_ITEMS:
        return _json(source, folder, name)
    others = [file for file in files_below(folder) if file.name not in _MARKS]
    if OCDBT_FILE not in files and any(file.name == TREE_FILE for file in others):
        # It is made of items itself, as a random key is.
        inner = {
            name: _raw(source, folder / name) if name in files else _item(source, folder / name)
            for name in sorted(listing.keys() - _MARKS)
        }
        source.notes = None
        return inner
    if not others or any(file.name in (OCDBT_FILE, ".zarray", "zarr.json") for file in others):
        raise ValueError(f"{folder / TREE_FILE} is missing")
    # Only its own handler knows what the item means, so its files are kept as they are.
    return {file.path[len(folder.path) :].strip("/"): _raw(source, file) for file in others}


def _raw(source: NestedSource, file: Location) -> StoredArray:
    extent = Extent(source.number_of(file), 0, file.stat().size)
    return StoredArray(described("uint8", [extent.size]), lambda: [extent])


def _arrays(source: NestedSource, folder: Location, ocdbt: bool | None, omits_fill: bool) -> Arrays:
    store: Store = plain_files(folder)
    manifest = None if ocdbt is False else store(OCDBT_FILE)
    if isinstance(manifest, FileRange):
        store = open_ocdbt(manifest, source.parsing, source.note_trailing)
    return Arrays(store, source.number_of, source.note_trailing, source.verify, omits_fill)


def _aggregate(source: NestedSource, folder: Location, arrays: Arrays) -> dict[Any, Any]:
    def resolve(value: Any) -> Any:
        if not isinstance(value, str) or not value.startswith(_PLACEHOLDER):
            return value
        name = value.removeprefix(_PLACEHOLDER)
        with source.parsing(f"{folder}: {name!r}"):
            return arrays.named(name)
        return LOST

    with closing(VersionedFile(folder / AGGREGATE_FILE)) as file:
        return scan(file, source, resolve)


def _tree(source: NestedSource, folder: Location, has_aggregate: bool, has_facts: bool) -> Any:
    metadata = as_model(_json(source, folder, TREE_FILE), _TreeMetadata)
    entries: list[_Entry] = list(metadata.tree_metadata.values())
    omits_fill = not metadata.store_array_data_equal_to_fill_value
    arrays = _arrays(source, folder, metadata.use_ocdbt, omits_fill)
    types = [entry.value_metadata for entry in entries]
    strings: dict[str, str] = {}
    if any(kind.value_type == "string" and not kind.skip_deserialize for kind in types):
        with source.parsing(folder / STRINGS_FILE):
            strings = as_model(_json(source, folder, STRINGS_FILE), dict[str, str])
    inline = has_aggregate and any(t.skip_deserialize and t.value_type not in _EMPTY for t in types)
    aggregate = _aggregate(source, folder, arrays) if inline else {}
    random_keys = _random_keys(source, folder) if has_facts else {}
    if metadata.notes is not None:
        source.notes = Notes.decode(metadata.notes, folder / TREE_FILE)

    def leaf(entry: _Entry) -> Any:
        route, kind = [str(key.key) for key in entry.key_metadata], entry.value_metadata.value_type
        name = ".".join(route)
        if kind in _EMPTY:
            return _EMPTY[kind]
        with source.parsing(f"{folder}: {name!r}"):
            if entry.value_metadata.skip_deserialize:
                return _at(aggregate, route)
            if kind == "string":
                return _at(strings, [name])
            if kind not in _ARRAY_TYPES and not arrays.has(name):
                return unreadable(f"only its own handler knows the type {kind[:80]!r}")
            array = arrays.named(name)
            if name in random_keys:
                return replace(array, types=(f"{KEY}:{random_keys[name]}", "jax"))
            is_number = kind == "scalar" and array.info.dtype.is_numeric
            return replace(array, kind=array.info.dtype.kind) if is_number else array
        return LOST

    # Threads pay only where each array's description is a request.
    near = source.files.pinned or metadata.use_ocdbt
    return _nested(entries, list(map(leaf, entries)) if near else each(leaf, entries, folder))


def _random_keys(source: NestedSource, folder: Location) -> dict[str, str]:
    """The algorithm of each array that is a random key."""
    with source.parsing(folder / KEYS_FILE):
        value = plain_files(folder)(KEYS_FILE)
        if value is not None and b"random_key_impl" in (text := read(value)):
            listed = as_model(read_json(text, source.note_trailing), _ArrayList).array_metadatas
            return {
                facts.param_name: str(algorithm)
                for entry in listed
                for facts in entry.values()
                if (algorithm := (facts.ext_metadata or {}).get("random_key_impl"))
            }
    return {}


def _at(nested: Any, route: list[str]) -> Any:
    for name in route:
        if isinstance(nested, list):
            nested = {str(position): item for position, item in enumerate(nested)}
        if not isinstance(nested, dict) or name not in nested:
            raise ValueError("its value is missing")
        nested = nested[name]
    return nested


def _nested(entries: list[_Entry], leaves: list[Any]) -> Any:
    top: dict[str, Any] = {}
    branches = set()
    for entry, leaf in zip(entries, leaves, strict=True):
        if len(entry.key_metadata) > MAX_NESTING:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        parent, name = top, ""
        for key in entry.key_metadata:
            if name not in parent:
                parent[name] = _Sequence() if key.key_type == IN_SEQUENCE else {}
                branches.add(id(parent[name]))
            elif id(parent[name]) not in branches:
                raise ValueError(f"{name!r} is both a value and a container")
            parent, name = parent[name], str(key.key)
        if name in parent:
            raise ValueError(f"it lists {name!r} twice")
        parent[name] = leaf
    return _with_lists(top.get("", {}))


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    positions = list(map(str, range(len(value))))
    if isinstance(value, _Sequence) and value.keys() == set(positions):
        return [_with_lists(value[position]) for position in positions]
    return {name: _with_lists(child) for name, child in value.items()}
