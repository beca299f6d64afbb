"""Making an object graph follow its tensors when they are renamed or dropped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from ckpt.core.keys import ATTRIBUTES
from ckpt.tensorflow.object_graph import Attribute, Node, Slot, encode_graph, parse_graph
from ckpt.tensorflow.object_graph_keys import Address, Route, address_of, is_text


def rewrite_graph(
    graph: bytes, new_keys: Mapping[str, str | None], *, always: bool = False
) -> bytes | None:
    """The graph after an edit, given each old key's new key, or None if it was dropped.

    A variable moves to the route that its new key spells, and takes its slots and its other routes
    along. The result is None if no graph can describe the new keys. If no key changes, the
    graph stays as it is, unless `always`: a rewrite also drops what `new_keys` does not list.
    """
    if not always and all(old == new for old, new in new_keys.items()):
        return graph
    old_root = parse_graph(graph)
    siblings = defaultdict(list)
    for key in new_keys:
        siblings[key.rpartition(ATTRIBUTES)[0]].append(key)

    @cache
    def renamed(stem: str) -> set[str | None]:
        """What becomes of an attribute's key: one answer, unless its tensors part ways."""
        if stem in new_keys:
            return {new_keys[stem]}
        keys = (key for key in siblings[stem.rpartition(ATTRIBUTES)[0]] if key.startswith(stem))
        return {_without(new_keys[key], key[len(stem) :]) for key in keys} or {None}

    moves = []
    for node in old_root.reachable():
        for attribute in node.attributes:
            if None in (answers := renamed(attribute.checkpoint_key)):
                continue
            key = next(iter(answers)) or ""
            if len(answers) > 1 or (new := address_of(key)) is None or not is_text(key):
                return None
            old = address_of(attribute.checkpoint_key) or new
            moves.append(_Move(node, attribute._replace(checkpoint_key=key), old, new))
    return encode_graph(_Rewrite(old_root).apply(moves)) if moves else None


def _without(key: str | None, suffix: str) -> str | None:
    return key and (key.removesuffix(suffix) if key.endswith(suffix) else "")


class _Move(NamedTuple):
    node: Node
    attribute: Attribute
    old: Address
    new: Address


class _Rewrite:
    """Grows the routes that the new keys spell, then carries over the edges that no key spells."""

    def __init__(self, old_root: Node) -> None:
        self.old_root, self.root = old_root, Node()
        #: Where the edges into an old node now lead.
        self.homes = {old_root: self.root}
        #: (old, new): the new node takes over the old one's edges. An ordered set.
        self.heirs = {(old_root, self.root): None}
        self.spelled: set[tuple[Node, str]] = set()

    def apply(self, moves: list[_Move]) -> Node:
        nodes = self.old_root.reachable()
        owners = {slot.value: (node, slot.variable) for node in nodes for slot in node.slots}
        # What stays put goes first, so that a container which is split keeps its place.
        for node, attribute, old, new in sorted(moves, key=lambda move: move.old != move.new):
            if new.optimizer is None:
                self.move(node, old.route, new.route).attributes.append(attribute)
        for node, attribute, old, new in moves:
            if new.optimizer is None:
                continue
            optimizer, variable = owners.get(node, (None, None))
            if optimizer and optimizer not in self.homes:
                self.move(optimizer, old.optimizer or (), new.optimizer)
            holder = self.homes[optimizer] if optimizer else self.root.grow(new.optimizer)[-1]
            named = self.root.at(new.route)
            target = self.homes.get(variable) if variable else None
            if named and named.attributes and (old.route != new.route or not target):
                target = named
            if target:
                holder.slots.append(Slot(target, new.slot_name, Node(attributes=[attribute])))
        for node in nodes:
            if node not in self.homes and (node.children or not node.attributes):
                self.inherit(node, Node(placeholder=node.placeholder))
        for old_node, heir in self.heirs:
            heir.saver = heir.saver or old_node.saver
            for name, child in old_node.children.items():
                if (old_node, name) not in self.spelled and child in self.homes:
                    heir.children.setdefault(name, self.homes[child])
        for old_node, home in reversed(self.homes.items()):
            self.keep_order(old_node, home)
        return self.root

    def keep_order(self, old: Node, new: Node) -> None:
        """Keras orders weights by their edges, and TensorFlow binds a node by its first edge."""
        places: dict[tuple[str | None, Node | None], int] = {}
        for place, (name, child) in enumerate(old.children.items()):
            places[name, self.homes.get(child)] = place
            places.setdefault((None, self.homes.get(child)), place)

        def place_of(edge: tuple[str, Node]) -> int:
            return places.get(edge, places.get((None, edge[1]), len(old.children)))

        new.children = dict(sorted(new.children.items(), key=place_of))

    def move(self, node: Node, old: Route, new: Route) -> Node:
        after = self.root.grow(new)
        self.inherit(node, after[-1])
        before = [self.old_root]
        for name in old:
            before.append(before[-1].children.get(name) or Node())
        if before[-1] is node:
            self.spelled.update(zip(before, old, strict=False))
            for i, j in _counterparts(old, new):
                self.inherit(before[i], after[j])
        return after[-1]

    def inherit(self, old: Node, new: Node) -> None:
        self.homes.setdefault(old, new)
        self.heirs[old, new] = None


def _counterparts(old: Route, new: Route) -> Iterator[tuple[int, int]]:
    """The depths at which two routes pass through what is taken for the same container."""
    shorter = min(len(old), len(new))
    for depth in range(1, shorter):
        if len(old) != len(new) and old[depth - 1] != new[depth - 1]:
            break
        yield depth, depth
    for up in range(1, shorter + 1):
        if old[-up] != new[-up]:
            break
        yield len(old) - up, len(new) - up
