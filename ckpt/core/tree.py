"""Nested containers, flattened to keys and built up again.

The nesting travels as JSON beside the metadata. Each node is a pair:

    ["dict", [[name, node], ...]]    a name is a string, number, boolean or null
    ["list", [node, ...]]            and likewise "tuple"
    ["none", null]
    [kind, key]                      a tensor: "array", or the Python type that it came from
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, Variant
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.limits import MAX_NESTING
from ckpt.core.parsing import dump_json, parse_json
from ckpt.errors import DataLossError, InvalidArgumentError

_SCALARS: dict[str, Callable[[Any], object]] = {
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "bytes": lambda data: bytes(memoryview(data)),  # of a number, `bytes` makes so many zeros
    "str": lambda data: data.decode("utf-8", "surrogateescape"),
}
_SCALAR_TYPES = (bool, int, float, complex, bytes, str)


@dataclasses.dataclass(frozen=True)
class Tree:
    """How a checkpoint's tensors are nested. The default is a flat dict of arrays."""

    _json: str | None = None

    @classmethod
    def from_json(cls, text: str | None) -> Tree:
        """From what a file holds. Damage is raised only on use, so the tensors still load."""
        return cls(text)

    def to_json(self) -> str | None:
        """What a file holds: nothing for a flat dict of arrays."""
        return self._json

    def unflatten(self, arrays: Mapping[str, Array], where: str) -> Any:
        return _unflatten(self._json, arrays, where)


def children(node: object) -> Iterable[tuple[Any, Any]] | None:
    """A container's (name, child) pairs, or None for a leaf."""
    if isinstance(node, np.ndarray) or hasattr(type(node), "__ckpt_value__"):
        return None  # the usual leaves, ahead of the slow tests
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return zip(getattr(node, "_fields", range(len(node))), node, strict=True)
    if dataclasses.is_dataclass(node) and not isinstance(node, type | Variant):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return None


def flatten(tree: object) -> tuple[dict[str, Any], Tree]:
    """The leaves by key, and their nesting."""
    if type(tree) is dict and _is_flat(tree):
        return dict(tree), Tree()
    if children(tree) is None:
        raise InvalidArgumentError(
            f"expected a mapping, list, tuple or dataclass of tensors, not {type(tree).__name__}; "
            "name a single tensor, as in {'weights': value}"
        )
    leaves: dict[str, Any] = {}
    kind, nodes = root = _describe(tree, (), leaves)
    if kind == "dict" and all(node == ["array", name] for name, node in nodes):
        return leaves, Tree()
    return leaves, Tree(dump_json(root, "the nesting"))


def _is_flat(tree: dict[Any, object]) -> bool:
    """Whether it maps text to arrays and variables. Each type is looked at only once."""
    return set(map(type, tree)) <= {str} and all(
        kind is np.ndarray or hasattr(kind, "__ckpt_value__")
        for kind in set(map(type, tree.values()))
    )


def _describe(node: object, path: tuple[str, ...], leaves: dict[str, Any]) -> list[Any]:
    if node is None:
        return ["none", None]
    if (pairs := children(node)) is None:
        key = "/".join(path)
        if key in leaves:
            raise InvalidArgumentError(f"two values would be saved as {key!r}; rename one")
        leaves[key] = node
        if isinstance(node, np.generic) or not isinstance(node, _SCALAR_TYPES):
            return ["array", key]
        return [next(kind.__name__ for kind in _SCALAR_TYPES if isinstance(node, kind)), key]
    if len(path) >= MAX_NESTING:
        raise InvalidArgumentError(
            f"{'/'.join(path[:4])}/... is nested over {MAX_NESTING} deep; does it contain itself?"
        )
    named = [(_plain_name(name, path), child) for name, child in pairs]
    nodes = [[name, _describe(child, (*path, str(name)), leaves)] for name, child in named]
    if isinstance(node, list | tuple):
        return ["list" if isinstance(node, list) else "tuple", [child for _, child in nodes]]
    return ["dict", nodes]


def _plain_name(name: object, path: tuple[str, ...]) -> object:
    if isinstance(name, np.generic):
        name = name.item()
    if name is None or isinstance(name, str | int | float):
        return name if type(name) in _SCALAR_TYPES else json.loads(json.dumps(name))
    raise InvalidArgumentError(
        f"cannot save under {name!r} in {'/'.join(path) or 'the top level'}: "
        "a name must be a string or a number"
    )


def _unflatten(structure: str | None, arrays: Mapping[str, Array], where: str) -> Any:
    """Nest the arrays again. Edits leave the JSON as it was, so it may not fit the keys.

    A tensor that is gone is left out of a dict, and is None in a list. One that the JSON does not
    name goes at the top level under its key.
    """
    if structure is None:
        return dict(arrays)
    unused = {key: array for key, array in arrays.items() if key != OBJECT_GRAPH_KEY}
    gone = object()

    def build(kind: str, content: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        if kind == "dict":
            built = ((name, build(node[0], node[1], depth + 1)) for name, node in content)
            return {name: value for name, value in built if value is not gone}
        if kind in ("list", "tuple"):
            values = (build(node[0], node[1], depth + 1) for node in content)
            items = [None if value is gone else value for value in values]
            return items if kind == "list" else tuple(items)
        if kind == "none":
            return None
        if content not in arrays:
            return gone
        array = arrays[content]
        unused.pop(content, None)  # a shared variable is named more than once
        return array if kind == "array" or array.ndim else _SCALARS[kind](array.item())

    try:
        kind, content = parse_json(structure)
        tree = build(kind, content, 0)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise DataLossError(
            f"{where}: the saved nesting is damaged ({error!r}); load() still gives the tensors"
        ) from error
    if not unused:
        return tree
    if not isinstance(tree, dict) or any(key in tree for key in unused):
        return dict(arrays)
    return tree | unused
