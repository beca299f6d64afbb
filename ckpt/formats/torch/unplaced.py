"""Keys for the storages that a pickle's values do not reach, so that none is dropped unseen.

Only what a state dict usually leaves out too goes without a key:

- a module's buffers that are not persistent
- a module's attributes that are plain tensors, or lists and dicts of them; only its code could
  say that one of them is its extra state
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
_MAY_HOLD_TENSORS = frozenset({Record, Storage, dict, list, tuple})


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
    root: Any, storages: Iterable[Storage] | None, plain: Callable[[Any], Any], most_values: int
) -> Any:
    """What `plain` makes of `root`, with what that lacks.

    `storages` are all that the file has, or None if they lie in the pickle, which lists none.
    """
    value = plain(root)
    named = {storage.key: storage for storage in storages or () if storage.nbytes}
    if (reached := _keys_in(value)) == named.keys() and storages is not None:
        return value
    lost, named = [], {key: named[key] for key in named if key not in reached}
    for route, node, spare, storage in _tensors_in(root, most_values):
        named.pop(storage.key, None)
        if spare is _Spare.NONE and storage.nbytes and storage.key not in reached:
            lost.append((route, node))
        elif spare is _Spare.ALL and not named:
            break
    lost += [((key[:_MOST_LETTERS],), storage) for key, storage in named.items()]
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
            if each.pieces is not None:
                values += (piece for _, piece in each.pieces)
        elif isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            values += each.values() if isinstance(each, dict) else each
    return keys


def _tensors_in(root: Any, most: int) -> Iterator[tuple[_Route, Any, _Spare, Storage]]:
    """Each tensor or bare storage among the records, by the shortest route to it.

    Those that are wholly spare come last, depth first, so that a caller can stop at the first mesh.
    """
    seen, steps = set(), itertools.count()
    nodes: list[tuple[_Route, Any, _Spare]] = [((), root, _Spare.NONE)]
    spared: list[tuple[_Route, Any, _Spare]] = []
    for route, node, spare in itertools.chain(nodes, _popped(spared)):
        first = node.args[0] if type(node) is Record and node.args else None
        if is_storage(node) or is_storage(first):
            yield route, node, spare, storage_of(node if is_storage(node) else first)
            continue
        for child, name, below in _children(node, spare):
            if next(steps) > _STEPS_PER_VALUE * most:
                raise Unsupported(f"it unfolds to over the limit of {most} values")
            if type(child) in _MAY_HOLD_TENSORS:
                below = _Spare.ALL if spare is _Spare.ALL else below
                if (id(child), below) not in seen:
                    seen.add((id(child), below))
                    is_said = type(name) in (str, int) and name not in MODULE_PARTS
                    names = (*route, str(name)[:_MOST_LETTERS]) if is_said else route
                    later = spared if below is _Spare.ALL else nodes
                    later.append((names[-_MOST_NAMES:], child, below))


def _popped(stack: list[Any]) -> Iterator[Any]:
    while stack:
        yield stack.pop()


def _children(node: Any, spare: _Spare) -> Iterator[_Child]:
    match node:
        case dict() if is_module(node):
            yield from _members(node)
        case dict():
            yield from ((child, name, spare) for name, child in node.items())
            yield from ((name, None, spare) for name in node)
        case list() | tuple() if _MAY_HOLD_TENSORS.isdisjoint(map(type, node)):
            pass  # a long list of numbers would be slow to walk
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
