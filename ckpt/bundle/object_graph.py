"""The object graph of a TF2 checkpoint: which Python attribute holds which tensor.

TensorFlow restores by walking this graph beside the live objects, and never looks at how a key is
spelled. A key only records the first route to its node:

    net/dense/kernel/.ATTRIBUTES/VARIABLE_VALUE
    net/dense/kernel/.OPTIMIZER_SLOT/opt/m/.ATTRIBUTES/VARIABLE_VALUE
    `-- variable ---'                `-' `- slot name
                               optimizer

Nodes are shared and form cycles, so the routes can be endless: nothing here lists them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ckpt.bundle.messages import define
from ckpt.core.dtypes import STRING
from ckpt.core.names import OBJECT_GRAPH_KEY
from ckpt.core.source import Source
from ckpt.errors import DataLossError, InvalidArgumentError

VARIABLE_VALUE = "VARIABLE_VALUE"
SAVE_COUNTER = "save_counter"
MAX_GRAPH_BYTES = 256 << 20
MAX_GRAPH_NODES = 1 << 19
MAX_GRAPH_FIELDS = 1 << 22

_ATTRIBUTES = "/.ATTRIBUTES/"
_SLOT = ".OPTIMIZER_SLOT"
_ESCAPE = re.compile(r"\.([.S])")

#: The names of the edges from the root to a node.
Route = tuple[str, ...]


class Attribute(NamedTuple):
    name: str
    #: The variable's own name, which is only informative.
    full_name: str
    #: A key, or the start of several: `t/.ATTRIBUTES/table` for `...table-keys` and `-values`.
    checkpoint_key: str


class Slot(NamedTuple):
    """What an optimizer keeps for one variable."""

    variable: Node
    name: str
    value: Node


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One Python object. Nodes compare and hash by identity; a walk must mind cycles."""

    #: In stored order.
    children: dict[str, Node] = field(default_factory=dict)
    attributes: list[Attribute] = field(default_factory=list)
    #: On an optimizer's node. Their values are nobody's children.
    slots: list[Slot] = field(default_factory=list)
    #: The message that names a custom saver, which ckpt only keeps.
    saver: bytes | None = None
    #: TensorFlow expects values here although there are none: see `build_graph`.
    placeholder: bool = False

    def at(self, route: Iterable[str]) -> Node | None:
        node: Node | None = self
        for name in route:
            node = node and node.children.get(name)
        return node

    def reachable(self) -> list[Node]:
        """This node and all below it, each once, breadth first; slot values last."""
        nodes, seen = [self], {self}
        for node in nodes:
            for child in node.children.values():
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)
        values = (slot.value for node in nodes for slot in node.slots if slot.variable in seen)
        return nodes + [value for value in dict.fromkeys(values) if value not in seen]


class Address(NamedTuple):
    """A key, taken apart."""

    route: Route
    attribute: str
    #: For a slot, `route` leads to its variable.
    optimizer: Route | None = None
    slot_name: str = ""


def variable_key(route: Route) -> str:
    escaped = (name.replace(".", "..").replace("/", ".S") for name in route)
    return "/".join(escaped) + _ATTRIBUTES + VARIABLE_VALUE


def address_of(key: str) -> Address | None:
    """None for a key that TensorFlow would not accept in a graph."""
    path, marker, attribute = key.rpartition(_ATTRIBUTES)
    if not marker:
        return None
    steps = path.split("/") if path else []
    names = tuple(_ESCAPE.sub(lambda found: "/" if found[1] == "S" else ".", s) for s in steps)
    if _SLOT not in steps[:-1]:
        return Address(names, attribute)
    at = steps.index(_SLOT)
    optimizer = names[at + 1 : -1]
    return Address(names[:at], attribute, () if optimizer == ("",) else optimizer, names[-1])


@cache
def _graph_message() -> Any:
    return define(
        {
            "Graph": {"nodes": (1, "Object[]")},
            "Object": {
                "children": (1, "Child[]"),
                "attributes": (2, "Attribute[]"),
                "slots": (3, "Slot[]"),
                "saver": (4, "bytes?"),
                "has_values": (5, "Flag"),
            },
            "Child": {"node": (1, "int32"), "name": (2, "string")},
            "Attribute": {"name": (1, "string"), "full_name": (2, "string"), "key": (3, "string")},
            "Slot": {"variable": (1, "int32"), "name": (2, "string"), "value": (3, "int32")},
            "Flag": {"value": (1, "bool")},
        }
    ).Graph


def parse_graph(data: bytes, where: str = "the checkpoint") -> Node:
    """The root of a stored graph."""

    def damaged(cause: str) -> DataLossError:
        return DataLossError(
            f"{where}: the object graph is damaged: {cause}; "
            f"exclude {OBJECT_GRAPH_KEY!r} to go by the tensors' names alone"
        )

    def node_at(number: int) -> Node:
        if not 0 <= number < len(nodes):
            raise damaged(f"it refers to node {number} of {len(nodes)}")
        return nodes[number]

    # Two bytes can cost the parser sixty. Every message begins with one of these tags.
    tags = b"\x0a\x12\x1a\x8a\x92\x9a"
    if len(data) > MAX_GRAPH_BYTES or sum(map(data.count, tags)) > MAX_GRAPH_FIELDS:
        raise damaged(
            f"it is over the limit of {MAX_GRAPH_BYTES} bytes or {MAX_GRAPH_FIELDS} fields"
        )
    try:
        stored = _graph_message().FromString(data).nodes
    except (DecodeError, UnicodeDecodeError):
        raise damaged("it does not parse") from None
    if len(stored) > MAX_GRAPH_NODES:
        raise damaged(f"its {len(stored)} nodes are over the limit of {MAX_GRAPH_NODES}")
    nodes = [Node() for _ in stored]
    for node, found in zip(nodes, stored, strict=True):
        for child in found.children:
            node.children.setdefault(child.name, node_at(child.node))
        node.attributes = [Attribute(a.name, a.full_name, a.key) for a in found.attributes]
        node.slots = [Slot(node_at(s.variable), s.name, node_at(s.value)) for s in found.slots]
        node.saver = found.saver if found.HasField("saver") else None
        node.placeholder = found.has_values.value and not (
            node.children or node.attributes or node.slots
        )
    return nodes[0] if nodes else Node()


def read_graph(source: Source) -> Node | None:
    """The root of a source's graph, if it has one."""
    info = source.info(OBJECT_GRAPH_KEY)
    if info is None or info.dtype != STRING or info.shape:
        return None
    return parse_graph(source.borrow([OBJECT_GRAPH_KEY])[0].item(), source.name)


def encode_graph(root: Node) -> bytes:
    """What can be reached from the root, numbered as TensorFlow does."""
    nodes = root.reachable()
    numbers = {node: number for number, node in enumerate(nodes)}
    with_values = _with_values(nodes)
    graph = _graph_message()()
    for node in nodes:
        stored = graph.nodes.add(saver=node.saver)
        for name, child in node.children.items():
            if child in numbers:
                stored.children.add(node=numbers[child], name=name)
        for name, full_name, key in node.attributes:
            stored.attributes.add(name=name, full_name=full_name, key=key)
        for variable, name, value in node.slots:
            if variable in numbers and value in numbers:
                stored.slots.add(variable=numbers[variable], name=name, value=numbers[value])
        stored.has_values.value = node in with_values
    return bytes(graph.SerializeToString())


def _with_values(nodes: Sequence[Node]) -> set[Node]:
    parents = defaultdict(list)
    for node in nodes:
        for child in node.children.values():
            parents[child].append(node)
    pending = [n for n in nodes if n.attributes or n.slots or n.saver or n.placeholder]
    found = set(pending)
    while pending:
        fresh = set(parents[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def _grow(root: Node, route: Route) -> list[Node]:
    """The nodes along a route, root included, made where they are missing."""
    nodes = [root]
    for name in route:
        if name not in nodes[-1].children:
            nodes[-1].children[name] = Node()
        nodes.append(nodes[-1].children[name])
    return nodes


def build_graph(keys: Iterable[str], other_routes: Iterable[tuple[Route, Route]] = ()) -> bytes:
    """The graph of variables with these keys. Each (other, first) route is a second way to one."""
    root = Node()
    for key in keys:
        address = address_of(key)
        if address is None or address.attribute != VARIABLE_VALUE or not _is_text(key):
            raise InvalidArgumentError(
                f"an object graph cannot describe {key!r}: it is not a variable with a UTF-8 name"
            )
        node = _grow(root, address.route)[-1]
        if address.optimizer is not None:
            slot = Slot(node, address.slot_name, Node())
            _grow(root, address.optimizer)[-1].slots.append(slot)
            node = slot.value
        node.attributes.append(Attribute(VARIABLE_VALUE, "Variable", key))
    for other, first in other_routes:
        if _is_text("".join(other)):
            _grow(root, other[:-1])[-1].children.setdefault(other[-1], _grow(root, first)[-1])
    # `Checkpoint.restore` wants a counter and `Checkpoint.read` wants none. This satisfies both.
    root.children.setdefault(SAVE_COUNTER, Node(placeholder=True))
    return encode_graph(root)


def _is_text(name: str) -> bool:
    return name.isascii() or not re.search("[\ud800-\udfff]", name)


def rewrite_graph(graph: bytes, new_keys: Mapping[str, str | None]) -> bytes | None:
    """The graph after an edit, given each old key's new key, or None if it was dropped.

    A variable moves to the route that its new key spells, and takes its slots and its other routes
    along. The result is None if no graph can describe the new keys.
    """
    if all(old == new for old, new in new_keys.items()):
        return graph
    old_root = parse_graph(graph)
    siblings = defaultdict(list)
    for key in new_keys:
        siblings[key.rpartition(_ATTRIBUTES)[0]].append(key)

    @cache
    def renamed(stem: str) -> set[str | None]:
        """What becomes of an attribute's key: one answer, unless its tensors part ways."""
        if stem in new_keys:
            return {new_keys[stem]}
        keys = (key for key in siblings[stem.rpartition(_ATTRIBUTES)[0]] if key.startswith(stem))
        return {_without(new_keys[key], key[len(stem) :]) for key in keys} or {None}

    moves = []
    for node in old_root.reachable():
        for attribute in node.attributes:
            if None in (answers := renamed(attribute.checkpoint_key)):
                continue
            key = next(iter(answers)) or ""
            if len(answers) > 1 or (new := address_of(key)) is None or not _is_text(key):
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
            holder = self.homes[optimizer] if optimizer else _grow(self.root, new.optimizer)[-1]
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
        after = _grow(self.root, new)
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
