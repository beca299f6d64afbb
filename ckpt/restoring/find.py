"""Which stored tensor a place in a tree stands for: by its name, or else along the object graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ckpt.caching import cached_property
from ckpt.core.keys import VARIABLE_VALUE, aliases
from ckpt.core.source import Source
from ckpt.tensorflow.object_graph import Node, read_graph
from ckpt.tensorflow.object_graph_keys import Route, variable_key

_NNX_VALUE = "/value"


class Finder:
    """Only the routes that are asked for are walked, so cycles and sharing cost nothing."""

    def __init__(self, source: Source, follow_graph: bool) -> None:
        self._source, self._follow_graph = source, follow_graph
        self._keys = source.infos()

    def key_at(self, route: Route) -> str | None:
        if (name := "/".join(route)) in self._keys:
            return name
        return next(filter(self._keys.__contains__, self._candidates(route, name)), None)

    def _candidates(self, route: Route, name: str) -> Iterator[str | None]:
        yield variable_key(route)
        yield self._aliases.get(name)
        if self._root is None:  # a pure dict of NNX lacks the level that each variable adds
            yield name.removesuffix(_NNX_VALUE)
            yield self._nnx_variables.get(name)
            return
        if exact := self._root.at(route):
            yield from _keys_of(exact, VARIABLE_VALUE)
        steps = name.split("/")
        for node, taken in self._walk(steps):
            rest = steps[taken:]
            yield from _keys_of(node, "/".join(rest) or VARIABLE_VALUE)
            # A slot is named by its variable, its optimizer and its own name.
            for optimizer, slot_name, value in self._slots.get(node, ()):
                cut = len(rest) - slot_name.count("/") - 1
                named = cut >= 0 and "/".join(rest[cut:]) == slot_name
                if named and (optimizer, cut) in self._walk(rest[:cut]):
                    yield from _keys_of(value, VARIABLE_VALUE)

    def _walk(self, steps: list[str]) -> dict[tuple[Node, int], None]:
        """Each node on the way, with how many steps lead to it. One edge may spell several."""
        assert self._root is not None
        pending = [(self._root, 0)]
        reached = dict.fromkeys(pending)
        for node, taken in pending:
            for end in range(taken + 1, len(steps) + 1):
                child = node.children.get("/".join(steps[taken:end]))
                if child and (child, end) not in reached:
                    reached[child, end] = None
                    pending.append((child, end))
        return reached

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return aliases(self._keys)

    @cached_property
    def _nnx_variables(self) -> dict[str, str]:
        """The keys by the names that have nothing but a value below them."""
        values = (key for key in self._keys if key.endswith(_NNX_VALUE))
        found = {key.removesuffix(_NNX_VALUE): key for key in values}
        for key in self._keys.keys() - found.values() if found else ():
            while key := key.rpartition("/")[0]:
                found.pop(key, None)
        return found

    @cached_property
    def _root(self) -> Node | None:
        return read_graph(self._source) if self._follow_graph else None

    @cached_property
    def _slots(self) -> dict[Node, list[tuple[Node, str, Node]]]:
        by_variable = defaultdict(list)
        for optimizer in self._root.reachable() if self._root else ():
            for variable, name, value in optimizer.slots:
                by_variable[variable].append((optimizer, name, value))
        return by_variable


def _keys_of(node: Node, name: str) -> Iterator[str]:
    for attribute in node.attributes:
        if name.startswith(attribute.name):
            yield attribute.checkpoint_key + name.removeprefix(attribute.name)
