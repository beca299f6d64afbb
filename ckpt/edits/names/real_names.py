"""What a program called its TF2 variables: `dense/kernel` for the key `variables/0/...`.

Only the object graph has these names. TensorFlow does not keep them unique.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache

from ckpt.core.keys import VALUE_SUFFIX, aliases, readable_name, some
from ckpt.core.selection import Pattern, Patterns, Selector
from ckpt.core.source import Source, has_object_graph
from ckpt.edits.names.optimizer_keys import LISTED_WEIGHTS
from ckpt.errors import (
    DataLossError,
    InvalidArgumentError,
    PathNotFoundError,
    PermissionDeniedError,
)

#: What TensorFlow and Keras call a variable that was given no name.
_NAMELESS = re.compile(r"([Vv]ariable(_\d+)?)?")
_ITERATIONS = f"/_iterations{VALUE_SUFFIX}"
_UNREADABLE = DataLossError, PathNotFoundError, PermissionDeniedError


def real_names(source: Source) -> dict[str, str]:
    """The real names that say more than their keys, by key. An unreadable graph gives none."""
    if not has_object_graph(source):
        return {}
    from ckpt.tensorflow.object_graph import variable_names

    try:
        names = variable_names(source)
    except _UNREADABLE:
        return {}
    keys = source.infos()
    return {
        key: name
        for key, name in names.items()
        if key in keys and not _NAMELESS.fullmatch(name) and name != readable_name(key)
    }


def real_aliases(source: Source) -> dict[str, str]:
    """The real names that stand for one tensor and no other, with its key."""
    if not (names := real_names(source)):
        return {}
    uses = Counter([*names.values(), *source.infos(), *aliases(source.infos())])
    return {name: key for key, name in names.items() if uses[name] == 1}


def reached_from(source: Source, route: Sequence[str] = ()) -> dict[str, str]:
    """The variables that an object of the graph holds, each with the key that it has for them."""
    from ckpt.tensorflow.object_graph import read_graph
    from ckpt.tensorflow.object_graph_keys import variable_key

    root = None
    with suppress(*_UNREADABLE):
        root = read_graph(source)
    if not root or not (start := root.at(route)):
        return {}
    routes: dict[object, tuple[str, ...]] = {
        root.at(route[:at]): () for at in range(len(route) + 1)
    }
    nodes, keys, found = [start], source.infos(), {}
    for node in nodes:
        for name, child in node.children.items():
            if child not in routes and f"/{name}/" != LISTED_WEIGHTS:
                routes[child] = (*routes[node], name)
                nodes.append(child)
                for *_, key in child.attributes:
                    if key in keys and key.endswith(VALUE_SUFFIX):
                        found[key] = variable_key(routes[child])
    return found


def select_in(source: Source, include: Patterns, exclude: Patterns) -> list[str]:
    if include is None and exclude is None:
        return list(source.infos())
    return selector_of(source).select(include, exclude)


def selector_of(source: Source, real: bool = True) -> Selector:
    """It reads the `real` names only for a pattern that fits no key."""
    keys, named = source.infos(), cache(lambda: real_names(source) if real else {})
    lent = [key for key in keys if LISTED_WEIGHTS in key] if has_object_graph(source) else []
    if not (places := reached_from(source) if lent else {}):
        return Selector(keys, source.name, named)
    return _WithLent(source, named, {places[key]: key for key in lent if key in places})


class _WithLent(Selector):
    """A weight that is stored under a Keras 3 optimizer also goes by its place in the model."""

    def __init__(
        self, source: Source, named: Callable[[], Mapping[str, str]], weights: Mapping[str, str]
    ) -> None:
        super().__init__(source.infos(), source.name, named)
        self._weights = weights
        self._counters = {
            key: key.partition(LISTED_WEIGHTS)[0] + _ITERATIONS for key in weights.values()
        }
        self._all = Selector({*self._keys, *weights, *self._counters.values()}, source.name, named)

    def included(self, pattern: Pattern) -> set[str]:
        return self.matches(pattern) or super().matches(pattern)

    def matches(self, pattern: Pattern) -> set[str]:
        if callable(pattern):
            return super().matches(pattern)
        found = self._all.matches(pattern)
        # A pattern for the whole optimizer, as its counter shows, does not mean the weights.
        meant = (name for name in found if self._counters.get(name) not in found)
        return {key for name in meant if (key := self._weights.get(name, name)) in self._keys}


def warn_of_shared_names(source: Source, keys: Collection[str]) -> None:
    unique = real_aliases(source)
    shared = {name for key, name in real_names(source).items() if key in keys} - unique.keys()
    if shared:
        warnings.warn(
            f"{source.name}: several tensors are called {some(sorted(shared))}, "
            "so these go by their keys",
            stacklevel=4,
        )


def refuse_swaps(source: Source, other: Source) -> None:
    """Keras numbers its weights by position, so one key may stand for two different layers."""
    if not (ours := _given_names(source)) or not (theirs := _given_names(other)):
        return
    known = set(theirs.values())
    for key, name in ours.items():
        if name in known and theirs.get(key, name) != name:
            raise InvalidArgumentError(
                f"{source.name} has {name!r} under the key {key!r}, where {other.name} has "
                f"{theirs[key]!r}; convert it to safetensors first, with the keys that its "
                "weights are to have"
            )


def _given_names(source: Source) -> dict[str, str]:
    """The real names, or else those of the layers, for the keys that no view has renamed."""
    homes = {key: source.stored_as(key) for key in source.infos()}
    files = {key: file for key, (file, there) in homes.items() if there == key}
    names = {file: real_names(file) or file.layer_names() for file in set(files.values())}
    return {key: names[file][key] for key, file in files.items() if key in names[file]}
