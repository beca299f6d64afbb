"""Making a tree follow its keys when they are renamed or dropped."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckpt.core.keys import readable_name
from ckpt.core.limits import MAX_NESTING
from ckpt.core.tree.module_versions import ModuleVersions, following, modules_above
from ckpt.core.tree.nodes import NONE, Branch, Leaf, Name, Node
from ckpt.core.tree.optimizers import STATE, is_optimizer


class _Step(NamedTuple):
    """One step of a path: from a container of some kind to one of its children."""

    container: str
    name: Name


_Path = tuple[_Step, ...]


def renamed(
    root: Branch, new_keys: Mapping[str, str], copies: Mapping[str, Sequence[str]] | None = None
) -> Branch:
    """Each leaf at the place that its new key spells. One without a new key is dropped.

    What has no key, such as None or an empty list, goes where its siblings go. A container that
    loses all its tensors goes too, and leaves None behind in a list.
    `copies` gives some leaves further keys.
    """
    renaming = _Renaming(root.kind, new_keys, copies or {})
    renaming.carry(root, ())
    return renaming.finish()


class _Draft:
    """A new container, whose kind is settled only once all its children are known."""

    def __init__(self, kind: str) -> None:
        self.kind, self.length = kind, 0
        self.versions: ModuleVersions = {}
        self.types: tuple[str, ...] = ()
        self.weights: Sequence[str | None] = ()
        self.fields: tuple[str, ...] | None = None
        self.listed_as: str | None = None
        #: The children by the spelling of their names, in which 0 and "0" are one name.
        self.children: dict[str, tuple[Name, Node | _Draft]] = {}

    def finish(self) -> Branch:
        children = {
            name: child.finish() if isinstance(child, _Draft) else child
            for name, child in self.children.values()
        }
        # A list may grow, but a new key with a huge position must not fill it with gaps.
        room = self.length + len(children)
        items = {_number(str(name)): child for name, child in children.items()}
        positions = [at for at in items if at is not None and at < room]
        if self.kind == "dict" or len(positions) < len(children):
            versions, listed = self.versions or None, self.listed_as
            return Branch("dict", children, versions, self.types, self.weights, listed_as=listed)
        length = max(self.length, max(positions, default=-1) + 1)
        filled: dict[Name, Node] = {at: items.get(at, NONE) for at in range(length)}
        return Branch(self.kind, filled, None, self.types, fields=self.fields)


class _Renaming:
    def __init__(
        self, kind: str, new_keys: Mapping[str, str], copies: Mapping[str, Sequence[str]]
    ) -> None:
        self._root, self._new_keys = _Draft(kind), new_keys
        self._copies = copies
        self._taken = set(new_keys.values()).union(*copies.values())
        self._seen: set[str] = set()
        #: Each node's new path, in the old order. None where its container is gone.
        self._moves: list[tuple[_Path | None, Node]] = []
        #: Each list and tuple with its new path, and whether that is its old one.
        self._sequences: list[tuple[Branch, _Path, bool]] = []
        #: The module versions for each container that gets entries of a state dict.
        self._versions: list[tuple[_Path, ModuleVersions]] = []
        #: Each container that stands for something else, by its new path.
        self._typed: dict[_Path, Branch] = {}
        #: The old path of each optimizer's `state`, and what its groups call each renamed entry.
        self._states: set[_Path] = set()
        self._listed: dict[_Path, str] = {}

    def carry(self, branch: Branch, path: _Path) -> _Path | None:
        """Plan the moves of all that a container holds, and give its own new path, if any."""
        homes, keyless, arrivals = [], [], {}
        if is_optimizer(branch):
            self._states.add((*path, _Step("dict", STATE)))
        for name, child in branch.children.items():
            step = _Step(branch.kind, name)
            if not _has_keys(child):
                keyless.append((len(self._moves), step, child))
                self._moves.append((None, child))
            elif (new := self._carry_child(child, (*path, step))) is not None:
                homes.append(new[:-1] if new[: len(path)] != path else path)
                arrivals[str(name)] = new
        if branch.versions:
            self._carry_versions(branch.versions, list(map(str, branch.children)), arrivals)
        if path and not homes:
            return None
        home = path if not path or path in homes else homes[0]
        examples = _by_module(arrivals) if keyless else {}
        for at, step, child in keyless:
            self._moves[at] = (*home, _like_its_module(step, examples)), child
        if branch.kind != "dict":
            self._sequences.append((branch, home, home == path))
        if (branch.types or branch.weights) and home:
            self._typed[home] = branch
        if home and path[:-1] in self._states:
            self._note_listed(branch.listed_as or str(path[-1].name), home)
        return home

    def _note_listed(self, name: str, home: _Path) -> None:
        """A number is a position, so state that gets another is meant for another parameter."""
        if name != str(home[-1].name) and type(home[-1].name) is not int:
            self._listed[home] = name

    def _carry_versions(
        self, versions: ModuleVersions, names: list[str], arrivals: Mapping[str, _Path]
    ) -> None:
        by_home: dict[_Path, dict[str, str]] = {}
        for name, path in arrivals.items():
            if path:
                by_home.setdefault(path[:-1], {})[name] = str(path[-1].name)
        self._versions += [(home, following(versions, names, new)) for home, new in by_home.items()]

    def _carry_child(self, child: Node, path: _Path) -> _Path | None:
        if isinstance(child, Branch):
            return self.carry(child, path)
        if child.key is None or child.key not in self._new_keys:
            return None
        old, new = child.key, self._new_keys[child.key]
        copies = [] if old in self._seen else self._copies.get(old, [])
        places = [(self._clear_of_leaves(_moved(path, old, key)), key) for key in copies]
        if new != old and old not in self._seen:  # of tied leaves, the key spells only the first
            path = _moved(path, old, new)
        self._seen.add(old)
        for place, key in (self._clear_of_leaves(path), new), *places:
            self._moves.append((place, Leaf(child.kind, key, child.types, child.role)))
        return path

    def _clear_of_leaves(self, path: _Path) -> _Path:
        """Beside a tensor `a` there can be no container `a`, so `a/b` is then a single name."""
        prefix = ""
        for depth, step in enumerate(path[:-1]):
            prefix += str(step.name)
            if prefix in self._taken or depth + 1 == MAX_NESTING:
                rest = "/".join(str(each.name) for each in path[depth:])
                return (*path[:depth], _Step("dict", rest))
            prefix += "/"
        return path

    def finish(self) -> Branch:
        for path, node in self._moves:
            if path is not None:
                self._put(path, node)
        for sequence, path, stayed in self._sequences:
            if draft := self._draft_at(path):
                draft.kind = sequence.kind if stayed else draft.kind
                draft.length = max(draft.length, len(sequence.children))
                draft.fields = sequence.fields if draft.kind == sequence.kind else None
        for path, versions in self._versions:
            if draft := self._draft_at(path):
                draft.versions |= versions
        for path, branch in self._typed.items():
            if draft := self._draft_at(path):
                draft.types, draft.weights = branch.types, list(map(self._weight, branch.weights))
        for path, name in self._listed.items():
            if draft := self._draft_at(path):
                draft.listed_as = name
        return self._root.finish()

    def _weight(self, key: str | None) -> str | None:
        """A dropped weight's key still tells its state apart, unless another tensor takes it."""
        return key and self._new_keys.get(key, "" if key in self._taken else key)

    def _put(self, path: _Path, node: Node) -> None:
        """Place a node. One with a tensor replaces one without, and never the reverse."""
        draft, has_key = self._root, _has_keys(node)
        for depth, (_, name) in enumerate(path, 1):
            _, there = draft.children.get(str(name), (name, None))
            if there is None or (has_key and not _has_keys(there)):
                there = node if depth == len(path) else _Draft(path[depth].container)
                draft.children[str(name)] = name, there
            if not isinstance(there, _Draft):
                return
            draft = there

    def _draft_at(self, path: _Path) -> _Draft | None:
        draft = self._root
        for step in path:
            _, there = draft.children.get(str(step.name), (None, None))
            if not isinstance(there, _Draft):
                return None
            draft = there
        return draft


def _by_module(arrivals: Mapping[str, _Path]) -> dict[str, tuple[str, str]]:
    """For each module of a state dict, the old and the new name of an entry in it."""
    return {
        module: (name, str(path[-1].name))
        for name, path in arrivals.items()
        for module in modules_above(name)
        if path and module
    }


def _like_its_module(step: _Step, examples: Mapping[str, tuple[str, str]]) -> _Step:
    """An entry without a key, such as an `_extra_state` of None, is renamed with its module."""
    module = next(filter(examples.__contains__, modules_above(str(step.name))), None)
    if module is None or not isinstance(step.name, str):
        return step
    old, new = examples[module]
    ending, dotted = old.removeprefix(module), f".{new}"
    if not dotted.endswith(ending):
        return step
    return step._replace(name=(dotted.removesuffix(ending) + step.name.removeprefix(module))[1:])


def _has_keys(node: Node | _Draft) -> bool:
    if isinstance(node, Leaf):
        return node.key is not None
    return isinstance(node, _Draft) or any(map(_has_keys, node.children.values()))


def _moved(path: _Path, old: str, new: str) -> _Path:
    """The path that the new key spells. The steps that it shares at either end stay as they are."""
    if (spelling := _spelling(path, old)) is None:
        old, new = readable_name(old), readable_name(new)  # TF2's keys spell it with a suffix
        if (spelling := _spelling(path, old)) is None or new == old:
            return path
    start, stop = 0, len(path)
    while start < stop - 1 and new.startswith(spelling[start] + "/"):
        new = new.removeprefix(spelling[start] + "/")
        start += 1
    rest = "/" + new
    while start < stop and rest.endswith("/" + spelling[stop - 1]):
        rest = rest.removesuffix("/" + spelling[stop - 1])
        stop -= 1
    steps, before = path[start:stop], spelling[start:stop]
    # Where a name held a `/` itself, a `/` does not say that there is a further container.
    most_cuts = len(steps) - 1 if any("/" in name for name in before) else -1
    after = rest[1:].split("/", most_cuts) if rest else []
    if len(after) == len(steps):
        changed = list(map(_respelled, steps, before, after))
    else:
        changed = [_Step("dict", name) for name in after]
    return (*path[:start], *changed, *path[stop:])


def _spelling(path: _Path, key: str) -> list[str] | None:
    """The part of the key that stands for each step, if the key spells this path."""
    names = [str(step.name) for step in path]
    if "/".join(names) == key:
        return names
    parts = key.split("/")
    if len(parts) != len(path):
        return None
    # A named tuple's fields are in the key, and only their positions in the tree.
    steps = zip(path, names, parts, strict=True)
    fits = all(name == part or step.container == "tuple" for step, name, part in steps)
    return parts if fits else None


def _respelled(step: _Step, before: str, after: str) -> _Step:
    if after == before or before != str(step.name):  # the latter is a named tuple's field
        return step
    if type(step.name) is int and (number := _number(after)) is not None:
        return _Step(step.container, number)
    return _Step("dict", after)


def _number(name: str) -> int | None:
    return int(name) if re.fullmatch("0|[1-9][0-9]{0,17}", name) else None
