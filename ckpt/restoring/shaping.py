"""Readying a place for the walk: its objects opened, and its container shaped as it was saved."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt.core.limits import MAX_NESTING
from ckpt.core.source import TensorInfo
from ckpt.core.tree.containers import Place, Route, children, spelled, walk
from ckpt.core.tree.module_versions import with_versions
from ckpt.core.tree.nodes import NONE, NUMPY, SCALAR, Branch, Node, leaves_of
from ckpt.frameworks.objects.form import OBJECT, Form, Stateful
from ckpt.frameworks.objects.jax import WEAK, weak_type_form
from ckpt.frameworks.objects.per_rank import PerRank, differs_by_rank
from ckpt.frameworks.objects.registry import PLAIN, form_of
from ckpt.frameworks.objects.torch import Rehearsed
from ckpt.frameworks.objects.torch_modules import ModuleForm
from ckpt.frameworks.objects.torch_optimizers import OptimizerForm
from ckpt.frameworks.objects.torch_tensors import SparseForm, SubclassForm
from ckpt.frameworks.values import adapter_for
from ckpt.restoring.ranks import OwnRank, stand_in
from ckpt.restoring.records import Record, Records
from ckpt.restoring.targets import SCALARS, SavedTarget, bulk_target

if TYPE_CHECKING:
    from ckpt.restoring.pytorch.loads import TorchLoads

_TORCH_FORMS = (ModuleForm, OptimizerForm, Rehearsed, SparseForm, SubclassForm)
#: The saved types of a leaf that is just one tensor, and of a container that needs no reviving.
TENSOR_TYPES = ((), (SCALAR,), (NUMPY,), ("torch",), ("jax",), (WEAK,))
_CONTAINER_TYPES = ((), (OBJECT,))


class Contents:
    """Asks each object for its state once, however many checkpoints a restore tries."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Any]] = {}

    def of(self, value: object, form: Form) -> Any:
        if id(value) not in self._known:
            self._known[id(value)] = value, form.held(value)
        return self._known[id(value)][1]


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


@dataclass
class Shaping:
    """Changes only the places' values, and never the program's own objects."""

    records: Records
    contents: Contents
    own_rank: OwnRank
    like: bool
    #: The optimizers that were met, which are opened once all parameters have their places.
    waiting: dict[Place, None] | None = field(default_factory=dict)
    #: Made at the first such object, since it imports PyTorch.
    torch_loads: TorchLoads | None = None

    def unwrap(self, place: Place) -> None:
        owner = self.records[place.parent].owner if place.parent else None
        if owner is None and type(place.value) is np.ndarray:
            return
        self.records[place] = Record(place.value, (), owner)
        self.open(place)

    def open(self, place: Place) -> None:
        record = self.records[place]
        try:
            if type(place.value) not in PLAIN:
                self._open_objects(place, record)
        except TypeError as error:
            self.records.refuse(place.route, error)
            place.value = None
        saved = self._saved_leaf(place) if hasattr(type(place.value), "weak_type") else None
        if saved and (form := weak_type_form(place.value, saved.types)):
            record.objects += ((form, place.value),)
        if record.target is None and place not in (self.waiting or ()):
            self._shape(place, record)

    def _saved_leaf(self, place: Place) -> Node | None:
        """An NNX variable has its array under "value", and a pure dict in the variable's place."""
        saved = self.records.saved(place)
        if saved is None and place.name == "value" and place.parent:
            return self.records.saved(place.parent)
        return saved.children.get("value") if isinstance(saved, Branch) else saved

    def _open_objects(self, place: Place, record: Record) -> None:
        """Put an object's content in its place, until that is a tensor, a value or a container."""
        records = self.records
        for depth in range(MAX_NESTING):
            if (form := form_of(value := place.value)) is None:
                return
            if differs_by_rank(place) and self._enter_own_rank(place, record):
                return
            if isinstance(value, PerRank):
                record.objects += ((form, value),)
                place.value = value.value
                continue
            if isinstance(form, OptimizerForm) and self.waiting is not None and place.parent:
                self.waiting[place] = None
                return
            is_stateful = isinstance(form, Stateful)
            if is_stateful and not depth and records.saved(place) == NONE:
                records.nodes[place] = None  # the object is missing, and must not be given None
            if (name := form.name(value)) and (saved := records.saved(place)):
                # An enum may have moved to another module, so only the families are compared.
                if saved.types and saved.types[0].partition(":")[0] == name.partition(":")[0]:
                    records.nodes[place] = replace(saved, types=saved.types[1:])
                elif form.takes_saved and not is_stateful and not _converts(record, saved):
                    self._make_anew(place, saved)
                    return
            form, place.value = self._laid_out(place, form)
            record.objects += ((form, value),)
            record.owner = (record.owner or place) if form.takes_saved else None
        raise TypeError("its state is itself")

    def _laid_out(self, place: Place, form: Form) -> tuple[Form, Any]:
        content = self.contents.of(place.value, form)
        if not isinstance(form, _TORCH_FORMS):
            return form, form.with_room(place.value, content, self._saved_tensors(place))
        return self.loads().lay_out(place, form, content)

    def loads(self) -> TorchLoads:
        from ckpt.restoring.pytorch.loads import TorchLoads

        self.torch_loads = self.torch_loads or TorchLoads(self.records, self.like)
        return self.torch_loads

    def _enter_own_rank(self, place: Place, record: Record) -> bool:
        """False if the value was saved as it stands, with no level for the ranks above it."""
        saved = self.records.saved(place)
        if (choice := self.own_rank.choose(place, saved)) is None:
            return False
        level, self.records.nodes[place] = choice
        if level is None:
            place.value = {}
        elif saved and not self.records.nodes[place]:
            place.value = level.content(stand_in(saved))
        else:
            record.objects += ((level, place.value),)
            place.value = level.content(place.value)
        return True

    def _saved_tensors(self, place: Place) -> Iterator[tuple[Route, TensorInfo]]:
        if isinstance(saved := self.records.saved(place), Branch):
            for route, leaf in leaves_of(saved):
                if leaf.kind == "array" and (info := self.records.matching.info(leaf.key)):
                    yield route, info

    def _shape(self, place: Place, record: Record) -> None:
        if record.owner:
            self._shape_free(place)
        elif type(place.value) is dict and not record.objects and not self.like:
            infos, takes = self.records.matching.unedited, self.records.matching.casts
            if infos and (bulk := bulk_target(place, infos, takes)):
                record.target, place.value = bulk, None
        elif type(place.value) in (list, tuple):
            self._shape_sequence(place, record)
        elif isinstance(place.value, SCALARS) and (saved := self.records.saved(place)):
            is_none = place.value is None
            is_added = is_none and place.parent and self.records[place.parent].is_reshaped
            is_container = isinstance(saved, Branch) and saved.types in _CONTAINER_TYPES
            if is_added or (is_none if is_container else saved.types not in TENSOR_TYPES):
                self._make_anew(place, saved)

    def _shape_free(self, place: Place) -> None:
        value, saved = place.value, self.records.saved(place)
        is_scalar = isinstance(value, SCALARS)
        if saved is None or (children(value) is None and not is_scalar):
            return
        kind = _kind_of_container(value)
        # A type that the object's own state lacks here has to be made from the saved one.
        is_plain = saved.types in _CONTAINER_TYPES
        if not isinstance(saved, Branch) or not is_plain or is_scalar:
            self._make_anew(place, saved)
        elif kind == saved.kind:
            self._take_saved_children(place, saved)
        elif kind:
            self._make_anew(place, saved)

    def _shape_sequence(self, place: Place, record: Record) -> None:
        """A list of plain values is as long as it was saved. One with tensors in it must fit."""
        value = place.value
        if not _holds_only_values(value) or (saved := self.records.saved(place)) is None:
            return
        is_packed = saved.types[-1:] in (("list",), ("tuple",))
        is_sequence = isinstance(saved, Branch) and saved.kind != "dict"
        if type(value) is list and (is_packed or is_sequence):
            record.objects += ((_SameList(), value),)
        if is_packed:
            self._make_anew(place, saved)
        elif type(value) is list and isinstance(saved, Branch) and is_sequence:
            self._take_saved_children(place, saved)

    def _take_saved_children(self, place: Place, saved: Branch) -> None:
        """Swap the container for a copy with the saved children. The new ones are None for now."""
        value = place.value
        own = dict(children(value) or ())
        names = {spelled(name): name for name in own}
        wanted = [names.get(spelled(name), name) for name in saved.children]
        extras = own.keys() - set(wanted)
        spared = self.records.filtered_out(place, {name: own[name] for name in extras})
        if self.records.matching.format == "dcp":  # which drops a container that holds nothing
            spared |= {name for name in extras if _is_hollow(own[name])}
        if isinstance(value, dict):
            place.value = copy.copy(value)
            place.value.clear()
            for name in (*wanted, *(name for name in own if name in spared)):
                place.value[name] = own.get(name)
            place.value = with_versions(place.value, saved.versions)
        else:
            length = max(len(wanted), max(spared, default=-1) + 1)
            place.value = type(value)(map(own.get, range(length)))
        self.records[place].is_reshaped = len(place.value) != len(own) or extras != spared

    def _make_anew(self, place: Place, saved: Node) -> None:
        self.records[place].target, place.value = SavedTarget(place, place, saved), None


def _converts(record: Record, saved: Node) -> bool:
    """Outside an object, a plain value takes its target's type, as a string does a path's."""
    return record.owner is None and saved.types in TENSOR_TYPES and saved != NONE


def _kind_of_container(value: object) -> str | None:
    """As in a `Branch`. None for a class with fields of its own, which cannot change its shape."""
    if isinstance(value, dict):
        return "dict"
    return type(value).__name__ if type(value) in (list, tuple) else None


def _is_hollow(value: object) -> bool:
    named = children(value)
    return named is not None and all(_is_hollow(child) for _, child in named)


def _holds_only_values(sequence: list[Any] | tuple[Any, ...]) -> bool:
    if set(map(type, sequence)) <= {int, float, bool, str}:
        return True
    for place in walk(Place(sequence), skip_cycles=True):
        kind: type = type(place.value)
        form = None if kind in PLAIN else form_of(place.value)
        if adapter_for(kind) or isinstance(form, Stateful) or (form and not form.takes_saved):
            return False
    return True
