"""The object graph of a TF2 checkpoint: which Python attribute holds which tensor.

TensorFlow restores by walking this graph beside the live objects, and never looks at how a key is
spelled. Nodes are shared and form cycles, so the routes can be endless: nothing here lists them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from ckpt.core.keys import OBJECT_GRAPH_KEY, VARIABLE_VALUE
from ckpt.core.limits import MAX_GRAPH_BYTES, MAX_GRAPH_NODES
from ckpt.core.parsing import parse_message
from ckpt.core.source import Source, has_object_graph
from ckpt.errors import DataLossError, InvalidArgumentError
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, Route, address_of, is_text
from ckpt.tensorflow.protos import define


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

    def grow(self, route: Route) -> list[Node]:
        """The nodes along a route, this one included, made where they are missing."""
        nodes = [self]
        for name in route:
            if name not in nodes[-1].children:
                nodes[-1].children[name] = Node()
            nodes.append(nodes[-1].children[name])
        return nodes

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

    def node_at(number: int) -> Node:
        if not 0 <= number < len(nodes):
            raise _damaged(where, f"it refers to node {number} of {len(nodes)}")
        return nodes[number]

    stored = _stored_nodes(data, where)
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
    if not has_object_graph(source):
        return None
    return parse_graph(source.borrow([OBJECT_GRAPH_KEY])[0].item(), source.name)


def variable_names(source: Source) -> dict[str, str]:
    """Each variable's own name, by key. Much faster than `read_graph`, as it links no nodes."""
    if not has_object_graph(source):
        return {}
    stored = _stored_nodes(source.borrow([OBJECT_GRAPH_KEY])[0].item(), source.name)
    attributes = (each for node in stored for each in node.attributes)
    return {each.key: each.full_name for each in attributes if each.name == VARIABLE_VALUE}


def _stored_nodes(data: bytes, where: str) -> Any:
    if len(data) > MAX_GRAPH_BYTES:
        raise _damaged(where, f"its {len(data)} bytes are over the limit of {MAX_GRAPH_BYTES}")
    try:
        stored = parse_message(_graph_message(), data, tags=b"\x0a\x12\x1a").nodes
    except ValueError as error:
        raise _damaged(where, str(error)) from None
    if len(stored) > MAX_GRAPH_NODES:
        raise _damaged(where, f"its {len(stored)} nodes are over the limit of {MAX_GRAPH_NODES}")
    return stored


def _damaged(where: str, cause: str) -> DataLossError:
    return DataLossError(
        f"{where}: the object graph is damaged: {cause}; "
        f"exclude {OBJECT_GRAPH_KEY!r} to go by the tensors' names alone"
    )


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


def build_graph(keys: Iterable[str], other_routes: Iterable[tuple[Route, Route]] = ()) -> bytes:
    """The graph of variables with these keys. Each (other, first) route is a second way to one."""
    root = Node()
    add_variables(root, keys)
    for other, first in other_routes:
        if is_text("".join(other)):
            root.grow(other[:-1])[-1].children.setdefault(other[-1], root.grow(first)[-1])
    # `Checkpoint.restore` wants a counter and `Checkpoint.read` wants none. This satisfies both.
    root.children.setdefault(SAVE_COUNTER, Node(placeholder=True))
    return encode_graph(root)


def add_variables(root: Node, keys: Iterable[str]) -> None:
    for key in keys:
        address = address_of(key)
        if address is None or address.attribute != VARIABLE_VALUE or not is_text(key):
            raise InvalidArgumentError(
                f"an object graph cannot describe {key!r}: it is not a variable with a UTF-8 name"
            )
        node = root.grow(address.route)[-1]
        if address.optimizer is not None:
            slot = Slot(node, address.slot_name, Node())
            root.grow(address.optimizer)[-1].slots.append(slot)
            node = slot.value
        node.attributes.append(Attribute(VARIABLE_VALUE, "Variable", key))
