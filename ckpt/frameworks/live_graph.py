"""A program's objects as TensorFlow's object graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ckpt.core.keys import VARIABLE_VALUE
from ckpt.core.tree.containers import Route
from ckpt.frameworks.objects import building, tracking
from ckpt.tensorflow.object_graph import Attribute, Node, Slot

_Children = Callable[[Any], Mapping[str, Any]]


class Placed(NamedTuple):
    value: Any
    node: Node
    #: The shortest route, by the objects' own children wherever those lead there.
    route: Route


_Slots = Callable[[Any, Mapping[int, Placed]], Iterable[tuple[Placed, str, Any]]]


def legacy_slots(optimizer: Any, among: Mapping[int, Placed]) -> Iterator[tuple[Placed, str, Any]]:
    """The slots whose variable is among these, each with that variable and its own name."""
    if slots := tracking.slots_of(optimizer):
        variables = (each for each in among.values() if tracking.is_variable(each.value))
        owners = {tracking.slot_identifier(each.value): each for each in variables}
        yield from ((owners[key], name, slot) for key, name, slot in slots if key in owners)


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
            for variable, name, slot in legacy_slots(optimizer.value, self.placed):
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


class Beside:
    """A walk over objects and a stored graph together, which can go on as the objects grow."""

    def __init__(
        self,
        own: _Children = tracking.own_children,
        followed: _Children = tracking.followed_children,
        slots: _Slots = legacy_slots,
    ) -> None:
        self._children, self._slots = (own, followed), slots
        #: The objects that have a place in the stored graph, by their identity.
        self.placed: dict[int, Placed] = {}
        #: The optimizers that were stored with moments for other weights, or of another kind.
        self.misfits: list[Any] = []

    def walk(self, pending: list[Placed], *, may_build: bool) -> None:
        """Place all that is new below these, and add it to them."""
        self.placed.update((id(each.value), each) for each in pending)
        for holder, node, _ in pending:
            if may_build:
                _build_as_stored(holder, node)
            tracking.prepare(holder)
            for name, child in (pair for each in self._children for pair in each(holder).items()):
                is_trained = name == tracking.TRAINED and tracking.optimizer_names(holder)
                if name in node.children and not is_trained:
                    self._add(pending, child, node.children[name])
        for holder, node, _ in list(pending):
            self._add_trained(pending, holder, node)
            self.misfits += [holder] if _is_other_kind(holder, node) else []
        for holder, node, _ in [each for each in self.placed.values() if each.node.slots]:
            stored = {(slot.variable, slot.name): slot.value for slot in node.slots}
            for owner, name, slot in list(self._slots(holder, self.placed)):
                if value := stored.get((owner.node, name)):  # this counts over a slot's position
                    self.placed[id(slot)] = Placed(slot, value, ())
                    pending.append(self.placed[id(slot)])

    def make_slots(self) -> None:
        """Build each legacy optimizer for the weights that it was stored with slots for."""
        for optimizer, node, _ in list(self.placed.values()):
            names, owners = tracking.optimizer_names(optimizer), {s.variable for s in node.slots}
            if names and names.listed not in node.children and tracking.is_unbuilt(optimizer):
                weights = [each.value for each in self.placed.values() if each.node in owners]
                if weights and names.built == "_slots":
                    building.make_slots(optimizer, weights)
                    self.walk([self.placed[id(optimizer)]], may_build=False)

    def _add_trained(self, pending: list[Placed], optimizer: Any, node: Node) -> None:
        """A weight's place in an optimizer's list counts last, since freezing a layer moves it."""
        weights = tracking.trained_by(optimizer)
        if not weights or (listed := node.children.get(tracking.TRAINED)) is None:
            return
        pairs = [(weight, listed.children.get(str(at))) for at, weight in enumerate(weights)]
        owners = {each.node: each.value for each in self.placed.values()}
        if len(listed.children) > len(pairs) or any(
            at is None
            or owners.get(at, weight) is not weight
            or self.placed.get(id(weight), Placed(weight, at, ())).node is not at
            for weight, at in pairs
        ):
            self.misfits += [optimizer] if listed.children else []
            return
        for weight, at in pairs:
            self._add(pending, weight, at)

    def _add(self, pending: list[Placed], child: Any, node: Node | None) -> None:
        if node and id(child) not in self.placed:
            self.placed[id(child)] = Placed(child, node, ())
            pending.append(self.placed[id(child)])


def _build_as_stored(holder: Any, node: Node) -> None:
    """Have a compiled model build its optimizer, if the stored one was built."""
    optimizer, stored = building.unbuilt_optimizer(holder), node.children.get("optimizer")
    if optimizer and stored and has_more(stored, optimizer):
        building.build_optimizer(holder)


def _is_other_kind(holder: Any, node: Node) -> bool:
    """TensorFlow stores no class, but an optimizer's lists of moments have names."""
    if (names := tracking.optimizer_names(holder)) is None or tracking.is_unbuilt(holder):
        return False
    listed = set(node.children.get(names.listed, Node()).children.values())
    return any(
        name not in (names.listed, *vars(holder)) and listed.intersection(each.children.values())
        for name, each in node.children.items()
    )


def has_more(stored: Node, optimizer: Any) -> bool:
    """Whether a stored optimizer has variables that this one has yet to make."""
    names = tracking.optimizer_names(optimizer)
    assert names is not None
    listed = stored.children.get(names.listed, Node()).children
    return bool(stored.slots) or len(listed) > len(tracking.listed_variables(optimizer))


def stored_key(node: Node) -> str | None:
    keys = (each.checkpoint_key for each in node.attributes if each.name == VARIABLE_VALUE)
    return next(keys, None)
