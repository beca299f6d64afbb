"""The nodes of a `Tree`, and their stored form, in which each is a JSON pair:

["dict", [[name, node], ...]]    a name is a string, number, boolean or null
["list", [node, ...]]            and likewise "tuple"
["none", null]
[kind, key]                      a tensor: "array", or the Python type that it came from

Below the top, a pair may be followed by the types that it stands for, the outermost first, as in
["str", key, "path"] or ["array", key, "torch"]. The `load_tree` of ckpt 0.1 passes over them.

A dict's last entry may be ["_metadata", ["versions", null, {module: facts}]]. ckpt 0.1 takes that
for a tensor that is gone, and passes over it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckpt.core.limits import MAX_NESTING
from ckpt.core.tree.containers import Route
from ckpt.core.tree.module_versions import ModuleVersions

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


@dataclass(slots=True)
class Branch:
    #: "dict", "list" or "tuple".
    kind: str
    #: The children of a list or tuple are named by position, and have no gaps.
    children: dict[Name, Node]
    #: The `_metadata` attribute of a PyTorch state dict.
    versions: ModuleVersions | None = None
    types: tuple[str, ...] = ()


Node = Leaf | Branch
NONE = Leaf("none", None)
#: The type of a NumPy scalar. A file that needs no tree gets none just to record this type.
SCALAR = "scalar"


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


def settings_of(root: Branch) -> dict[str, str]:
    """The settings' keys with their kinds. No route is built, which would take most of the time."""
    settings, branches = {}, [root]
    for branch in branches:
        for child in branch.children.values():
            if isinstance(child, Branch):
                branches.append(child)
            elif child.kind != "array" and child.key is not None:
                settings[child.key] = child.kind
    return settings


def encode(node: Node) -> Any:
    if isinstance(node, Leaf):
        return node.kind, node.key, *node.types
    if node.kind == "dict":
        entries = [(name, encode(child)) for name, child in node.children.items()]
        if node.versions:
            entries.append(("_metadata", ("versions", None, node.versions)))
        return "dict", entries, *node.types
    return node.kind, list(map(encode, node.children.values())), *node.types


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
                case ["versions", None, dict(versions)]:
                    branch.versions = versions
                case _:
                    branch.children[name] = decode(child, depth + 1)
        return branch
    if kind == "none":
        return Leaf("none", None, types) if types else NONE
    if isinstance(kind, str) and isinstance(content, str):
        return Leaf(kind, content, types)
    raise ValueError("a leaf is not a kind and a key")
