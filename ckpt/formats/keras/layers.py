"""Finding a Keras 2 model's layers and weights in its object graph.

The graph has attribute names in the order of their assignment, and no classes. So what a node is
must be told from the names of its children.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ckpt.core.keys import VARIABLE_VALUE, some
from ckpt.core.limits import MAX_NESTING
from ckpt.errors import InvalidArgumentError, ResourceExhaustedError
from ckpt.tensorflow.object_graph import Node
from ckpt.tensorflow.object_graph_keys import SAVE_COUNTER, Route

_NUMBERED_LAYER = re.compile(r"layer_with_weights-([0-9]{1,9})")
#: What a SavedModel adds to every layer: further routes to the same variables.
_SAVED_MODEL_EDGES = {"keras_api", "variables", "trainable_variables", "non_trainable_variables"}
_OPTIMIZER_EDGES = {"_iterations", "iter", "base_optimizer"}
#: The variables of Keras's metrics and random generators, which Keras 3 does not count as weights.
_NOT_WEIGHTS = {
    *("total", "count", "accumulator", "total_cm", "_state_var"),
    *("true_positives", "false_positives", "true_negatives", "false_negatives"),
}
#: The weights of Keras's own layers.
_TRAINABLE = {
    *("kernel", "bias", "recurrent_kernel", "depthwise_kernel", "pointwise_kernel"),
    *("embeddings", "gamma", "beta", "alpha", "concat_score_weight"),
}
_NOT_TRAINABLE = {"moving_mean", "moving_variance", "vector_u"}
_NORMALIZATION = {"mean", "variance", "count"}


class Held(NamedTuple):
    """A variable or a layer, as its owner holds it."""

    node: Node
    #: The attribute names that lead to it from the owner.
    route: Route
    #: The list or dict that it is in, which may have been filled after later attributes were set.
    container: str | None = None


def key_of(node: Node) -> str | None:
    """The key of a variable's value. None for any other node."""
    return next((a.checkpoint_key for a in node.attributes if a.name == VARIABLE_VALUE), None)


def name_of(variable: Node) -> str:
    """The variable's own name, with the scopes of the layers that were running when it was made."""
    return variable.attributes[0].full_name


def lists_its_layers(node: Node) -> bool:
    """Whether it is a Functional or Sequential model, whose order of layers is on record."""
    return any(map(_NUMBERED_LAYER.fullmatch, node.children))


def too_deep(where: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"{where}: objects are nested over {MAX_NESTING} deep")


class Graph:
    def __init__(self, root: Node, where: str) -> None:
        self.root, self._where = root, where
        self._trained = _trained(root)

    def model(self) -> Node:
        """The root, or the one model that a `tf.train.Checkpoint` at the root holds."""
        root = self.root
        if lists_its_layers(root) or root.children.get("root") is root:
            return root
        layers = [member for member in self.members(root)[1] if self.variables_below(member.node)]
        is_wrapper = SAVE_COUNTER in root.children
        if "keras_api" in root.children or not layers:
            return root
        if len(layers) == 1 and not layers[0].container:
            inner = layers[0].node
            has_layers = any(self.variables_below(m.node) for m in self.members(inner)[1])
            return inner if has_layers else root
        if is_wrapper and any(lists_its_layers(member.node) for member in layers):
            names = some(dict.fromkeys(member.route[0] for member in layers))
            raise InvalidArgumentError(
                f"{self._where} holds several models: {names}. A Keras file holds one, so leave "
                f"the others out, as in --exclude '{layers[-1].route[0]}/*'"
            )
        return root

    def members(self, owner: Node) -> tuple[list[Held], list[Held]]:
        """The owner's variables and its layers, each once and in order."""
        children = dict(_edges(owner))
        numbered = {n: int(found[1]) for n in children if (found := _NUMBERED_LAYER.fullmatch(n))}
        direct, listed = [], []
        for name in [*sorted(numbered, key=numbered.__getitem__), *children]:
            if not _is_list(child := children[name]):
                direct.append(Held(child, (name,)))
                listed.append(direct[-1])
            else:
                items = self._items(child, (name,), {child})
                listed += [Held(node, route, name) for node, route in items]

        # `add_weight` gives each weight an edge of its own, in the true order, but a later weight
        # of the same name replaces it. A list that holds such a weight gives the order instead.
        with_edge = {member.node for member in direct}
        ordering = {m.container for m in listed if key_of(m.node) and m.node not in with_edge}
        in_lists = {member.node for member in listed if member.container in ordering}
        variables = [
            member
            for member in listed
            if key_of(member.node)
            and (member.container in ordering if member.node in in_lists else not member.container)
        ]
        layers = [m for m in listed if not key_of(m.node) and m.node not in (owner, self.root)]
        return _each_once(variables), _each_once(layers)

    def _items(self, items: Node, route: Route, seen: set[Node]) -> Iterator[tuple[Node, Route]]:
        if len(route) > MAX_NESTING:
            raise too_deep(self._where)
        for name, item in sorted(_edges(items), key=lambda edge: (len(edge[0]), edge[0])):
            if not _is_list(item):
                yield item, (*route, name)
            elif item not in seen:
                seen.add(item)
                yield from self._items(item, (*route, name), seen)

    def layers_of_model(self, model: Node) -> list[Held]:
        """What Keras 3 has in `model.layers`, less those without weights."""
        layers = [member for member in self.members(model)[1] if self.variables_below(member.node)]
        if lists_its_layers(model):
            return [member for member in layers if _NUMBERED_LAYER.fullmatch(member.route[0])]
        return _each_once([inner for member in layers for inner in self._unpacked(model, member)])

    def _unpacked(self, model: Node, member: Held) -> list[Held]:
        """The layers in a dict, or else just the member.

        In the graph a dict looks like a layer that holds layers. Only a layer adds its own scope to
        the names of the variables below it.
        """
        variables, layers = self.members(member.node)
        scopes = {tuple(name_of(v).split("/")[:2]) for v in self.variables_below(member.node)}
        outermost = {name_of(v).partition("/")[0] for v in self.variables_below(model)}
        if variables or lists_its_layers(member.node) or len(scopes) < 2 or len(outermost) > 1:
            return [member]
        return [
            Held(layer.node, member.route + layer.route, member.route[0])
            for layer in layers
            if self.variables_below(layer.node)
        ]

    def below(self, top: Node) -> list[Node]:
        """The node and all that it holds, less optimizers, metrics and the way back to the root."""
        nodes, seen = [top], {top, self.root}
        for node in nodes:
            fresh = dict.fromkeys(child for _, child in _edges(node) if child not in seen)
            seen.update(fresh)
            nodes += fresh
        return nodes

    def variables_below(self, top: Node) -> list[Node]:
        return list(filter(key_of, self.below(top)))

    def is_trainable(self, variable: Held, owner: Node) -> bool | None:
        """Whether the weight trains while its layer is not frozen. None if the file cannot say."""
        names = {name for name, child in owner.children.items() if child is variable.node}
        if variable.node in self._trained:
            return True
        # A SavedModel lists each layer's trainable variables, but none if the layer was frozen.
        if (trains := owner.children.get("trainable_variables")) and trains.children:
            return False
        if names & _NOT_TRAINABLE or (
            names & _NORMALIZATION and owner.children.keys() >= _NORMALIZATION
        ):
            return False
        return True if names & _TRAINABLE else None


def _edges(node: Node) -> Iterator[tuple[str, Node]]:
    """The children that can hold weights."""
    for name, child in node.children.items():
        bookkeeping = name in _SAVED_MODEL_EDGES and not key_of(child)
        if not (bookkeeping or name in ("optimizer", SAVE_COUNTER) or _is_state(child)):
            yield name, child


def _is_optimizer(node: Node) -> bool:
    return bool(node.slots or node.children.keys() & _OPTIMIZER_EDGES)


def _is_state(node: Node) -> bool:
    """Whether it is a metric, a random generator or an optimizer."""
    variables = {name for name, child in node.children.items() if key_of(child)}
    if variables and variables <= _NOT_WEIGHTS:
        # A layer may have a variable named `count` too. It is told by the layers inside it.
        return not any(
            key_of(grandchild)
            for name, child in node.children.items()
            if name not in _SAVED_MODEL_EDGES
            for grandchild in child.children.values()
        )
    return bool(node.slots) or (_is_optimizer(node) and not _holds_layers(node))


def _holds_layers(node: Node) -> bool:
    inner = (child.children.keys() for child in node.children.values())
    return any(names & _TRAINABLE for names in (node.children.keys(), *inner))


def _is_list(node: Node) -> bool:
    return bool(node.children) and all(name.isdigit() for name in node.children)


def _each_once(members: list[Held]) -> list[Held]:
    first: dict[Node, Held] = {}
    for member in members:
        first.setdefault(member.node, member)
    return list(first.values())


def _trained(root: Node) -> set[Node]:
    """The variables that an optimizer keeps state for, or that a SavedModel lists as trainable."""
    nodes = root.reachable()
    found = {slot.variable for node in nodes for slot in node.slots}
    followed = set()
    for node in nodes:
        if trains := node.children.get("trainable_variables"):
            found.update(trains.children.values())
        if _is_optimizer(node) and (state := node.children.get("_variables")):
            # Newer optimizers have no slots, but name their state `Adam/m/<the weight's name>`.
            names = (name_of(v).split("/", 2) for v in state.children.values() if key_of(v))
            followed |= {parts[2] for parts in names if len(parts) == 3}
    variables = list(filter(key_of, nodes))
    uses = Counter(map(name_of, variables))
    return found | {v for v in variables if name_of(v) in followed and uses[name_of(v)] == 1}
