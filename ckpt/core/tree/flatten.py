"""Taking a program's nested values apart, into their leaves by key and a `Tree`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ckpt.core.tree.containers import Place, Unwrap, children, walk
from ckpt.core.tree.module_versions import versions_of
from ckpt.core.tree.nodes import NONE, SCALAR, Branch, Leaf, Name, Node
from ckpt.core.tree.role import Role
from ckpt.core.tree.value import Tree
from ckpt.errors import InvalidArgumentError

_SETTING_TYPES = (bool, int, float, complex, bytes, str)


def flatten(nested: object, unwrap: Unwrap | None = None) -> tuple[dict[str, Any], Tree]:
    """The leaves by key, and their tree."""
    if type(nested) is dict and _is_flat(nested):
        return dict(nested), Tree()
    top = Place(nested)
    if unwrap:
        unwrap(top)
    if children(top.value) is None:
        raise InvalidArgumentError(
            "expected a mapping, list, tuple or dataclass of tensors, not "
            f"{type(nested).__name__}; name a single tensor, as in {{'weights': value}}"
        )
    values: dict[str, Any] = {}
    root = _branch_for(top.value)
    branches: dict[Place | None, Branch] = {top: root}
    for place in walk(top, unwrap):
        node: Node = NONE
        if place.parent and (above := place.parent.roles):  # the outermost object knows best
            place.roles = above if isinstance(above, Role) else above.get(place.name, place.roles)
        if not place.is_leaf:
            node = branches[place] = _branch_for(place.value)
            node.types, node.weights = place.types, place.weights
        elif place.value is not None:
            key = "/".join(place.route)
            if key in values:
                raise InvalidArgumentError(f"two values would be saved as {key!r}; rename one")
            values[key], node = place.value, _leaf_for(place, key)
        elif place.types:
            node = Leaf("none", None, place.types)
        parent = branches[place.parent]
        parent.children[_name_of(place) if parent.kind == "dict" else place.position] = node
    return values, Tree() if _says_nothing(root) else Tree(root)


def _says_nothing(root: Branch) -> bool:
    """Whether the root is a flat dict of arrays, for which no tree is stored."""
    if root.kind != "dict" or root.versions:
        return False
    return all(
        isinstance(node, Leaf)
        and (node.kind, node.key) == ("array", name)
        and node.types in ((), (SCALAR,))
        for name, node in root.children.items()
    )


def _is_flat(nested: dict[Any, object]) -> bool:
    """Whether a dict maps text to arrays and variables. Each type is looked at only once."""
    return set(map(type, nested)) <= {str} and all(
        kind is np.ndarray or hasattr(kind, "__ckpt_value__")
        for kind in set(map(type, nested.values()))
    )


def _branch_for(container: object) -> Branch:
    if isinstance(container, list):
        return Branch("list", {})
    if isinstance(container, tuple):
        fields = getattr(container, "_fields", None)
        return Branch("tuple", {}, fields=None if fields is None else tuple(map(str, fields)))
    return Branch("dict", {}, versions_of(container))


def _leaf_for(place: Place, key: str) -> Leaf:
    """A list or tuple that is stored as one array is a setting, as each of its items would be."""
    is_packed = place.types and place.types[-1] in ("list", "tuple")
    kind = _kind_of(place.value.item(0) if is_packed else place.value)
    return Leaf(kind, key, place.types, place.roles if type(place.roles) is Role else None)


def _kind_of(value: object) -> str:
    if not isinstance(value, _SETTING_TYPES) or isinstance(value, np.generic):
        return "array"
    return next(kind.__name__ for kind in _SETTING_TYPES if isinstance(value, kind))


def _name_of(place: Place) -> Name:
    if type(place.name) is str:
        return place.name
    name = place.name.item() if isinstance(place.name, np.generic) else place.name
    if name is None or isinstance(name, str | int | float):
        # JSON turns a subclass, such as an enum's member, into its plain value.
        return name if type(name) in _SETTING_TYPES else json.loads(json.dumps(name))
    raise InvalidArgumentError(
        f"cannot save under {name!r} in {'/'.join(place.route[:-1]) or 'the top level'}: "
        "a name must be a string or a number"
    )
