"""What a program called its TF2 variables: `dense/kernel` for the key `variables/0/...`.

Only the object graph has these names. TensorFlow does not keep them unique.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache

from ckpt.core.keys import VALUE_SUFFIX, aliases, readable_name, some
from ckpt.core.selection import Pattern, Patterns, listed, select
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


def select_in(source: Source, include: Patterns, exclude: Patterns, real: bool = True) -> list[str]:
    """`select`, which reads the `real` names only for a pattern that fits no key.

    A weight that is stored under a Keras 3 optimizer also goes by its place in the model.
    """
    keys, named = source.infos(), cache(lambda: real_names(source) if real else {})
    is_filtered = (include is not None or exclude is not None) and has_object_graph(source)
    lent = [key for key in keys if LISTED_WEIGHTS in key] if is_filtered else []
    if not (places := reached_from(source) if lent else {}):
        return select(keys, include, exclude, source.name, named)
    weights = {places[key]: key for key in lent if key in places}
    counters = {key: key.partition(LISTED_WEIGHTS)[0] + _ITERATIONS for key in weights.values()}

    def matches(pattern: Pattern) -> set[str]:
        names = {*keys} if callable(pattern) else {*keys, *weights, *counters.values()}
        found = names.difference(select(names, None, pattern, source.name, named))
        # A pattern for the whole optimizer, as its counter shows, does not mean the weights.
        meant = (name for name in found if callable(pattern) or counters.get(name) not in found)
        return {weights.get(name, name) for name in meant} & keys.keys()

    chosen: set[str] = set()
    for pattern in (patterns := listed(include)):
        chosen.update(matches(pattern) or select(keys, pattern, None, source.name, named))
    chosen.update(() if patterns else select(keys, include, None, source.name))
    chosen.difference_update(*map(matches, listed(exclude)))
    return [key for key in keys if key in chosen]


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
