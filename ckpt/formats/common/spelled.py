"""A source as DCP, Orbax and Flax hold it: a nesting in which each route spells its value's key.

A named tuple is then a dict of its fields, a tied tensor is stored at each of its places, and a
long list has a value for each item. The notes say how to get the source back.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.core.collector import collector_paused
from ckpt.core.composite import Composite, Home
from ckpt.core.dtypes import STRING, Array
from ckpt.core.limits import MAX_NESTING
from ckpt.core.source import Source, TensorInfo
from ckpt.core.tree.nodes import NONE, Branch, Leaf, Name, Node, stored_leaves
from ckpt.core.tree.value import Tree, as_kind
from ckpt.errors import InvalidArgumentError
from ckpt.formats.common.notes import Notes, split_object_graph, with_noted_values
from ckpt.frameworks.in_memory import InMemory

#: The dtypes that Python's own values are stored as. A setting that was cast stays a tensor.
_OF_PYTHON = {"bool", "int64", "uint64", "float64", "complex128", "string"}
#: A longer list stays a tensor, or the result could not be read.
_MOST_ITEMS = 1 << 16


class Spelled:
    """`source` has the values under the keys that `root` spells."""

    @collector_paused()
    def __init__(self, original: Source) -> None:
        keys, graph = split_object_graph(original)
        tree = original.about.tree
        self.notes = Notes(dict(original.about.metadata), tree.to_json(), object_graph=graph)
        infos = original.infos()
        self._original, self._infos = original, {key: infos[key] for key in keys}
        self._homes: dict[str, Home] = {}
        self._items: dict[str, Array] = {}
        self._unplaced = set(keys)
        root = self._branch(tree.root(original.name) or _by_slashes(infos, self._infos), "")
        self.root = self._with_unplaced(root)
        items = InMemory(self._items)
        homes = self._homes | {key: (items, key) for key in self._items}
        about = replace(original.about, tree=Tree(self.root))
        self.source = Composite(about, [original, items], homes)

    def settings(self) -> dict[str, Any]:
        """The values that are no tensors, as Python's."""
        kinds = self.source.about.tree.settings(name := self.source.name)
        arrays = zip(kinds, self.source.borrow(list(kinds)), strict=True)
        return {key: as_kind(kinds[key], array, name) for key, array in arrays}

    def _branch(self, branch: Branch, start: str) -> Branch:
        fields = _fields_of(branch, start)
        kind = branch.kind if fields is None else "dict"
        children: dict[Name, Node] = {}
        for name, child in zip(fields or branch.children, branch.children.values(), strict=True):
            if name is None and fields:  # it holds nothing, and no key tells its name
                continue
            if isinstance(child, Branch):
                children[name] = self._branch(child, f"{start}{name}/")
            elif child.key is None:
                children[name] = child
            elif child.key in self._infos:
                children[name] = self._leaf(child, child.key, f"{start}{name}")
            elif kind != "dict":
                children[name] = NONE
        return replace(branch, kind=kind, children=children)

    def _leaf(self, leaf: Leaf, old: str, new: str) -> Node:
        info = self._infos[old]
        self._unplaced.discard(old)
        self._require_free(new)
        if new != old:
            self.notes.keys[new] = old
        if _is_long_list(leaf, info):
            return self._list(leaf, old, new)
        self._homes[new] = self._original, old
        if info.shape or info.dtype.name not in _OF_PYTHON:
            kind = "array"
        else:
            kind = "bytes" if leaf.kind == "array" and info.dtype is STRING else leaf.kind
        return leaf if (kind, new) == (leaf.kind, old) else Leaf(kind, new, leaf.types)

    def _list(self, leaf: Leaf, old: str, new: str) -> Branch:
        (array,) = self._original.borrow([old])
        self.notes.lists[new] = len(array)
        items = Branch(leaf.types[-1], {})
        for at in range(len(array)):
            self._require_free(key := f"{new}/{at}")
            self._items[key], items.children[at] = array[at, ...], Leaf(leaf.kind, key)
        return items

    def _with_unplaced(self, root: Branch) -> Branch:
        """A tensor that the tree lacks goes at the top, as in `load_tree`."""
        if not self._unplaced:
            return root
        children: dict[Name, Node] = {str(name): child for name, child in root.children.items()}
        for key in filter(self._unplaced.__contains__, self._infos):
            self._require_free(key, children)
            children[key] = self._leaf(Leaf("array", key), key, key)
        return Branch("dict", children)

    def _require_free(self, key: str, taken: Collection[Name] = ()) -> None:
        if key in self._homes or key in self._items or key in taken:
            raise InvalidArgumentError(
                f"{self._original.name}: two values would be saved as {key!r}; rename one"
            )


def unspellable(source: Source, format: str) -> dict[str, str]:
    """The tensors that none of these formats can hold, each with the reason."""
    reasons = {}
    for key, info in source.infos().items():
        if info.dtype.kind in ("quantized", "variant") or (info.dtype is STRING and info.shape):
            reasons[key] = f"{format} has no {info.dtype} tensors"
        elif not key.isascii() and key != key.encode(errors="replace").decode():
            reasons[key] = "its key is not UTF-8"
    return reasons


def long_integers(source: Source, format: str) -> dict[str, str]:
    """The integers that ckpt stores as digits, and that `format` would give back as text."""
    texts = [key for key, info in source.infos().items() if info.dtype is STRING]
    kinds = source.about.tree.settings(source.name) if texts else {}
    why = f"{format} gets no whole numbers beyond int64"
    return {key: why for key in texts if kinds.get(key) == "int"}


def require_distinct_when_dotted(names: dict[str, str], where: object) -> None:
    """`names` has the dotted name for each key."""
    firsts: dict[str, str] = {}
    for key, name in names.items():
        if (first := firsts.setdefault(name, key)) != key:
            raise InvalidArgumentError(
                f"{where}: {first!r} and {key!r} would both be called {name!r}; rename one"
            )


def unspelled(stored: Source, notes: Notes) -> Source:
    """The source that was written, from what the format's reader found."""
    tree = stored.about.tree if notes.structure is None else Tree.from_json(notes.structure)
    stored.about = replace(stored.about, metadata=notes.metadata, tree=tree)
    if notes.keys or notes.lists:
        homes: dict[str, Home] = {key: (stored, key) for key in stored.infos()}
        lists = {}
        for key, length in notes.lists.items():
            items = [f"{key}/{at}" for at in range(min(length, _MOST_ITEMS))]
            if items and all(item in homes and not stored.infos()[item].shape for item in items):
                lists[key] = np.stack(stored.load(items))
                for item in items:
                    del homes[item]
        joined = InMemory(lists)
        homes |= {key: (joined, key) for key in lists}
        homes = {notes.keys.get(key, key): home for key, home in homes.items()}
        stored = Composite(stored.about, [stored, joined], homes)
    return with_noted_values(stored, [notes])


def _is_long_list(leaf: Leaf, info: TensorInfo) -> bool:
    is_packed = leaf.kind != "array" and leaf.types[-1:] in (("list",), ("tuple",))
    is_exact = info.dtype in ("bool", "int64", "float64") if is_packed else False
    return is_exact and len(info.shape) == 1 and 0 < info.size <= _MOST_ITEMS


def _fields_of(branch: Branch, start: str) -> list[str | None] | None:
    """A named tuple's fields. Keys count first: they follow a rename, and old files have them."""
    if branch.kind != "tuple":
        return None
    recorded = branch.fields if len(branch.fields or ()) == len(branch.children) else None
    spelled = [_next_name(child, start) for child in branch.children.values()]
    if recorded is None and all(name in (None, str(at)) for at, name in enumerate(spelled)):
        return None
    fields = [name or (recorded[at] if recorded else None) for at, name in enumerate(spelled)]
    known = list(filter(None, fields))
    if len(set(known)) == len(known) and all(
        name or not _first_key(child)
        for name, child in zip(fields, branch.children.values(), strict=True)
    ):
        return fields
    return list(recorded) if recorded else None  # a tied leaf has the key of another place


def _next_name(node: Node, start: str) -> str | None:
    key = _first_key(node)
    return key[len(start) :].partition("/")[0] if key and key.startswith(start) else None


def _first_key(node: Node) -> str | None:
    leaves = stored_leaves(node) if isinstance(node, Branch) else [node]
    return leaves[0].key if leaves else None


def _by_slashes(order: Collection[str], keys: Collection[str]) -> Branch:
    """The nesting of a flat source. Beside a tensor `a`, the key `a/b` is a single name."""
    root = Branch("dict", {})
    for key in filter(keys.__contains__, order):
        branch, rest, start = root, key, ""
        for _ in range(MAX_NESTING // 2):
            name, _, below = rest.partition("/")
            if not name or not below or start + name in keys:
                break
            if (inner := branch.children.get(name)) is None:
                inner = branch.children[name] = Branch("dict", {})
            assert isinstance(inner, Branch)
            branch, rest, start = inner, below, f"{start}{name}/"
        branch.children[rest] = Leaf("array", key)
    return root
