"""What a restore knows about each place in a program's state. fitting.py has an example."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt.core.tree.containers import Place, Route, spelled, walk
from ckpt.core.tree.nodes import NONE, Branch, Leaf, Node, leaves_of
from ckpt.frameworks.objects.form import Form
from ckpt.restoring.match import Matching
from ckpt.restoring.targets import Target


@dataclass(eq=False, slots=True)
class Record:
    #: The program's own value. The place's may be an object's content, or a reshaped copy.
    original: Any
    #: The objects that were opened to reach the place's value, the outermost first.
    objects: tuple[tuple[Form, Any], ...] = ()
    #: For a free place: the place of the object whose state it is a part of.
    owner: Place | None = None
    #: The one target for all that is at and below the place, if that is not walked.
    target: Target | None = None
    #: Whether the container gained or lost children.
    is_reshaped: bool = False
    #: Whether the container stands at an earlier place too, as in `ema = params`.
    is_repeat: bool = False


class Weight(NamedTuple):
    """A place of a parameter, for the optimizers that hold it."""

    route: Route
    is_restored: bool


class Records(dict[Place, Record]):
    """In the order of the walk. A NumPy array outside any object has none, for speed."""

    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        #: The saved node of each place that was looked up, or that an opened object redirects.
        self.nodes: dict[Place, Node | None] = {}
        #: A line for each place that cannot be restored, with the reason.
        self.refusals: list[str] = []
        #: What an object lacks or cannot take, beyond its targets. `strict=False` passes it over.
        self.misfits: dict[Route, str] = {}
        #: The saved keys that an object has no use for, and the names of those that are skipped.
        self.passed_over: set[str] = set()
        self.skipped: list[str] = []

    def refuse(self, route: Route, reason: object) -> None:
        self.refusals.append(f"{'/'.join(filter(None, route)) or 'the top'!r}: {reason}")

    def pass_over(self, node: Node, skipped_at: Route | None = None) -> None:
        for route, leaf in leaves_of(Branch("list", {0: node})):
            self.passed_over |= {leaf.key} if leaf.key else set()
            self.skipped += ["/".join(skipped_at + route[1:])] if skipped_at else []

    def containers(self) -> list[Place]:
        return [place for place in self if not place.is_leaf]

    def saved(self, place: Place) -> Node | None:
        """Looked up only where it matters, so that plain tensors need no tree to be parsed."""
        if place not in self.nodes:
            self.nodes[place] = self._look_up(place)
        return self.nodes[place]

    def saved_entries(self, place: Place) -> Branch | None:
        """`saved` for a flat container. In a file with no tree, its keys tell its entries."""
        if self.matching.root is None:
            prefix = "/".join((*place.route, ""))
            keys = (key for key in self.matching.keys if key.startswith(prefix))
            entries = {key.removeprefix(prefix): Leaf("array", key) for key in keys}
            self.nodes[place] = Branch("dict", {n: v for n, v in entries.items() if "/" not in n})
        return saved if isinstance(saved := self.saved(place), Branch) else None

    def filtered_out(self, place: Place, named: dict[Any, Any]) -> set[Any]:
        """The names of those children of a place that `include` or `exclude` leaves alone."""
        if not self.matching.filters:
            return set()
        names = {spelled(name): name for name in named}
        routes = [each.route for each in walk(Place(named, place.route), skip_cycles=True)]
        containers = {route[:-1] for route in routes}
        leaves = [route for route in routes if route not in containers]
        return {names[route[len(place.route)]] for route in self.matching.filtered_out(leaves)}

    def _look_up(self, place: Place) -> Node | None:
        if place.parent is None:
            return self.matching.root
        if not isinstance(branch := self.saved(place.parent), Branch):
            return None
        is_tuple = isinstance(place.parent.value, tuple) and branch.kind != "dict"
        name = place.position if is_tuple else place.name  # a named tuple's are saved by position
        node = branch.children.get(name) or branch.children.get(place.route[-1])
        # A filter leaves None behind in a list, and keeps the None of what it leaves out.
        is_hole = node == NONE and self.filtered_out(place.parent, {place.name: place.value})
        return None if is_hole else node
