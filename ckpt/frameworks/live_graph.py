"""A program's objects as TensorFlow's object graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ckpt.core.keys import VARIABLE_VALUE
from ckpt.core.tree.containers import Route
from ckpt.frameworks.objects import tracking
from ckpt.tensorflow.object_graph import Attribute, Node, Slot

_Children = Callable[[Any], Mapping[str, Any]]


class Placed(NamedTuple):
    value: Any
    node: Node
    #: The shortest route, by the objects' own children wherever those lead there.
    route: Route


class LiveGraph:
    """Links nodes below those of the tops, by both sets of children that tracking.py describes."""

    def __init__(
        self,
        tops: Iterable[Placed],
        own: _Children = tracking.own_children,
        followed: _Children = tracking.followed_children,
    ) -> None:
        tops = list(tops)
        #: Each object and variable, by its identity.
        self.placed = {id(top.value): top for top in tops}
        self._link(tops, own)
        self._followed = self._link(
            [top for top in tops if tracking.is_followed(top.value)], followed
        )
        for optimizer in list(self.placed.values()):
            for variable, name, slot in legacy_slots(optimizer.value, self.placed.values()):
                optimizer.node.slots.append(Slot(variable.node, name, self.placed[id(slot)].node))
                self._followed.add(id(slot))

    def store(self, variable: Placed, key: str) -> None:
        """Name a variable's key, unless TensorFlow would then find that nothing took it."""
        if id(variable.value) in self._followed:
            name = getattr(variable.value, "name", None) or "Variable"
            variable.node.attributes.append(Attribute(VARIABLE_VALUE, name, key))

    def _link(self, tops: list[Placed], children: _Children) -> set[int]:
        reached, seen = list(tops), {id(top.value) for top in tops}
        for holder, node, route in reached:  # the list grows, so the walk is breadth first
            for name, child in children(holder).items():
                if id(child) not in self.placed:  # a list may be made anew at each call
                    below = node.children.get(name, Node())
                    self.placed[id(child)] = Placed(child, below, (*route, name))
                node.children.setdefault(name, self.placed[id(child)].node)
                if id(child) not in seen:
                    seen.add(id(child))
                    reached.append(self.placed[id(child)])
        return seen


def legacy_slots(optimizer: Any, among: Iterable[Placed]) -> Iterator[tuple[Placed, str, Any]]:
    """The slots whose variable is among these, each with that variable and its own name."""
    if slots := tracking.slots_of(optimizer):
        variables = (each for each in among if tracking.is_variable(each.value))
        owners = {tracking.slot_identifier(each.value): each for each in variables}
        yield from ((owners[key], name, slot) for key, name, slot in slots if key in owners)


def build_as_stored(holder: Any, node: Node) -> None:
    """Have a compiled model build its optimizer, if the stored one was built."""
    optimizer, stored = tracking.unbuilt_optimizer(holder), node.children.get("optimizer")
    if optimizer and stored and has_more(stored, optimizer):
        tracking.build_optimizer(holder)


def has_more(stored: Node, optimizer: Any) -> bool:
    """Whether a stored optimizer has variables that this one has yet to make."""
    names = tracking.optimizer_names(optimizer)
    assert names is not None
    listed = stored.children.get(names.listed, Node()).children
    return bool(stored.slots) or len(listed) > len(getattr(optimizer, names.listed))


def stored_key(node: Node) -> str | None:
    keys = (each.checkpoint_key for each in node.attributes if each.name == VARIABLE_VALUE)
    return next(keys, None)
