"""An optimizer's state under its parameters' names, as DCP's `get_state_dict` gives it.

`Optimizer.state_dict` numbers the parameters, and the tree may know the weight of each number.
"""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckpt.core.composite import Composite
from ckpt.core.source import Source
from ckpt.core.tree.nodes import Branch, Leaf, Name, Node, stored_leaves
from ckpt.core.tree.value import Tree
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.objects.torch_modules import bare_name

_STATE, _GROUPS = "state", "param_groups"


def with_named_parameters(source: Source) -> Source:
    """Raises if an optimizer has numbered state whose names cannot be known."""
    if (root := source.about.tree.root(source.name)) is None:
        return source
    naming = _Naming(source)
    root = naming.below(root, "")
    if not naming.names:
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


class _Naming:
    def __init__(self, source: Source) -> None:
        self._source = source
        #: The keys that go, the old key for each that takes their place, and the new values.
        self.replaced: set[str] = set()
        self.moved: dict[str, str] = {}
        self.names: dict[str, str] = {}

    def below(self, branch: Branch, start: str) -> Branch:
        state, groups = map(branch.children.get, (_STATE, _GROUPS))
        if isinstance(groups, Branch) and groups.kind == "list" and isinstance(state, Branch):
            return self._optimizer(branch, state, groups, start)
        children = {
            name: self.below(child, f"{start}{name}/") if isinstance(child, Branch) else child
            for name, child in branch.children.items()
        }
        return replace(branch, children=children)

    def _optimizer(self, whole: Branch, state: Branch, groups: Branch, start: str) -> Branch:
        members = self._members(groups, "params")
        numbers = [number for group in members for number in group]
        if any(type(number) is not int for number in numbers):
            return whole
        labels = [label for group in self._members(groups, "param_names") for label in group]
        names = _names_of(whole.weights) or [bare_name(str(label)) for label in labels]
        if not numbers or not len(numbers) == len(set(numbers)) == len(set(names)) == len(names):
            if not any(type(name) is int for name in state.children):
                return whole  # PyTorch loads what has no numbered state as it is
            raise InvalidArgumentError(
                f"{self._source.name}: DCP needs the names of the parameters of the optimizer "
                f"{start[:-1] or 'in it'!r}, which only numbers them. Save the model and the "
                "optimizer themselves with ckpt.save, make the optimizer from named_parameters(), "
                "or leave it out with strip_optimizer=True (--strip-optimizer)"
            )
        by_number = dict(zip(map(str, numbers), names, strict=True))
        slots: dict[Name, Node] = {}
        for number, slot in state.children.items():
            name = by_number.get(str(number), number)
            slots[name] = self._moved(slot, f"{start}{_STATE}/{name}")
        named_groups = {
            at: self._group(group, [by_number[str(n)] for n in own], f"{start}{_GROUPS}/{at}")
            for (at, group), own in zip(groups.children.items(), members, strict=True)
        }
        named: dict[Name, Node] = {
            _STATE: replace(state, children=slots),
            _GROUPS: replace(groups, children=named_groups),
        }
        return replace(whole, children={**whole.children, **named})

    def _members(self, groups: Branch, field: str) -> list[list[Any]]:
        """A list of each group's, which may be stored as one array."""
        lists = Branch("list", {})
        for at, group in groups.children.items():
            node = group.children.get(field) if isinstance(group, Branch) else None
            lists.children[at] = node or Branch("list", {})
        keys = [
            each.key for each in stored_leaves(lists) if each.key and self._source.info(each.key)
        ]
        arrays = dict(zip(keys, self._source.borrow(keys), strict=True))
        found = Tree(lists).unflatten(arrays, self._source.name)
        found = [each.tolist() if hasattr(each, "tolist") else each for each in found]
        return [each if isinstance(each, list) else [] for each in found]

    def _moved(self, node: Node, key: str) -> Node:
        if isinstance(node, Branch):
            below = {
                name: self._moved(each, f"{key}/{name}") for name, each in node.children.items()
            }
            return replace(node, children=below)
        if node.key is None or node.key not in self._source.infos():
            return node
        self.replaced.add(node.key)
        self.moved[key] = node.key
        return replace(node, key=key)

    def _group(self, group: Node, names: list[str], key: str) -> Node:
        if not isinstance(group, Branch) or not names:
            return group
        numbers = stored_leaves(Branch("list", {0: group.children["params"]}))
        self.replaced.update(leaf.key for leaf in numbers if leaf.key)
        listed = Branch("list", {})
        for at, name in enumerate(names):
            self.names[item := f"{key}/params/{at}"] = name
            listed.children[at] = Leaf("str", item, role=numbers[0].role)
        return replace(group, children={**group.children, "params": listed})


def _names_of(weights: Sequence[str | None]) -> list[str]:
    """The keys from the container that holds them all. Several modules count as a `ModuleDict`."""
    keys = list(filter(None, weights))
    if not keys or len(keys) < len(weights):
        return []
    start = posixpath.commonprefix(keys).rfind("/") + 1
    return [key[start:].replace("/", ".") for key in keys]
