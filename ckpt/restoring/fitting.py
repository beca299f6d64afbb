"""A program's state laid out for one checkpoint, and put together again with what was read."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt.core.group import Group
from ckpt.core.limits import MAX_NESTING
from ckpt.core.source import TensorInfo
from ckpt.core.tree.containers import (
    Place,
    Route,
    children,
    is_mutable,
    spelled,
    walk,
    with_children,
)
from ckpt.core.tree.module_versions import versions_of, with_versions
from ckpt.core.tree.nodes import NONE, SCALAR, Branch, Leaf, Node, leaves_of
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.objects.form import OBJECT, Form, Stateful
from ckpt.frameworks.objects.per_rank import PerRank, differs_by_rank
from ckpt.frameworks.objects.registry import PLAIN, form_of
from ckpt.frameworks.objects.torch import is_copied_state
from ckpt.frameworks.values import adapter_for
from ckpt.restoring.match import Matching
from ckpt.restoring.ranks import OwnRank
from ckpt.restoring.targets import (
    BulkTarget,
    SavedTarget,
    Target,
    TensorTarget,
    bulk_target,
    bullets,
    target_at,
)

#: The types of the leaves that are stored as just one tensor.
_TENSORS = ((), (SCALAR,), ("torch",), ("jax",))


class _SameList(Form):
    """A list that changes its length stays the same object, since others may refer to it."""

    def content(self, value: list[Any]) -> list[Any]:
        return value

    def rebuilt(self, value: list[Any], content: Any) -> list[Any]:
        return list(content)

    def is_mutable(self, value: list[Any]) -> bool:
        return True

    def update(self, value: list[Any], content: Any) -> None:
        value[:] = content


class Contents:
    """Asks each object for its state once, however many checkpoints a restore tries."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Any]] = {}

    def of(self, value: object, form: Form) -> Any:
        if id(value) not in self._known:
            self._known[id(value)] = value, form.content(value)
        return self._known[id(value)][1]


class Fitting:
    """Plain containers must fit the checkpoint. An object's state takes the saved shape instead.

    Such a part of the state is called free here. Its tensors are filled in place where they fit,
    and all else in it is made anew. With `like`, the state is only a pattern for a new one.
    """

    def __init__(
        self,
        state: object,
        matching: Matching,
        contents: Contents,
        group: Group | None,
        *,
        like: bool,
    ) -> None:
        alone = group is None
        self.own_rank = OwnRank(group or Group())
        self._matching, self._contents, self._like, self._alone = matching, contents, like, alone
        self._top = Place(state)
        self._nodes: dict[Place, Node | None] = {}
        #: What the program has at each place whose value was swapped for a content or a copy.
        self._originals: dict[Place, Any] = {}
        #: For a place whose value is a content: the objects around it, the outermost first.
        self._objects: dict[Place, list[tuple[Form, Any]]] = defaultdict(list)
        #: Each free place, with that of the object that it is a part of.
        self._owners: dict[Place, Place] = {}
        #: The containers that gained or lost children.
        self._reshaped: set[Place] = set()
        #: The leaves that give way to all that was saved under their name.
        self._wholes: dict[Place, Node] = {}
        self._bulks: dict[Place, BulkTarget] = {}
        self._containers: list[Place] = []
        #: The places of a container that stands at an earlier one too, as in `ema = params`.
        self._repeats: set[Place] = set()
        self._refusals: list[str] = []
        self.targets: list[Target] = []
        self._lay_out()

    def can_replace(self, place: Place) -> bool:
        if self._like or any(form.is_mutable(each) for form, each in self._objects.get(place, ())):
            return True
        if (parent := place.parent) is None:
            return False
        is_own = parent not in self._objects and parent not in self._repeats
        return (is_own and is_mutable(parent.value)) or self.can_replace(parent)

    def copies_among(self, places: list[Place]) -> list[str]:
        """The dicts above these places that are an object's `state_dict()`, which it never sees."""
        above = {parent: None for place in places for parent in _parents(place)}
        return [
            "/".join(place.route) or "the tree"
            for place in ([] if self._like else above)
            if isinstance(place.value, dict)
            and not any(each in self._objects for each in (place, *_parents(place)))
            and (is_copied_state(place.value) or OBJECT in (self._saved(place) or NONE).types)
        ]

    def assemble(self, values: Mapping[Place, Any]) -> Any:
        """Put the leaves' new values in, from the bottom up, and return the top."""
        changes: dict[Place | None, dict[Any, Any]] = defaultdict(dict)

        def put(place: Place, value: Any) -> None:
            for form, old in reversed(self._objects.get(place, ())):
                value = self._with_content(place, form, old, value)
            siblings = changes[place.parent]  # an object above is told even of a change in place
            if value is not self._originals.get(place, place.value):
                siblings[place.name] = value

        for place, value in values.items():
            put(place, value)
        altered = {id(place.value) for place, changed in changes.items() if place and changed}
        for place in reversed(self._containers):  # so a repeat is copied before the first changes
            changed, is_repeat = changes.get(place, {}), place in self._repeats
            if changed or (is_repeat and id(place.value) in altered):
                in_place = not (self._like or is_repeat)
                put(place, with_children(place.value, changed, in_place=in_place))
            elif place in changes or place in self._reshaped:
                put(place, place.value)
        return changes[None].get(None, self._originals.get(self._top, self._top.value))

    def _with_content(self, place: Place, form: Form, value: Any, content: Any) -> Any:
        try:
            if self._like or not form.is_mutable(value):
                return form.rebuilt(value, content)
            form.update(value, content)
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"{self._matching.where}: the {type(value).__name__} at "
                f"{'/'.join(place.route) or 'the top'} refused what was saved: {error!r}. "
                "Other parts of the state may be restored already"
            ) from error
        return value

    def _lay_out(self) -> None:
        top = self._top
        self._unwrap(top)
        if top in self._bulks:
            self.targets.append(self._bulks[top])
            return
        if top in self._wholes or children(top.value) is None:
            raise InvalidArgumentError(
                "restore needs a mapping, list, tuple, dataclass or object with a state_dict to "
                f"write into, not {type(top.value).__name__}; pass it by name: {{'name': value}}"
            )
        self._containers.append(top)
        for place in walk(top, self._unwrap, skip_cycles=True):
            if place in self._bulks:
                self.targets.append(self._bulks[place])
            elif place.is_leaf:
                self._add_target(place)
            else:
                self._containers.append(place)
        firsts = {id(place.value): place for place in reversed(self._containers)}
        self._repeats = set(self._containers) - set(firsts.values())
        if self._refusals:
            raise InvalidArgumentError("cannot restore into" + bullets(self._refusals))
        if self._owners:
            self._untie_free_tensors()
            self._guess_frameworks()

    def _add_target(self, place: Place) -> None:
        if place not in self._wholes:
            saved = self._saved(place) if place in self._owners else None
            try:
                target = target_at(place, like=self._like, alone=self._alone)
                if saved is None or self._fits(target, saved):
                    self.targets.append(target)
                    return
            except (TypeError, InvalidArgumentError) as error:
                if saved is None:
                    self._refusals.append(f"{'/'.join(place.route)!r}: {error}")
                    return
            self._wholes[place] = saved
        self.targets.append(SavedTarget(place, place, self._wholes[place]))

    def _fits(self, target: Target, saved: Node) -> bool:
        if not isinstance(target, TensorTarget) or not isinstance(saved, Leaf):
            return False
        is_tensor = saved.kind == "array" and saved.types in _TENSORS
        return is_tensor and self._matching.fits(target, saved.key)

    def _untie_free_tensors(self) -> None:
        """Two tensors that share memory in a fresh object need not have been equal when saved."""
        taken = {each.identity for each in self.targets if each.place not in self._owners}
        for at, target in enumerate(self.targets):
            if isinstance(target, TensorTarget) and (place := target.place) in self._owners:
                if target.identity in taken and target.is_whole and (saved := self._saved(place)):
                    self._wholes[place] = saved
                    self.targets[at] = SavedTarget(place, place, saved)
                target.is_free = True
                taken.add(target.identity)

    def _guess_frameworks(self) -> None:
        """Where a checkpoint notes no frameworks, an object gets tensors like those that it has."""
        if self._matching.notes_types():
            return
        adapters = {
            self._owners.get(each.place): each.adapter
            for each in self.targets
            if isinstance(each, TensorTarget) and each.adapter.name
        }
        for target in self.targets:
            if isinstance(target, SavedTarget) and target.place in self._owners:
                target.adapter = adapters.get(self._owners[target.place])

    def _unwrap(self, place: Place) -> None:
        if place.parent in self._owners:
            self._owners[place] = self._owners[place.parent]
        elif type(place.value) is np.ndarray:
            return
        original = place.value
        try:
            self._open_objects(place)
        except TypeError as error:
            self._refusals.append(f"{'/'.join(place.route)!r}: {error}")
            place.value = None
        if place not in self._wholes:
            self._shape(place)
        if place.value is not original:
            self._originals[place] = original

    def _shape(self, place: Place) -> None:
        if place in self._owners:
            self._follow_saved(place)
        elif type(place.value) is dict and place not in self._objects and not self._like:
            if (infos := self._matching.unedited) and (bulk := bulk_target(place, infos)):
                self._bulks[place], place.value = bulk, None
        elif type(place.value) in (list, tuple):
            self._resize(place)
        elif _is_scalar(place.value) and (saved := self._saved(place)):
            is_new = place.value is None and place.parent in self._reshaped
            is_container = isinstance(saved, Branch) and saved.types in ((), (OBJECT,))
            if is_new or (place.value is None if is_container else saved.types not in _TENSORS):
                self._take_whole(place, saved)

    def _open_objects(self, place: Place) -> None:
        for depth in range(MAX_NESTING):
            if (form := form_of(value := place.value)) is None:
                return
            if differs_by_rank(place) and self._enter_own_rank(place):
                return
            if isinstance(value, PerRank):
                self._objects[place].append((form, value))
                place.value = value.value
                continue
            is_stateful = isinstance(form, Stateful)
            if is_stateful and not depth and self._saved(place) == NONE:
                self._nodes[place] = None  # the object is missing, and must not be given None
            if (name := form.name(value)) and (saved := self._saved(place)):
                # An enum may have moved to another module, so only the families are compared.
                if saved.types and saved.types[0].partition(":")[0] == name.partition(":")[0]:
                    self._nodes[place] = replace(saved, types=saved.types[1:])
                elif form.takes_saved and not is_stateful and not self._converts(place, saved):
                    self._take_whole(place, saved)
                    return
            self._objects[place].append((form, value))
            place.value = form.with_room(value, self._contents.of(value, form), self._below(place))
            if form.takes_saved:
                self._owners.setdefault(place, place)
                continue
            self._owners.pop(place, None)
            if versions_of(place.value) and isinstance(saved := self._saved(place), Branch):
                place.value = with_versions(place.value, saved.versions)
        raise TypeError("its state is itself")

    def _enter_own_rank(self, place: Place) -> bool:
        """False if the value was saved as it stands, with no level for the ranks above it."""
        if (choice := self.own_rank.choose(place, self._saved(place))) is None:
            return False
        level, self._nodes[place] = choice
        if level:
            self._objects[place].append((level, place.value))
        place.value = level.content(place.value) if level else {}
        return True

    def _converts(self, place: Place, saved: Node) -> bool:
        """Outside an object, a plain value takes its target's type, as a string does a path's."""
        return place not in self._owners and saved.types in _TENSORS and saved != NONE

    def _follow_saved(self, place: Place) -> None:
        value, saved = place.value, self._saved(place)
        if saved is None or (children(value) is None and not _is_scalar(value)):
            return
        kind = _kind_of_container(value)
        # A type that the object's own state lacks here has to be made from the saved one.
        is_plain = saved.types in ((), (OBJECT,))
        if not isinstance(saved, Branch) or not is_plain or _is_scalar(value):
            self._take_whole(place, saved)
        elif kind == saved.kind:
            self._reshape(place, saved)
        elif kind:
            self._take_whole(place, saved)

    def _resize(self, place: Place) -> None:
        """A list of plain values is as long as it was saved. One with tensors in it must fit."""
        value = place.value
        if not _holds_only_values(place) or (saved := self._saved(place)) is None:
            return
        is_packed = saved.types[-1:] in (("list",), ("tuple",))
        is_sequence = isinstance(saved, Branch) and saved.kind != "dict"
        if type(value) is list and (is_packed or is_sequence):
            self._objects[place].append((_SameList(), value))
        if is_packed:
            self._take_whole(place, saved)
        elif type(value) is list and isinstance(saved, Branch) and is_sequence:
            self._reshape(place, saved)

    def _reshape(self, place: Place, saved: Branch) -> None:
        """A copy with the saved children, of which the new ones are None for now."""
        value = place.value
        own = dict(children(value) or ())
        names = {spelled(name): name for name in own}
        wanted = [names.get(spelled(name), name) for name in saved.children]
        extras = own.keys() - set(wanted)
        spared = self._spared(place, {name: own[name] for name in extras})
        if isinstance(value, dict):
            place.value = copy.copy(value)
            place.value.clear()
            for name in (*wanted, *(name for name in own if name in spared)):
                place.value[name] = own.get(name)
            place.value = with_versions(place.value, saved.versions)
        else:
            length = max(len(wanted), max(spared, default=-1) + 1)
            place.value = type(value)(map(own.get, range(length)))
        if len(place.value) != len(own) or extras != spared:
            self._reshaped.add(place)

    def _spared(self, place: Place, named: dict[Any, Any]) -> set[Any]:
        """The names of those children of a place that `include` or `exclude` leaves alone."""
        if not self._matching.filters:
            return set()
        names = {spelled(name): name for name in named}
        routes = [each.route for each in walk(Place(named, place.route), skip_cycles=True)]
        containers = {route[:-1] for route in routes}
        leaves = [route for route in routes if route not in containers]
        return {names[route[len(place.route)]] for route in self._matching.filtered_out(leaves)}

    def _take_whole(self, place: Place, saved: Node) -> None:
        self._wholes[place], place.value = saved, None

    def _saved(self, place: Place) -> Node | None:
        """Looked up only where it matters, so that plain tensors need no tree to be parsed."""
        if place not in self._nodes:
            self._nodes[place] = self._look_up(place)
        return self._nodes[place]

    def _look_up(self, place: Place) -> Node | None:
        if place.parent is None:
            return self._matching.root
        if not isinstance(branch := self._saved(place.parent), Branch):
            return None
        is_tuple = isinstance(place.parent.value, tuple) and branch.kind != "dict"
        name = place.position if is_tuple else place.name  # a named tuple's are saved by position
        node = branch.children.get(name) or branch.children.get(place.route[-1])
        # A filter leaves None behind in a list, and keeps the None of what it leaves out.
        is_hole = node == NONE and self._spared(place.parent, {place.name: place.value})
        return None if is_hole else node

    def _below(self, place: Place) -> Iterator[tuple[Route, TensorInfo]]:
        if isinstance(saved := self._saved(place), Branch):
            for route, leaf in leaves_of(saved):
                if leaf.kind == "array" and (info := self._matching.info(leaf.key)):
                    yield route, info


def _parents(place: Place) -> Iterator[Place]:
    while place.parent:
        yield (place := place.parent)


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float | complex | str | bytes | np.generic | None)


def _kind_of_container(value: object) -> str | None:
    """As in a `Branch`. None for a class with fields of its own, which cannot change its shape."""
    if isinstance(value, dict):
        return "dict"
    return type(value).__name__ if type(value) in (list, tuple) else None


def _holds_only_values(sequence: Place) -> bool:
    if set(map(type, sequence.value)) <= {int, float, bool, str}:
        return True
    for place in walk(Place(sequence.value), skip_cycles=True):
        kind: type = type(place.value)
        form = None if kind in PLAIN else form_of(place.value)
        if adapter_for(kind) or isinstance(form, Stateful) or (form and not form.takes_saved):
            return False
    return True
