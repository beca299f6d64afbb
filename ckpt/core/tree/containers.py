"""The one walk over a program's own nested mappings, lists, tuples and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from ckpt.core.dtypes import Variant
from ckpt.core.limits import MAX_NESTING, MAX_UNFOLDED_VALUES
from ckpt.core.tree.module_versions import versions_of, with_versions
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
    is_leaf: bool = False

    @property
    def replaceable(self) -> bool:
        if self.parent is None:
            return False
        container = self.parent.value
        if isinstance(container, Mapping):
            return isinstance(container, MutableMapping)
        return not _frozen(container) or self.parent.replaceable

    def replace(self, value: Any) -> None:
        """A tuple or a frozen dataclass is itself replaced, by a changed copy."""
        assert self.parent is not None
        self.value, container = value, self.parent.value
        if isinstance(container, tuple):
            items = (*container[: self.position], value, *container[self.position + 1 :])
            self.parent.replace(getattr(container, "_make", type(container))(items))
        elif isinstance(container, MutableMapping | list):
            container[self.name] = value
        elif _frozen(container):
            changed = copy.copy(container)
            object.__setattr__(changed, self.name, value)
            self.parent.replace(changed)
        else:
            setattr(container, self.name, value)


def _frozen(container: Any) -> bool:
    parameters = getattr(container, "__dataclass_params__", None)
    return isinstance(container, tuple) or bool(parameters and parameters.frozen)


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


def walk(container: Place, *, skip_cycles: bool = False) -> Iterator[Place]:
    """Every value below a container, in order, with each container ahead of what it holds."""
    if len(container.route) >= MAX_NESTING:
        raise InvalidArgumentError(
            f"{'/'.join(container.route[:4])}/... is nested over {MAX_NESTING} deep; "
            "does it contain itself?"
        )
    for position, (name, child) in enumerate(children(container.value) or ()):
        route = (*container.route, name if type(name) is str else _spelled(name))
        place = Place(child, route, container, name, position, children(child) is None)
        if place.is_leaf:
            yield place
        elif not (skip_cycles and _is_within(container, child)):
            yield place
            yield from walk(place, skip_cycles=skip_cycles)


def _spelled(name: object) -> str:
    if isinstance(name, np.generic):
        return str(name.item())
    return str(name.value if isinstance(name, enum.Enum) else name)


def _is_within(place: Place | None, container: object) -> bool:
    return place is not None and (place.value is container or _is_within(place.parent, container))


def map_leaves(node: Any, change: Callable[[Any], Any]) -> Any:
    """New dicts, lists and tuples with the leaves changed. Any other class counts as a leaf."""
    if isinstance(node, Mapping):
        changed = {name: map_leaves(child, change) for name, child in node.items()}
        return with_versions(changed, versions_of(node))
    if type(node) in (list, tuple):
        return type(node)(map_leaves(child, change) for child in node)
    return change(node)


def require_bounded(root: object) -> None:
    """For what a pickle gave, which can refer to one list many times at every level.

    Raises ValueError if walking it would not end in good time.
    """
    sizes: dict[int, int] = {}

    def size_of(node: object, depth: int) -> int:
        if id(node) in sizes:
            return sizes[id(node)]
        if (pairs := children(node)) is None:
            return 1
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        size = sizes[id(node)] = 1 + sum(size_of(child, depth + 1) for _, child in pairs)
        if size > MAX_UNFOLDED_VALUES:
            raise ValueError(f"it unfolds to over {MAX_UNFOLDED_VALUES} values")
        return size

    size_of(root, 0)
