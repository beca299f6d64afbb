"""The nodes of a `Tree`, and their stored form, in which each is a JSON pair:

["dict", [[name, node], ...]]    a name is a string, number, boolean or null
["list", [node, ...]]            and likewise "tuple"
["none", null]
[kind, key]                      a tensor: "array", or the Python type that it came from

Below the top, a pair may be followed by the types that it stands for, the outermost first, as in
["str", key, "path"] or ["array", key, "torch"]. The `load_tree` of ckpt 0.1 passes over them.

A dict's last entry may be ["_metadata", ["versions", null, {module: facts}]]. ckpt 0.1 takes that
for a tensor that is gone, and passes over it.

If any role is known, the top's entries end with ["versions", null, {"roles": "wwb-o"}] and then its
true versions, even if empty. There is a letter for each leaf with a key, in order. ckpt 0.2 takes
both entries for versions and keeps the last, whereas it would stumble on a new kind or type.
With named tuples that entry also has "fields": for each tuple in order, its names or null.
An optimizer's entries end likewise, with ["versions", null, {"weights": [key or null, ...]}].
Those of one parameter's state that was renamed end with ["versions", null, {"listed_as": name}].
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt.core.limits import MAX_NESTING
from ckpt.core.tree.containers import Route
from ckpt.core.tree.module_versions import ModuleVersions
from ckpt.core.tree.role import Role

Name = str | int | float | bool | None


# No node is changed once it is in a tree. The classes are not frozen, as that slows building them.
@dataclass(slots=True)
class Leaf:
    """Leaves with one key are tied: the tensor is stored once."""

    #: "array" for a tensor. For a setting, such as a learning rate: "none" or its Python type.
    kind: str
    #: The tensor's key. A leaf that is None has none, since no tensor stores it.
    key: str | None
    #: What the leaf was before it was taken apart, such as "path". See `frameworks/state.py`.
    types: tuple[str, ...] = ()
    #: What the object that held the leaf knew of it when it was saved.
    role: Role | None = None


@dataclass(slots=True)
class Branch:
    #: "dict", "list" or "tuple".
    kind: str
    #: The children of a list or tuple are named by position, and have no gaps.
    children: dict[Name, Node]
    #: The `_metadata` attribute of a PyTorch state dict.
    versions: ModuleVersions | None = None
    types: tuple[str, ...] = ()
    #: For an optimizer's state: the key of each of its parameters in order, where that is known.
    #: It is "" if the parameter was dropped, and a rename gave its key to another tensor.
    weights: Sequence[str | None] = ()
    #: For a named tuple: its fields as they were saved. No key tells of one that holds nothing.
    fields: tuple[str, ...] | None = None
    #: For one parameter's state that was renamed: the name that the optimizer's groups still list.
    listed_as: str | None = None


Node = Leaf | Branch
NONE = Leaf("none", None)
#: The type of a NumPy scalar. A file that needs no tree gets none just to record this type.
SCALAR = "scalar"
#: The type of a NumPy array in a pickle, whose other tensors are PyTorch's.
NUMPY = "numpy"
_ROLES = {role.value: role for role in Role}


class Reviver:
    """Rebuilds saved objects from their nodes' types. This base leaves all values as stored."""

    def within(self, types: tuple[str, ...]) -> Reviver:
        """The reviver for the children of a node."""
        return self

    def revived(self, types: tuple[str, ...], value: Any) -> Any:
        return value


def leaves_of(branch: Branch, route: Route = ()) -> Iterator[tuple[Route, Leaf]]:
    for name, child in branch.children.items():
        if isinstance(child, Leaf):
            yield (*route, str(name)), child
        else:
            yield from leaves_of(child, (*route, str(name)))


def stored_leaves(branch: Branch) -> list[Leaf]:
    """The leaves that have a key, in order. Building their routes would take most of the time."""
    leaves = []
    for child in branch.children.values():
        if isinstance(child, Branch):
            leaves += stored_leaves(child)
        elif child.key is not None:
            leaves.append(child)
    return leaves


def branches_of(branch: Branch) -> list[Branch]:
    """The branch and all those below it, each before its children."""
    branches = [branch]
    for child in branch.children.values():
        if isinstance(child, Branch):
            branches += branches_of(child)
    return branches


def _tuples_in(root: Branch) -> list[Branch]:
    return [branch for branch in branches_of(root) if branch.kind == "tuple"]


def encode(root: Branch) -> Any:
    letters: list[str] = []
    kind, entries, *types = _encode(root, letters)
    fields = [branch.fields for branch in _tuples_in(root)]
    known: dict[str, Any] = {"roles": "".join(letters)}
    if any(names is not None for names in fields):
        known["fields"] = fields
    if known["roles"].strip("-") or "fields" in known:
        entries = entries[: len(root.children)]
        for name, facts in ("_roles", known), ("_metadata", root.versions or {}):
            entry = "versions", None, facts
            entries.append((name, entry) if kind == "dict" else entry)
    return kind, entries, *types


def _encode(node: Node, letters: list[str]) -> Any:
    if isinstance(node, Leaf):
        if node.key is not None:
            letters.append(node.role or "-")
        return node.kind, node.key, *node.types
    if node.kind == "dict":
        entries = [(name, _encode(child, letters)) for name, child in node.children.items()]
        if has_weights := any(node.weights):
            entries.append(("_weights", ("versions", None, {"weights": node.weights})))
        if node.listed_as:
            entries.append(("_listed_as", ("versions", None, {"listed_as": node.listed_as})))
        if node.versions or has_weights or node.listed_as:
            entries.append(("_metadata", ("versions", None, node.versions or {})))
        return "dict", entries, *node.types
    return node.kind, [_encode(child, letters) for child in node.children.values()], *node.types


def decode(stored: Any, depth: int = 0) -> Node:
    """A node from its stored form. Raises ValueError or TypeError."""
    kind, content, *rest = stored
    if (types := tuple(rest)) and not all(isinstance(name, str) for name in types):
        raise ValueError("the name of a type is not text")
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested over {MAX_NESTING} deep")
    if kind in ("dict", "list", "tuple"):
        branch = Branch(kind, {}, None, types)
        for name, child in content if kind == "dict" else enumerate(content):
            match child:
                case ["versions", None, {"roles": str(letters), **more}] if not depth:
                    for leaf, letter in zip(stored_leaves(branch), letters, strict=True):
                        leaf.role = _ROLES.get(letter)
                    if isinstance(fields := more.get("fields"), list):
                        for each, names in zip(_tuples_in(branch), fields, strict=True):
                            each.fields = None if names is None else tuple(map(str, names))
                case ["versions", None, {"weights": list(keys)}]:
                    branch.weights = [key if isinstance(key, str) else None for key in keys]
                case ["versions", None, {"listed_as": str(listed)}]:
                    branch.listed_as = listed
                case ["versions", None, dict(versions)]:
                    branch.versions = versions or None
                case _:
                    branch.children[name] = decode(child, depth + 1)
        return branch
    if kind == "none":
        return Leaf("none", None, types) if types else NONE
    if isinstance(kind, str) and isinstance(content, str):
        return Leaf(kind, content, types)
    raise ValueError("a leaf is not a kind and a key")
