"""The walk over a program's state that finds the targets of a restore."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress

from ckpt.core.source import OF_PYTORCH
from ckpt.core.tree.containers import Place, children, walk
from ckpt.core.tree.nodes import Leaf
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.objects.torch_optimizers import OptimizerForm
from ckpt.restoring.records import Records
from ckpt.restoring.shaping import TENSOR_TYPES, Shaping
from ckpt.restoring.targets import BulkTarget, SavedTarget, Target, TensorTarget, bullets, target_at


def lay_out(top: Place, shaping: Shaping, *, alone: bool) -> list[Target]:
    """The targets, in the order of the state. Fills in the records, and raises all refusals."""
    records, like = shaping.records, shaping.like
    shaping.unwrap(top)
    if top in records and isinstance(bulk := records[top].target, BulkTarget):
        return [bulk]
    if children(top.value) is None and not records.refusals:
        raise InvalidArgumentError(
            "restore needs a mapping, list, tuple, dataclass or object with a state_dict to "
            f"write into, not {type(top.value).__name__}; pass it by name: {{'name': value}}"
        )

    def targets_in(container: Place) -> Iterator[Target]:
        for place in walk(container, shaping.unwrap, skip_cycles=True):
            if place in (shaping.waiting or ()):
                yield Target(place, place)
            elif place.is_leaf:
                yield from target_at_leaf(place)

    def target_at_leaf(place: Place) -> Iterator[Target]:
        try:
            yield _target(place, records, like, alone)
        except (TypeError, InvalidArgumentError) as error:
            records.refuse(place.route, error)

    def targets_of_optimizer(place: Place) -> Iterator[Target]:
        shaping.open(place)
        place.is_leaf = children(place.value) is None
        return target_at_leaf(place) if place.is_leaf else targets_in(place)

    targets = list(targets_in(top))
    if waiting := shaping.waiting:
        shaping.waiting = None
        shaping.loads().note_weights(targets)
        targets = [
            each
            for target in targets
            for each in (
                targets_of_optimizer(target.place) if target.place in waiting else [target]
            )
        ]
    if shaping.torch_loads:
        shaping.torch_loads.try_small_objects()
    if records.refusals:
        raise InvalidArgumentError(
            f"cannot restore {records.matching.where} into{bullets(records.refusals)}"
        )
    if not like:
        _tie_shared(targets, records)
    firsts: dict[int, Place] = {}
    for place in records.containers():
        records[place].is_repeat = firsts.setdefault(id(place.value), place) is not place
    if owners := {place: record.owner for place, record in records.items() if record.owner}:
        _untie_free(targets, owners, records)
        if not records.matching.notes_types():
            _guess_frameworks(targets, owners, records)
        for target in targets:  # an optimizer could do nothing with an array
            if isinstance(target, SavedTarget) and (owner := owners.get(target.place)):
                is_optimizers = any(isinstance(f, OptimizerForm) for f, _ in records[owner].objects)
                target.framework = "torch" if is_optimizers else target.framework
    return targets


def _target(place: Place, records: Records, like: bool, alone: bool) -> Target:
    """A free leaf is made anew, unless it is a tensor that the saved one fits."""
    if (record := records.get(place)) and record.target:
        return record.target
    if not record or not record.owner or (saved := records.saved(place)) is None:
        return target_at(place, like=like, alone=alone)
    if isinstance(saved, Leaf) and saved.kind == "array" and saved.types in TENSOR_TYPES:
        with suppress(TypeError, InvalidArgumentError):
            target = target_at(place, like=like, alone=alone)
            if isinstance(target, TensorTarget) and records.matching.fits(target, saved.key):
                return target
    return SavedTarget(place, place, saved)


def _tie_shared(targets: list[Target], records: Records) -> None:
    for target in targets:
        if (parent := target.place.parent) and (objects := records[parent].objects):
            form, holder = objects[-1]
            if form.is_shared:
                target.identity = id(holder), target.place.name


def _untie_free(targets: list[Target], owners: dict[Place, Place], records: Records) -> None:
    """Two tensors that share memory in a fresh object need not have been equal when saved."""
    taken = {target.identity for target in targets if target.place not in owners}
    for at, target in enumerate(targets):
        if isinstance(target, TensorTarget) and (place := target.place) in owners:
            if target.identity in taken and target.is_whole and (saved := records.saved(place)):
                targets[at] = SavedTarget(place, place, saved)
            target.is_free = True
            taken.add(target.identity)


def _guess_frameworks(targets: list[Target], owners: dict[Place, Place], records: Records) -> None:
    """Where a checkpoint notes no frameworks, an object gets tensors like those that it has.

    One that has none gets those of its kind of object, or else those that `torch.load` would give.
    """
    held: dict[Place | None, str | None] = {}
    for target in targets:
        if isinstance(target, TensorTarget):
            owner = owners.get(target.place)
            held[owner] = target.adapter.name or held.get(owner)
    is_pickle = records.matching.format in OF_PYTORCH
    stored = "torch" if is_pickle and "torch" in sys.modules else None
    for target in targets:
        if isinstance(target, SavedTarget) and (owner := owners.get(target.place)):
            kinds = (form.framework for form, _ in records[owner].objects)
            target.framework = next(filter(None, kinds), None) or held.get(owner, stored)
