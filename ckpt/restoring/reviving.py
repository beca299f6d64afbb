"""Making anew what was saved at a place, from its stored tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt.core.dtypes import Array
from ckpt.core.tree.nodes import Branch, Node, stored_leaves
from ckpt.core.tree.value import Tree
from ckpt.frameworks.state import StateReviver
from ckpt.restoring.match import Matching


def revived(node: Node, arrays: Mapping[str, Array], where: str, framework: str | None) -> Any:
    """`framework` names the adapter for the tensors that have no noted type."""
    holder = Branch("list", {0: _typed(node, arrays, framework) if framework else node})
    (value,) = Tree(holder).unflatten(arrays, where, StateReviver(where, native=True))
    return value


def read_now(matching: Matching, nodes: Sequence[Node]) -> list[Any]:
    """Small values for PyTorch's objects, ahead of the restore and in one read."""
    holder = Branch("list", dict(enumerate(nodes)))
    arrays = matching.read([leaf.key for leaf in stored_leaves(holder) if leaf.key])
    values: list[Any] = revived(holder, arrays, matching.where, "torch")
    return values


def _typed(node: Node, arrays: Mapping[str, Array], framework: str) -> Node:
    if isinstance(node, Branch):
        below = {name: _typed(child, arrays, framework) for name, child in node.children.items()}
        return replace(node, children=below)
    array = arrays.get(node.key) if node.kind == "array" and node.key is not None else None
    is_tensor = array is not None and not array.dtype.hasobject
    return replace(node, types=(framework,)) if is_tensor and not node.types else node
