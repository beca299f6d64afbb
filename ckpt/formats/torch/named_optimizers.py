"""An optimizer's state under its parameters' names, as DCP's `get_state_dict` gives it.

The tree may know the weight of each parameter. That weight's place then gives the name, since the
numbers and names that the optimizer has itself follow no rename.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

from ckpt.caching import cached_property
from ckpt.core.composite import Composite
from ckpt.core.source import Source
from ckpt.core.tree.containers import Route
from ckpt.core.tree.nodes import Branch, Leaf, Name, Node, leaves_of, stored_leaves
from ckpt.core.tree.optimizers import GROUPS, STATE, map_optimizers, states_of
from ckpt.core.tree.value import Tree
from ckpt.errors import InvalidArgumentError
from ckpt.formats.torch.parameter_names import MEMBERS, members_of
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.objects.torch_modules import bare_name, plain_name

_LEAVE_OUT = "leave it out with strip_optimizer=True (--strip-optimizer)"


def with_named_parameters(source: Source, *, numbered_too: bool = True) -> Source:
    """Drops the state of dropped weights. Raises if the name for some state cannot be known."""
    if (root := source.about.tree.root(source.name)) is None:
        return source
    naming = _Naming(source, root)
    root = map_optimizers(root, naming.named if numbered_too else naming.renamed)
    if not naming.replaced:
        return source
    names = InMemory(naming.names)
    tied = {leaf.key for leaf in stored_leaves(root)}.difference(naming.moved, naming.names)
    gone = naming.replaced - tied
    homes = {key: (source, key) for key in source.infos() if key not in gone}
    added = {new: (source, old) for new, old in naming.moved.items()}
    if clashes := homes.keys() & {*added, *naming.names}:
        raise InvalidArgumentError(f"{source.name}: two values would be saved as {min(clashes)!r}")
    homes |= added | {key: (names, key) for key in naming.names}
    return Composite(replace(source.about, tree=Tree(root)), [source, names], homes)


@dataclass
class _Parameter:
    group: int
    #: What `params` and `param_names` call it.
    id: Any
    label: Any
    weight: str | None
    #: What DCP is to call it.
    name: str = ""


class _Naming:
    def __init__(self, source: Source, root: Branch) -> None:
        self._source, self._root = source, root
        #: The keys that go, the old key for each that takes their place, and the new values.
        self.replaced: set[str] = set()
        self.moved: dict[str, str] = {}
        self.names: dict[str, str] = {}

    def renamed(self, optimizer: Branch, start: str) -> Branch:
        """`named`, for an optimizer that goes by names already and knows its weights."""
        names = [name for name, _ in states_of(optimizer).values()]
        is_named = names and {*map(type, names)} == {str} and any(optimizer.weights)
        return self.named(optimizer, start) if is_named else optimizer

    def named(self, optimizer: Branch, start: str) -> Branch:
        listed, states = list(self._parameters(optimizer)), states_of(optimizer)
        has_model = any(self._is_in_model(each.weight) for each in listed)
        kept = [each for each in listed if not (has_model and self._is_dropped(each.weight))]
        for each, name in zip(kept, self._names_of([each.weight for each in kept]), strict=True):
            own, _ = states.get(str(each.id), (each.id, None))
            each.name = _name_for(each, own, name)
            if isinstance(each.id, str) and own not in (each.id, each.name):
                raise self._refusal(start, f"has the state of {each.weight!r} renamed to {own!r}")
        ids, names = {str(each.id) for each in listed}, [each.name for each in kept]
        if not listed or not all(names) or len(ids) < len(listed):
            if not any(type(name) is int for name, _ in states.values()):
                return optimizer  # PyTorch loads what has no numbered state as it is
            raise InvalidArgumentError(
                f"{self._source.name}: DCP needs the names of the parameters of the optimizer "
                f"{start[:-1] or 'in it'!r}, which only numbers them. Save the model and the "
                "optimizer themselves with ckpt.save, make the optimizer from named_parameters(), "
                f"or {_LEAVE_OUT}"
            )
        # Some optimizers also keep values that are no parameter's.
        others = {name: node for id_, (name, node) in states.items() if id_ not in ids}
        if twice := [name for name, count in Counter([*names, *others]).items() if count > 1]:
            raise self._refusal(start, f"would have two parameters called {twice[0]!r}")
        own = {each.name: states[str(each.id)][1] for each in kept if str(each.id) in states}
        children = dict(optimizer.children)
        if isinstance(state := children.get(STATE), Branch):
            self._drop(state)
            below = {
                name: self._moved(node, f"{start}{STATE}/{name}")
                for name, node in (own | others).items()
            }
            children[STATE] = replace(state, children=below)
        children[GROUPS] = self._groups(children[GROUPS], kept, f"{start}{GROUPS}")
        return replace(optimizer, children=children, weights=[each.weight for each in kept])

    def _refusal(self, start: str, fault: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._source.name}: the optimizer {start[:-1] or 'in it'!r} {fault}. Rename only "
            f"the weights, which their state follows, or {_LEAVE_OUT}"
        )

    def _parameters(self, optimizer: Branch) -> Iterator[_Parameter]:
        weights = chain(optimizer.weights, repeat(None))
        for at, group in enumerate(members_of(optimizer, self._source)):
            labels = chain(group.get("param_names", ()), repeat(None))
            for each in group.get("params", ()):
                yield _Parameter(at, each, next(labels), next(weights))

    @cached_property
    def _routes(self) -> dict[str, Route]:
        """Where each tensor and each container is. A key cannot tell, as a name may have a `/`."""
        routes: dict[str, Route] = {}
        for route, leaf in leaves_of(self._root):
            if leaf.key and self._source.info(leaf.key):
                routes.setdefault(leaf.key, route)
                routes |= {"/".join(route[:end]): route[:end] for end in range(1, len(route))}
        return routes

    def _is_in_model(self, key: str | None) -> bool:
        """An optimizer that is converted without its model keeps all its state."""
        return key == "" or bool(key and {key, key.rpartition("/")[0]} & self._routes.keys())

    def _is_dropped(self, key: str | None) -> bool:
        return key is not None and key not in self._routes

    def _names_of(self, weights: Sequence[str | None]) -> list[str]:
        """The routes from the container that holds all. Several modules count as a `ModuleDict`."""
        routes = {key: self._routes.get(key, (*key.split("/"),)) for key in weights if key}
        if len({route[:-1] for route in routes.values()}) > 1:
            routes = self._in_one_module(routes) or routes
        above = zip(*(route[:-1] for route in routes.values()), strict=False)
        shared = [*(len({*names}) == 1 for names in above), False].index(False)
        return [plain_name(".".join(routes[key][shared:])) if key else "" for key in weights]

    def _in_one_module(self, routes: dict[str, Route]) -> dict[str, Route] | None:
        """A part of a model may be saved a second time, and the model then has its ties."""
        ties = self._source.ties()
        modules: dict[Route, dict[str, Route]] = defaultdict(dict)
        for route, leaf in leaves_of(self._root):
            if leaf.key:
                modules[route[:-1]].setdefault(ties.get(leaf.key, leaf.key), route)
        firsts = {key: ties.get(key, key) for key in routes}
        whole = (each for each in modules.values() if all(map(each.get, firsts.values())))
        return next(({key: each[first] for key, first in firsts.items()} for each in whole), None)

    def _drop(self, node: Node) -> None:
        self.replaced.update(leaf.key for leaf in _leaves(node) if leaf.key)

    def _moved(self, node: Node, key: str) -> Node:
        if isinstance(node, Branch):
            below = {
                name: self._moved(each, f"{key}/{name}") for name, each in node.children.items()
            }
            return replace(node, children=below, listed_as=None)
        if node.key is None or node.key not in self._source.infos():
            return node
        self.moved[key] = node.key
        return replace(node, key=key)

    def _groups(self, groups: Node, parameters: list[_Parameter], key: str) -> Node:
        assert isinstance(groups, Branch)
        named: dict[Name, Node] = dict(groups.children)
        for at, group in groups.children.items():
            if isinstance(group, Branch):
                own = [each for each in parameters if each.group == at]
                lists = [each.name for each in own], list(map(_label_for, own))
                members: dict[Name, Node] = {
                    field: self._listed(group.children[field], names, f"{key}/{at}/{field}")
                    for field, names in zip(MEMBERS, lists, strict=True)
                    if _leaves(group.children.get(field))
                }
                named[at] = replace(group, children=group.children | members)
        return replace(groups, children=named)

    def _listed(self, old: Node, names: list[str], key: str) -> Branch:
        self._drop(old)
        listed, role = Branch("list", {}), _leaves(old)[0].role
        for at, name in enumerate(names):
            self.names[item := f"{key}/{at}"] = name
            listed.children[at] = Leaf("str", item, role=role)
        return listed


def _leaves(node: Node | None) -> list[Leaf]:
    return stored_leaves(Branch("list", {0: node})) if node else []


def _name_for(parameter: _Parameter, own: Any, of_weight: str) -> str:
    """`own` is the name of its state, which lacks the step that DDP may add to a weight's."""
    if isinstance(parameter.id, str) and bare_name(of_weight) in ("", own):
        return str(own)
    return of_weight or (bare_name(parameter.label) if isinstance(parameter.label, str) else "")


def _label_for(parameter: _Parameter) -> str:
    """One of `param_names` stays while it fits the name, with or without a prefix."""
    label, name = f".{bare_name(str(parameter.label))}", f".{parameter.name}"
    return parameter.label if label.endswith(name) or name.endswith(label) else parameter.name
