"""`Tree`: how a checkpoint's tensors are nested, and which of them are settings."""

from __future__ import annotations

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpt.caching import cached_property
from ckpt.core.dtypes import Array
from ckpt.core.keys import OBJECT_GRAPH_KEY, decode_key, shared_start
from ckpt.core.parsing import dump_json, parse_json
from ckpt.core.tree.containers import Route
from ckpt.core.tree.module_versions import with_versions
from ckpt.core.tree.nodes import (
    NONE,
    Branch,
    Leaf,
    Node,
    Reviver,
    decode,
    encode,
    leaves_of,
    stored_leaves,
)
from ckpt.core.tree.rename import renamed
from ckpt.errors import DataLossError

_SETTINGS = {"bool", "int", "float", "complex", "bytes", "str"}
#: An integer of over 64 bits is stored as its digits, of which Python parses only so many.
_LONG_INTEGER = re.compile(rb"-?[1-9]\d{18,4299}")
#: Each rename that waits holds all the keys, so a long chain applies them as it goes.
_MOST_PENDING = 4


@dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """An immutable value. The default is a flat dict of arrays, whatever their keys.

    Stored JSON is parsed, and edits are applied, only when a leaf is asked for. So a plain `load`
    pays for neither, and works even if the JSON is damaged. `where` names the file in that error.
    """

    _origin: Branch | str | None = None
    _renames: tuple[Mapping[str, str], ...] = ()

    @classmethod
    def from_json(cls, text: str | None) -> Tree:
        return cls(text)

    def to_json(self) -> str | None:
        """What a file holds: nothing for a flat dict of arrays. Damage is passed on as it came."""
        if isinstance(self._origin, str) and not self._renames:
            return self._origin
        try:
            root = self.root("the checkpoint")
        except DataLossError:
            return str(self._origin)
        return None if root is None else dump_json(encode(root), "the nesting")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())

    def __repr__(self) -> str:
        return f"Tree.from_json({self.to_json()!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Tree, (self._origin, self._renames)

    def listing(self, keys: Iterable[str]) -> Tree:
        """This tree. If it is flat, and so does not know its keys, `keys` become its leaves."""
        if self._origin is not None:
            return self
        return Tree(Branch("dict", {key: Leaf("array", key) for key in keys}))

    def leaves(self, where: str) -> list[tuple[Route, Leaf]]:
        """The leaves, in the order that they were saved. A flat tree has none: see `listing`."""
        root = self.root(where)
        return [] if root is None else list(leaves_of(root))

    def root(self, where: str) -> Branch | None:
        """The nodes themselves, which the caller must not change. A flat tree has none."""
        try:
            return self._edited_root
        except (ValueError, TypeError) as error:
            raise _damaged(where, error) from error

    def settings(self, where: str) -> dict[str, str]:
        """The keys that hold Python values and not tensors, each with its kind."""
        root = self.root(where)
        values = (leaf for leaf in (stored_leaves(root) if root else ()) if leaf.kind != "array")
        return {leaf.key: leaf.kind for leaf in values if leaf.key is not None}

    def is_state_dict(self) -> bool:
        """Whether the top is what a PyTorch module's `state_dict()` gave."""
        try:
            root = self.root("the checkpoint")
        except DataLossError:
            return False
        return bool(root and root.versions)

    def select(self, keys: Iterable[str]) -> Tree:
        """Only these leaves. Containers that this empties go, and lists keep their positions."""
        return self.rename({key: key for key in keys})

    def rename(self, new_keys: Mapping[str, str]) -> Tree:
        """Only the leaves in `new_keys`, each at the place that its new key spells."""
        if self._origin is None:
            return self
        if len(self._renames) < _MOST_PENDING and "_edited_root" not in vars(self):
            return Tree(self._origin, (*self._renames, dict(new_keys)))
        try:
            return Tree(self.root("the checkpoint"), (dict(new_keys),))
        except DataLossError:
            return self

    def spread(self, new_keys: Mapping[str, Sequence[str]], where: str) -> Tree:
        """`rename`, where a leaf may get several keys, or none."""
        if (root := self.root(where)) is None:
            return self
        firsts = {old: new[0] for old, new in new_keys.items() if new}
        return Tree(renamed(root, firsts, {old: new[1:] for old, new in new_keys.items()}))

    def with_leaves(self, leaves: Mapping[str, Leaf], where: str) -> Tree:
        """The tree with each leaf at its key. A new one goes beside the nearest key."""
        if (root := self.root(where)) is None:
            return self
        known = sorted({leaf.key for _, leaf in leaves_of(root) if leaf.key is not None})
        if not known:
            return Tree(Branch("dict", {key: leaves[key] for key in leaves}))
        copies = defaultdict(list)
        for key in itertools.filterfalse(set(known).__contains__, leaves):
            at = bisect.bisect(known, key)
            neighbours = known[max(at - 1, 0) : at + 1]
            shared = {each: len(shared_start([key, each])) for each in neighbours}
            nearest = max(shared, key=shared.__getitem__)
            copies[nearest].append(key)
        return Tree(_with_leaves(renamed(root, {key: key for key in known}, copies), leaves))

    def relabel(self, new_keys: Mapping[str, str], where: str) -> Tree:
        """Each leaf in its old place, under any new key. Leaves that get one key are tied."""

        def relabeled(node: Node) -> Any:
            if isinstance(node, Leaf):
                if node.key is None:
                    return node
                return Leaf(node.kind, new_keys.get(node.key, node.key), node.types, node.role)
            below = {name: relabeled(child) for name, child in node.children.items()}
            weights = [key and new_keys.get(key, key) for key in node.weights]
            return replace(node, children=below, weights=weights or ())

        root = self.root(where)
        return self if root is None else Tree(relabeled(root))

    def below(self, path: str, where: str) -> Tree | None:
        """The container at a path such as `state/model`, as a tree. Its leaves keep their keys."""
        root = self.root(where)
        found = root and _branch_at(root, path)
        return None if found is None else Tree(replace(found, types=()))

    def starting_with(self, start: str, where: str) -> Tree:
        """Only the entries at the top whose names start so, such as one module's."""
        if (root := self.root(where)) is None:
            return self
        kept = {name: node for name, node in root.children.items() if str(name).startswith(start)}
        return Tree(Branch(root.kind, kept, root.versions))

    def merge(self, other: Tree, where: str) -> Tree:
        """The leaves of both. Where they disagree about a place, this tree counts."""
        ours, theirs = self.root(where), other.root(where)
        if ours is None or theirs is None:
            return other if ours is None else self
        return Tree(_merged(ours, theirs))

    def unflatten(
        self, arrays: Mapping[str, Array], where: str, reviver: Reviver | None = None
    ) -> Any:
        """The arrays in their containers, with settings as Python values.

        The tree need not fit the keys, since ckpt 0.1 did not edit it. A tensor that is gone is
        left out of a dict, and is None in a list. One without a leaf goes at the top level.
        """
        if (root := self.root(where)) is None:
            return dict(arrays)
        unused = {key: array for key, array in arrays.items() if key != OBJECT_GRAPH_KEY}
        gone = object()

        def build(node: Node, reviver: Reviver) -> Any:
            if not node.types:
                return content(node, reviver)
            value = content(node, reviver.within(node.types))
            return gone if value is gone else reviver.revived(node.types, value)

        def content(node: Node, reviver: Reviver) -> Any:
            if isinstance(node, Leaf):
                if node.key is None or node.key not in arrays:
                    return None if node.key is None else gone
                unused.pop(node.key, None)
                return as_kind(node.kind, arrays[node.key], where)
            built = {name: build(child, reviver) for name, child in node.children.items()}
            if node.kind == "dict":
                kept = {name: child for name, child in built.items() if child is not gone}
                return with_versions(kept, node.versions)
            items = [None if item is gone else item for item in built.values()]
            return items if node.kind == "list" else tuple(items)

        nested = build(root, reviver or Reviver())
        if not unused:
            return nested
        if not isinstance(nested, dict) or any(key in nested for key in unused):
            return dict(arrays)
        nested.update(unused)
        return nested

    @cached_property
    def _edited_root(self) -> Branch | None:
        root = decode(parse_json(self._origin)) if isinstance(self._origin, str) else self._origin
        if isinstance(root, Leaf):
            raise ValueError("its top is not a container")
        for new_keys in self._renames:
            root = root and renamed(root, new_keys)
        return root


def as_kind(kind: str, array: Array, where: str) -> Any:
    """A stored tensor as the kind of leaf that was saved.

    The dtype decides a setting's type, since another tool may have replaced it and kept the tree.
    """
    if kind == "array" or array.ndim:
        return array
    if kind not in _SETTINGS:
        raise _damaged(where, KeyError(kind))
    value = array.item()
    if kind == "int" and isinstance(value, bytes) and _LONG_INTEGER.fullmatch(value):
        return int(value)
    return decode_key(value) if kind == "str" and isinstance(value, bytes) else value


def _with_leaves(branch: Branch, leaves: Mapping[str, Leaf]) -> Branch:
    children = dict(branch.children)
    for name, child in children.items():
        if isinstance(child, Branch):
            children[name] = _with_leaves(child, leaves)
        elif child.key is not None and child.key in leaves:
            children[name] = leaves[child.key]
    return replace(branch, children=children)


def _damaged(where: str, cause: Exception) -> DataLossError:
    return DataLossError(
        f"{where}: the saved nesting is damaged ({cause!r}); load() still gives the tensors"
    )


def _branch_at(branch: Branch, path: str) -> Branch | None:
    for name, child in branch.children.items():
        if isinstance(child, Branch):
            if path == str(name):
                return child
            rest = path.removeprefix(f"{name}/")
            if rest != path and (found := _branch_at(child, rest)):
                return found
    return None


def _merged(ours: Branch, theirs: Branch) -> Branch:
    if ours.kind != theirs.kind:
        return ours
    merged = dict(ours.children)
    for name, child in theirs.children.items():
        own = merged.get(name, NONE)
        if own == NONE:
            merged[name] = child
        elif isinstance(own, Branch) and isinstance(child, Branch):
            merged[name] = _merged(own, child)
    versions = {**(theirs.versions or {}), **(ours.versions or {})}
    return replace(ours, children=merged, versions=versions or None)
