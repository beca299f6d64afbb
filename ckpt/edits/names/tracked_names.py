"""Between ckpt's names for what TensorFlow's and Keras's objects hold, and TensorFlow's own.

ckpt          model/layers/0/kernel
TensorFlow    model/_functional/_operations/1/_kernel, or optimizer/_trainable_variables/0
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckpt.core.composite import Composite
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.source import Source, has_object_graph
from ckpt.core.tree.containers import Place, Route, walk
from ckpt.core.tree.nodes import Branch, Leaf
from ckpt.core.tree.nodes import Node as TreeNode
from ckpt.core.tree.value import Tree
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.live_graph import Beside, LiveGraph, Placed, stored_key
from ckpt.frameworks.objects import tracking
from ckpt.frameworks.objects.tensorflow import members, nested, tracked_form
from ckpt.tensorflow.object_graph import Node, encode_graph, read_graph
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, address_of, variable_key

_MISFIT = "for_other_weights_or_optimizer"


def with_tracked_graph(source: Source, state: object, leaves: Mapping[str, Any]) -> Source:
    """A source that was made from `state` and given a graph, with TensorFlow's routes added."""
    if not (tops := _tops(state)) or (root := read_graph(source)) is None:
        return source
    placed: dict[int, Placed] = {}
    for route, value in tops.items():
        node = placed.setdefault(id(value), Placed(value, Node(), route)).node
        if not route:
            root = node
            continue
        for *above, name in route, "/".join(route).split("/"):  # a name with a `/` has both
            root.grow(tuple(above))[-1].children[name] = node
    graph = LiveGraph(placed.values())
    root.children.setdefault(SAVE_COUNTER, Node(placeholder=True))
    saved = reversed(source.about.tree.leaves(source.name))
    keys = {id(leaves["/".join(route)]): leaf.key for route, leaf in saved if leaf.key}
    for each in graph.placed.values():
        if key := keys.get(id(each.value)):
            graph.store(each, key)
    stored = InMemory({OBJECT_GRAPH_KEY: encode_graph(root)})
    return Composite.joining(source.about, [source, stored])


def under_own_names(source: Source, state: object) -> Source:
    """A checkpoint of TensorFlow's as ckpt would have saved it from `state`, with a tree."""
    if not has_object_graph(source) or source.about.tree.root(source.name):
        return source
    if not (tops := _tops(state)) or (root := read_graph(source)) is None:
        return source
    keys: dict[str, str] = {}
    with suppress(TypeError):  # the restore itself says what it cannot take
        keys = {variable_key(route): key for route, key in _matched(tops, root) if key}
    taken = set(keys.values())
    keys = {key: key for key in source.infos() if key not in taken} | keys
    homes = {new: (source, old) for new, old in keys.items() if source.info(old)}
    addresses = {key: at for key in homes if (at := address_of(key)) and at.optimizer is None}
    inner = {at.route[:end] for at in addresses.values() for end in range(len(at.route))}
    leaves = {at.route: key for key, at in addresses.items() if at.route and at.route not in inner}
    tree = _tree_of(nested(leaves))
    assert isinstance(tree, Branch)
    return Composite(replace(source.about, tree=Tree(tree)), [source], homes)


def _tops(state: object) -> dict[Route, Any]:
    """The objects in a state's containers, and its variables if there are any such objects."""
    if not {"tensorflow", "keras"} & sys.modules.keys():
        return {}
    if tracked_form(state):
        return {(): tracking.unwrapped(state)}
    tops = {}

    def note(place: Place) -> None:
        if tracked_form(place.value) or tracking.is_variable(place.value):
            tops[place.route], place.value = tracking.unwrapped(place.value), None

    for _ in walk(Place(state), note, skip_cycles=True):
        pass
    return tops if any(map(tracking.is_tracked, tops.values())) else {}


def _matched(tops: Mapping[Route, Any], root: Node) -> Iterator[tuple[Route, str | None]]:
    """Walk the objects beside the stored nodes. Gives ckpt's route to each, and the stored key."""
    beside = Beside()
    pending = [Placed(top, node, ()) for route, top in tops.items() if (node := root.at(route))]
    beside.walk(pending, may_build=True)
    beside.make_slots()
    for above, top in tops.items():
        for route, value, holders in members(top):
            if (found := beside.placed.get(id(value))) is None:
                continue
            if any(holder is each for holder in holders for each in beside.misfits):
                route = *route, _MISFIT  # so that the restore misses the moments
            yield (*above, *route), stored_key(found.node)
            if (names := tracking.optimizer_names(value)) and tracking.is_unbuilt(value):
                stored = found.node.children
                listed = list(stored.get(names.listed, Node()).children.values())
                if (last := stored.get(tracking.UNLISTED)) and last not in listed:
                    listed.append(last)
                for at, node in list(enumerate(listed))[len(tracking.listed_variables(value)) :]:
                    yield (*above, *route, names.listed, str(at)), stored_key(node)


def _tree_of(keys: dict[str, Any] | str) -> TreeNode:
    if isinstance(keys, str):
        return Leaf("array", keys)
    return Branch("dict", {name: _tree_of(below) for name, below in keys.items()})
