"""`object_graph=True`: TF2's keys, and the graph by which `tf.train.Checkpoint` finds them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt.core.composite import Composite
from ckpt.core.keys import OBJECT_GRAPH_KEY, VALUE_SUFFIX, readable_name
from ckpt.core.source import Source
from ckpt.edits.names.rekey import rekeyed
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.in_memory import InMemory
from ckpt.tensorflow.object_graph import Node, build_graph, read_graph
from ckpt.tensorflow.object_graph_keys import (
    SAVE_COUNTER,
    Route,
    address_of,
    slot_key,
    variable_key,
)


def with_object_graph(source: Source, leaves: Mapping[str, Any]) -> Source:
    """`leaves` are the objects behind the keys: a variable that has several is stored once."""
    if _has_fitting_graph(source):
        return source
    keys = [key for key in source.order() if key != OBJECT_GRAPH_KEY]
    tree = source.about.tree.listing(keys)
    literal = {leaf.key: route for route, leaf in tree.leaves(source.name)}
    variables = {readable_name(key): key for key in keys}
    slots = {key: slot for key in keys if (slot := _as_slot(key, variables))}
    firsts: dict[object, tuple[str, Route]] = {}
    new_keys, stored, other_routes = {}, {}, []
    for key in (key for key in keys if key not in slots):
        leaf = leaves.get(key)
        if address_of(key):
            new_keys[key] = stored[key] = key
            continue
        routes = _routes(key, literal.get(key, (key,)))
        identity = id(leaf) if hasattr(leaf, "__ckpt_value__") else key
        first_key, first = firsts.setdefault(identity, (key, routes[0]))
        new_keys[key] = stored[first_key] = variable_key(first)
        other_routes += [(route, first) for route in routes if route != first]
    for key, (variable, rest) in slots.items():
        new_keys[key] = stored[key] = slot_key(new_keys[variable], rest)

    graph = InMemory({OBJECT_GRAPH_KEY: build_graph(stored.values(), other_routes)})
    about = replace(source.about, tree=tree.relabel(new_keys, source.name))
    view = Composite.joining(about, [rekeyed(source, stored), graph])
    counter = view.info(variable_key((SAVE_COUNTER,)))
    if counter and (counter.dtype.name, counter.shape) != ("int64", ()):
        raise InvalidArgumentError(
            f"TensorFlow needs {SAVE_COUNTER!r} to be an int64 scalar, "
            f"not {counter.dtype} {counter.shape}; convert it or leave it out"
        )
    return view


def _as_slot(key: str, variables: Mapping[str, str]) -> tuple[str, Route] | None:
    """For a slot's short name, `w/opt/m`: its variable's key, and its optimizer's route and name.

    A variable has no attributes, so nothing else has a name below that of one.
    """
    steps = [] if address_of(key) else key.split("/")
    for depth in range(1, len(steps) - 1):
        variable = variables.get("/".join(steps[:depth]))
        if variable and (variable.endswith(VALUE_SUFFIX) or not address_of(variable)):
            return variable, tuple(steps[depth:])
    return None


def _has_fitting_graph(source: Source) -> bool:
    if (root := read_graph(source)) is None:
        return False
    named = {each.checkpoint_key for node in root.reachable() for each in node.attributes}
    keys = source.infos().keys() - {OBJECT_GRAPH_KEY}
    if not all(map(address_of, keys)):
        return False
    keys = {key for key in keys if key in named or not _is_beside_graph(key, source, root)}
    # By object, since one attribute may stand for several keys.
    return {key.rpartition("/")[0] for key in named} == {key.rpartition("/")[0] for key in keys}


def _is_beside_graph(key: str, source: Source, root: Node) -> bool:
    """What TensorFlow would not take from a Keras model has a bare node, or else no values."""
    if node := (address := address_of(key)) and root.at(address.route):
        return not (node.attributes or node.children or node.placeholder)
    return not source.infos()[key].size


def _routes(key: str, literal: Route) -> list[Route]:
    """A `/` in a name may join attributes or belong to a dict's key: serve both, likelier first."""
    split = tuple(key.split("/"))
    return [literal, split] if any("/" in name for name in literal[1:]) else [split, literal]
