"""Keys for the storages that a pickle's values do not reach, so that none is dropped unseen.

Only what a state dict leaves out too goes without a key:

- a module's buffers that are not persistent
- a module's attributes that are plain tensors, or lists and dicts of them
- the gradient of an old `Variable`
- the tensors in which a DTensor lists its ranks
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ckpt.formats.torch.cuts import is_cut
from ckpt.formats.torch.pickled_storages import is_storage, storage_of
from ckpt.formats.torch.storages import Storage, StoredTensor
from ckpt.formats.torch.unpickle import Global, Record, Unsupported

MODULE_PARTS = ("_parameters", "_buffers", "_modules")
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
VARIABLE, PARAMETER = "torch.autograd.variable.Variable", "torch.nn.parameter.Parameter"
SUBCLASS = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")

_PREFIX = "UNPLACED"
#: A key has only the last names on the way to its tensor, and only their starts.
_MOST_NAMES, _MOST_LETTERS = 12, 80
_STEPS_PER_VALUE = 4


class _Spare(enum.Enum):
    """Which of the tensors below a node need no key."""

    NONE = enum.auto()
    #: Not those in a parameter, a module or any other object.
    PLAIN = enum.auto()
    ALL = enum.auto()


#: A node, the name that leads to it if any, and what is spare below it.
_Child = tuple[Any, Any, _Spare]
_Route = tuple[str, ...]


def with_unplaced(
    root: Any, storages: Iterable[Storage], plain: Callable[[Any], Any], most_values: int
) -> Any:
    """What `plain` makes of `root`, with what that lacks. `storages` are all that the file has."""
    value = plain(root)
    named = {storage.key: storage for storage in storages if storage.nbytes}
    if (reached := _keys_in(value)) == named.keys():
        return value
    lost = []
    for route, node, spare, storage in _tensors_in(root, most_values):
        named.pop(storage.key, None)
        if spare is _Spare.NONE and storage.nbytes and storage.key not in reached:
            lost.append((route, node))
    lost += [((key[:_MOST_LETTERS],), named[key]) for key in named if key not in reached]
    if not lost:
        return value
    if not isinstance(value, dict):
        value = dict(enumerate(value)) if isinstance(value, list | tuple) else {"tensor": value}
    for route, node in lost:
        key = ".".join((_PREFIX, *route))
        while key in value:
            key += f".{len(value)}"
        value[key] = plain(node)
    return value


def _keys_in(value: Any) -> set[str]:
    keys, seen, values = set(), set(), [value]
    for each in values:
        if type(each) is StoredTensor:
            if each.storage and each.storage.nbytes and each.storage.key:
                keys.add(each.storage.key)
        elif isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            values += each.values() if isinstance(each, dict) else each
    return keys


def _tensors_in(root: Any, most: int) -> Iterator[tuple[_Route, Any, _Spare, Storage]]:
    """Each tensor or bare storage among the records, by the shortest route to it."""
    seen, steps = set(), itertools.count()
    nodes: list[tuple[_Route, Any, _Spare]] = [((), root, _Spare.NONE)]
    for route, node, spare in nodes:
        first = node.args[0] if type(node) is Record and node.args else None
        if is_storage(node) or is_storage(first):
            yield route, node, spare, storage_of(node if is_storage(node) else first)
            continue
        for child, name, below in _children(node, spare):
            if next(steps) > _STEPS_PER_VALUE * most:
                raise Unsupported(f"it unfolds to over the limit of {most} values")
            if type(child) in (Record, Storage, dict, list, tuple):
                below = _Spare.ALL if spare is _Spare.ALL else below
                if (id(child), below) not in seen:
                    seen.add((id(child), below))
                    is_said = type(name) in (str, int) and name not in MODULE_PARTS
                    names = (*route, str(name)[:_MOST_LETTERS]) if is_said else route
                    nodes.append((names[-_MOST_NAMES:], child, below))


def _children(node: Any, spare: _Spare) -> Iterator[_Child]:
    match node:
        case dict() if is_module(node):
            yield from _members(node)
        case dict():
            yield from ((child, name, spare) for name, child in node.items())
            yield from ((name, None, spare) for name in node)
        case [str(name), child]:  # an item of an old `OrderedDict`
            yield child, name, spare
        case list() | tuple():
            yield from ((child, number, spare) for number, child in enumerate(node))
        case Record(name=name, args=[maker, _, args, state]) if name in SUBCLASS:
            kind = args[0] if type(args) is tuple and args else None
            if type(kind) is Global and is_cut(kind.name):
                spare = _Spare.ALL
            yield (Record(maker, args) if type(maker) is Global else args), None, spare
            yield state, None, spare
        case Record(name=name, state=(data, gradient, _, _, _)) if name in (VARIABLE, PARAMETER):
            yield data, None, spare if name == VARIABLE else _Spare.NONE
            yield gradient, None, _Spare.ALL
        case Record():
            spare = spare if node.name.startswith("collections.") else _Spare.NONE
            parts = (*node.args, node.state, node.entries, node.items)
            yield from ((part, None, spare) for part in parts)


def is_module(attributes: dict[Any, Any]) -> bool:
    return all(part in attributes for part in MODULE_PARTS)


def _members(attributes: dict[Any, Any]) -> Iterator[_Child]:
    for name, member in attributes.items():
        if name != "_buffers":
            yield member, name, _Spare.NONE if name in MODULE_PARTS else _Spare.PLAIN
    unsaved, buffers = attributes.get(UNSAVED_BUFFERS), attributes["_buffers"]
    names = (unsaved.items or next(iter(unsaved.args), None)) if type(unsaved) is Record else None
    names = names if type(names) is list else ()
    yield from ((name, None, _Spare.NONE) for name in names)
    names = {name for name in names if type(name) is str}
    if type(buffers) is Record and buffers.entries:
        buffers = buffers.entries
    for name, buffer in buffers.items() if type(buffers) is dict else [(None, buffers)]:
        yield buffer, name, _Spare.ALL if name in names else _Spare.NONE
