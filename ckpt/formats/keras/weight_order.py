"""The order in which Keras 3 assigns the weights of an `.h5`, as far as a checkpoint records it.

Keras 3 goes by position alone. For each layer of the model it takes the trainable weights and then
the rest; within each kind, a layer's own weights come before those of the layers inside it.

It does compare shapes. So where the order is in doubt and a wrong one would fit the same shapes,
the conversion is refused; where Keras would notice, a warning is enough.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpt.core.geometry import Shape
from ckpt.core.limits import MAX_NESTING
from ckpt.core.source import TensorInfo
from ckpt.errors import InvalidArgumentError
from ckpt.formats.keras.layers import Graph, Held, key_of, name_of, too_deep
from ckpt.tensorflow.object_graph import Node
from ckpt.tensorflow.object_graph_keys import Route

#: Layers of Keras's own that hold several, and are frozen whole or not at all.
_SEALED = {"_query_dense", "forward_layer"}
_NUMBERED_NAME = re.compile(r"(.*?)(?:_([0-9]{1,9}))?", re.DOTALL)


class Weight(NamedTuple):
    key: str
    #: The attribute names that lead to it from the model.
    route: Route
    trainable: bool | None


class Layer(NamedTuple):
    route: Route
    weights: list[Weight]


class Order:
    """The layers of the model in a graph, each with its weights in Keras 3's order."""

    def __init__(self, graph: Graph, infos: Mapping[str, TensorInfo], where: str) -> None:
        self._graph, self._infos, self._where = graph, infos, where
        #: What had to be assumed. If an assumption is wrong, Keras reports a mismatch of shapes.
        self.doubts: list[str] = []
        #: The layers whose order changes if they, or parts of them, are frozen.
        self.nested: list[str] = []

        self.model = graph.model()
        members = graph.layers_of_model(self.model)
        self._check_containers(members, ())
        self.layers = [self._layer(member) for member in members]
        self.top_level = self._sorted(list(self._own(self.model, (), set())))

    def _layer(self, member: Held) -> Layer:
        weights = list(self._weights(member.node, member.route, {self.model}))
        owners = {weight.route[:-1] for weight in weights}
        if len(owners) > 1 and not _SEALED & member.node.children.keys():
            self.nested.append("/".join(member.route))
        return Layer(member.route, self._sorted(weights))

    def _weights(self, layer: Node, route: Route, seen: set[Node]) -> Iterator[Weight]:
        if len(route) > MAX_NESTING:
            raise too_deep(self._where)
        seen.add(layer)
        yield from self._own(layer, route, seen)
        members = self._graph.members(layer)[1]
        self._check_containers(members, route)
        for member in members:
            if member.node not in seen:
                yield from self._weights(member.node, route + member.route, seen)

    def _own(self, layer: Node, route: Route, seen: set[Node]) -> Iterator[Weight]:
        members = self._graph.members(layer)[0]
        self._check_containers(members, route)
        for member in members:
            if member.node not in seen:
                seen.add(member.node)
                trainable = self._graph.is_trainable(member, layer)
                yield Weight(self._key(member.node), route + member.route, trainable)

    def _key(self, variable: Node) -> str:
        key = key_of(variable)
        if key is None or key not in self._infos:
            raise InvalidArgumentError(
                f"{self._where}: the model has a weight {key!r} that the checkpoint lacks"
            )
        return key

    def _sorted(self, weights: list[Weight]) -> list[Weight]:
        """The trainable weights first, with those that may or may not be trainable.

        Raises if a mistake about one of those would swap two weights of the same shape.
        """
        first = [weight for weight in weights if weight.trainable is not False]
        last = [weight for weight in weights if weight.trainable is False]
        for at, weight in enumerate(first):
            if weight.trainable:
                continue
            # If this weight is not trainable, one of these later ones moves up into its place.
            replacements = []
            for later in first[at + 1 :]:
                replacements.append(later)
                if later.trainable:
                    break
            else:
                replacements += [w for w in last[:1] if weights.index(w) < weights.index(weight)]
            path = "/".join(weight.route)
            for replacement in replacements:
                if self._infos[replacement.key].shape == self._infos[weight.key].shape:
                    raise self._unknown(
                        f"the file does not say whether {path!r} is trainable, and "
                        f"{'/'.join(replacement.route)!r} has the same shape"
                    )
            if replacements:
                self.doubts.append(f"whether {path!r} is trainable")
        return first + last

    def _check_containers(self, members: Sequence[Held], route: Route) -> None:
        """Note or raise where a list makes the order uncertain.

        Keras 3 orders members by when each was added. The graph records only when their list was
        assigned, and it may have been filled after later attributes were set.
        """
        if not any(member.container for member in members):
            return
        shapes = {member.node: self._shapes(member.node) for member in members}
        members = [member for member in members if shapes[member.node]]
        for one, other in itertools.combinations(members, 2):
            if one.container in (None, other.container):
                continue
            first, second = ("/".join(route + member.route) for member in (one, other))
            if shapes[one.node] == shapes[other.node] and not self._named_in_order(one, other):
                raise self._unknown(
                    f"the file does not say whether {first!r} was added before {second!r}, "
                    "and they have the same shapes"
                )
            doubt = f"whether {'/'.join((*route, one.route[0]))!r} was filled when it was assigned"
            if doubt not in self.doubts:
                self.doubts.append(doubt)

    def _shapes(self, node: Node) -> list[Shape]:
        return [self._infos[self._key(v)].shape for v in self._graph.variables_below(node)]

    def _named_in_order(self, one: Held, other: Held) -> bool:
        """Keras numbers the layers of a class as they are made: `dense`, `dense_1`."""
        names = (name_of(self._graph.variables_below(m.node)[0]).split("/") for m in (one, other))
        for scopes in zip(*names, strict=False):
            if scopes[0] != scopes[1]:
                first, second = (_NUMBERED_NAME.fullmatch(scope) for scope in scopes)
                assert first and second
                return first[1] == second[1] and int(first[2] or 0) < int(second[2] or 0)
        return False

    def _unknown(self, cause: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._where}: the order of the weights cannot be known: {cause}, so Keras 3 could "
            "swap them unnoticed. Nothing was written. Read them with ckpt.load and assign them by "
            "name, or load the model in tf_keras and call save_weights('model.h5')"
        )
