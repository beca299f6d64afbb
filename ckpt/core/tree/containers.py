"""The one walk over a program's own nested mappings, lists, tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from ckpt.core.dtypes import Variant
from ckpt.core.limits import MAX_NESTING
from ckpt.core.parsing import integer_fault
from ckpt.core.tree.module_versions import versions_of, with_versions
from ckpt.core.tree.role import KnownRoles
from ckpt.errors import InvalidArgumentError

#: The names that lead to a value, as its key spells them.
Route = tuple[str, ...]


@dataclasses.dataclass(eq=False, slots=True)
class Place:
    """A value, and where in its container it stands."""

    value: Any
    route: Route = ()
    parent: Place | None = None
    name: Any = None
    position: int = 0
    #: An `Unwrap` that knows a tensor may set this, which spares the walk its slow tests.
    is_leaf: bool = False
    #: As in a node of the tree: what `value` stands for, if it is the content of something else.
    types: tuple[str, ...] = ()
    roles: KnownRoles = None
    weights: Sequence[str | None] = ()


#: A hook that sees each place before the walk does, and may replace its value.
Unwrap = Callable[[Place], None]


def is_mutable(container: object) -> bool:
    if isinstance(container, Mapping):
        return isinstance(container, MutableMapping)
    parameters = getattr(container, "__dataclass_params__", None)
    return isinstance(container, list) or bool(parameters and not parameters.frozen)


def with_children(container: Any, changes: Mapping[Any, Any], *, in_place: bool) -> Any:
    """The container with other values under these names. An immutable one is always copied."""
    if isinstance(container, tuple):
        items = [changes.get(name, child) for name, child in children(container) or ()]
        return getattr(container, "_make", type(container))(items)
    if isinstance(container, Mapping) and not is_mutable(container):
        return {**container, **changes}
    if not (in_place and is_mutable(container)):
        container = copy.copy(container)
    for name, value in changes.items():
        if isinstance(container, MutableMapping | list):
            container[name] = value
        elif is_mutable(container):
            setattr(container, name, value)
        else:
            object.__setattr__(container, name, value)
    return container


def children(node: object) -> Iterable[tuple[Any, Any]] | None:
    """A container's (name, child) pairs, or None for a leaf."""
    if type(node) is dict:  # the usual cases, ahead of the slow tests
        return node.items()
    if isinstance(node, np.ndarray) or hasattr(type(node), "__ckpt_value__"):
        return None
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return zip(getattr(node, "_fields", range(len(node))), node, strict=True)
    if dataclasses.is_dataclass(node) and not isinstance(node, type | Variant):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return None


def walk(
    container: Place, unwrap: Unwrap | None = None, *, skip_cycles: bool = False
) -> Iterator[Place]:
    """Every value below a container, in order, with each container ahead of what it holds."""
    if len(container.route) >= MAX_NESTING:
        raise InvalidArgumentError(
            f"{'/'.join(container.route[:4])}/... is nested over {MAX_NESTING} deep; "
            "does it contain itself?"
        )
    for position, (name, child) in enumerate(children(container.value) or ()):
        route = (*container.route, name if type(name) is str else spelled(name))
        place = Place(child, route, container, name, position)
        if skip_cycles and _is_within(container, child):
            continue
        if unwrap:
            unwrap(place)
        place.is_leaf = place.is_leaf or children(place.value) is None
        yield place
        if not place.is_leaf:
            yield from walk(place, unwrap, skip_cycles=skip_cycles)


def spelled(name: object) -> str:
    if isinstance(name, np.generic):
        return str(name.item())
    if isinstance(name, int) and (fault := integer_fault(name)):
        raise InvalidArgumentError(f"{fault}, which is too long for a name")
    return str(name.value if isinstance(name, enum.Enum) else name)


def _is_within(place: Place | None, container: object) -> bool:
    return place is not None and (place.value is container or _is_within(place.parent, container))


def leaves_in(node: Any) -> Iterator[Any]:
    """What lies in nested dicts, lists and tuples, and in their subclasses."""
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from leaves_in(child)
    else:
        yield node


def map_leaves(node: Any, change: Callable[[Any], Any]) -> Any:
    """New dicts, lists and tuples with the leaves changed. Any other class counts as a leaf."""
    if isinstance(node, Mapping):
        changed = {name: map_leaves(child, change) for name, child in node.items()}
        return with_versions(changed, versions_of(node))
    if type(node) in (list, tuple):
        return type(node)(map_leaves(child, change) for child in node)
    return change(node)
