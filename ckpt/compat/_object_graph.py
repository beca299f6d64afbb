"""A program's objects as TensorFlow's object graph, with a key for each variable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpt.compat._module import children_of, followed_of, slots_of
from ckpt.core.dtypes import object_array
from ckpt.core.keys import OBJECT_GRAPH_KEY, VARIABLE_VALUE
from ckpt.errors import FailedPreconditionError
from ckpt.frameworks.live_graph import LiveGraph, Placed
from ckpt.frameworks.objects import building, tracking
from ckpt.frameworks.objects.tensorflow import require_built
from ckpt.frameworks.tensorflow import is_a
from ckpt.tensorflow.object_graph import Attribute, Node, Slot, encode_graph
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, slot_key, variable_key

COUNTER_KEY = variable_key((SAVE_COUNTER,))
_NETS = (tracking.LAYER, "tensorflow.Module")


class Graph(NamedTuple):
    root: Node
    #: By key, which spells the shortest route.
    variables: dict[str, Any]
    #: The objects of TensorFlow and Keras.
    tracked: list[Placed]


def tensors_of(tops: Sequence[object], *, as_step: bool = False) -> dict[str, object]:
    """What to save: the variables and their graph. A step must be fit to replace earlier ones."""
    root, variables, tracked = graph_of(tops)
    for value, _, route in tracked:
        try:
            if is_a(value, tracking.MODEL) or (len(route) <= 1 and is_a(value, *_NETS)):
                require_built(value)
            if tracking.optimizer_names(value) and building.awaits_build(value):
                _require_not_deferred(value)
        except TypeError as error:
            raise FailedPreconditionError(f"cannot save {'/'.join(route)!r}: {error}") from None
    if as_step and not variables.keys() - {COUNTER_KEY}:
        raise FailedPreconditionError(
            "the Checkpoint holds no variables, and this save would take the place of one that "
            "does; give it the model, or call the model first if that makes its variables"
        )
    return {**variables, OBJECT_GRAPH_KEY: object_array([encode_graph(root)], ())}


def _require_not_deferred(optimizer: object) -> None:
    if not tracking.waiting(optimizer):
        raise TypeError("its moments are restored only once it is built; build it or take a step")


def graph_of(tops: Sequence[object]) -> Graph:
    root, variables = Node(), {}
    graph = LiveGraph([Placed(top, root, ()) for top in tops], children_of, followed_of)
    placed = graph.placed
    for each in placed.values():
        if tracking.is_variable(each.value):
            variables[key := variable_key(each.route)] = each.value
            graph.store(each, key)
    for holder, optimizer, route in placed.values():
        for variable, name, value in slots_of(holder):
            if owner := placed.get(id(variable)):  # TensorFlow keeps a slot only with its variable
                variables[key := slot_key(variable_key(owner.route), (*route, name))] = value
                node = Node(attributes=[Attribute(VARIABLE_VALUE, value.name or "Variable", key)])
                optimizer.slots.append(Slot(owner.node, name, node))
    tracked = [each for each in placed.values() if tracking.is_tracked(each.value)]
    return Graph(root, variables, tracked)
