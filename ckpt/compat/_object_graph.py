"""A program's objects as TensorFlow's object graph, with a key for each variable."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.compat._module import AnyVariable, children_of, slots_of
from ckpt.core.dtypes import object_array
from ckpt.core.keys import OBJECT_GRAPH_KEY, OPTIMIZER_SLOT, VALUE_SUFFIX, VARIABLE_VALUE
from ckpt.tensorflow.object_graph import Attribute, Node, Slot, encode_graph
from ckpt.tensorflow.object_graph_keys import Route, variable_key


def tensors_of(tops: Sequence[object]) -> dict[str, object]:
    """What to save: the variables and their graph."""
    root, variables = graph_of(tops)
    return {**variables, OBJECT_GRAPH_KEY: object_array([encode_graph(root)], ())}


def graph_of(tops: Sequence[object]) -> tuple[Node, dict[str, AnyVariable]]:
    """The graph's root, and the variables by key. A key spells the shortest route."""
    root, variables = Node(), {}
    nodes: dict[int, tuple[Node, Route]] = {id(top): (root, ()) for top in tops}
    holders = list(tops)

    def add(node: Node, key: str, variable: AnyVariable) -> None:
        node.attributes.append(Attribute(VARIABLE_VALUE, variable.name or "Variable", key))
        variables[key] = variable

    for holder in holders:  # the list grows, so the walk is breadth first
        node, route = nodes[id(holder)]
        if isinstance(holder, AnyVariable):
            add(node, variable_key(route), holder)
        for name, child in children_of(holder).items():
            if id(child) not in nodes:
                nodes[id(child)] = Node(), (*route, name)
                holders.append(child)
            node.children.setdefault(name, nodes[id(child)][0])
    for holder in holders:
        optimizer, route = nodes[id(holder)]
        for variable, name, value in slots_of(holder):
            if id(variable) in nodes:  # TensorFlow keeps a slot only with its variable
                owner, owner_route = nodes[id(variable)]
                path = f"{_path(owner_route)}{OPTIMIZER_SLOT}{_path(route)}/{_path((name,))}"
                optimizer.slots.append(slot := Slot(owner, name, Node()))
                add(slot.value, path + VALUE_SUFFIX, value)
    return root, variables


def _path(route: Route) -> str:
    return variable_key(route).removesuffix(VALUE_SUFFIX)
