"""The nodes of a `Tree`, and their stored form, in which each is a JSON pair:

["dict", [[name, node], ...]]    a name is a string, number, boolean or null
["list", [node, ...]]            and likewise "tuple"
["none", null]
[kind, key]                      a tensor: "array", or the Python type that it came from
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpt.core.containers import Route
from ckpt.core.limits import MAX_NESTING

Name = str | int | float | bool | None


class Leaf(NamedTuple):
    """Leaves with one key are tied: the tensor is stored once."""

    #: "array", "none", or the name of a Python type.
    kind: str
    #: None for None, which no tensor stores.
    key: str | None

    @property
    def is_setting(self) -> bool:
        """Whether it was a Python value, such as a learning rate, and not a tensor."""
        return self.kind != "array"


class Branch(NamedTuple):
    #: "dict", "list" or "tuple".
    kind: str
    #: Those of a list or tuple are named by position, and have no gaps.
    children: dict[Name, Node]


Node = Leaf | Branch
NONE = Leaf("none", None)


def leaves_of(branch: Branch, route: Route = ()) -> Iterator[tuple[Route, Leaf]]:
    for name, child in branch.children.items():
        if isinstance(child, Leaf):
            yield (*route, str(name)), child
        else:
            yield from leaves_of(child, (*route, str(name)))


def encode(node: Node) -> Any:
    if isinstance(node, Leaf):
        return node
    if node.kind == "dict":
        return "dict", [(name, encode(child)) for name, child in node.children.items()]
    return node.kind, list(map(encode, node.children.values()))


def decode(pair: Any, depth: int = 0) -> Node:
    """Raises ValueError or TypeError."""
    kind, content = pair
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested over {MAX_NESTING} deep")
    if kind in ("dict", "list", "tuple"):
        named = content if kind == "dict" else enumerate(content)
        return Branch(kind, {name: decode(child, depth + 1) for name, child in named})
    if kind == "none":
        return NONE
    if isinstance(kind, str) and isinstance(content, str):
        return Leaf(kind, content)
    raise ValueError("a leaf is not a kind and a key")
