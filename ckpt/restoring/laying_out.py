"""The walk over a program's state that finds the targets of a restore."""

from __future__ import annotations

from contextlib import suppress

from ckpt.core.tree.containers import Place, children, walk
from ckpt.core.tree.nodes import Leaf
from ckpt.errors import InvalidArgumentError
from ckpt.restoring.records import Records
from ckpt.restoring.shaping import TENSOR_TYPES, Shaping
from ckpt.restoring.targets import BulkTarget, SavedTarget, Target, TensorTarget, bullets, target_at


def lay_out(top: Place, shaping: Shaping, *, alone: bool) -> list[Target]:
    """The targets, in the order of the state. Fills in the records, and raises all refusals."""
    records, like = shaping.records, shaping.like
    shaping.unwrap(top)
    if top in records and isinstance(bulk := records[top].target, BulkTarget):
        return [bulk]
    if children(top.value) is None:
        raise InvalidArgumentError(
            "restore needs a mapping, list, tuple, dataclass or object with a state_dict to "
            f"write into, not {type(top.value).__name__}; pass it by name: {{'name': value}}"
        )
    targets = []
    for place in walk(top, shaping.unwrap, skip_cycles=True):
        if place.is_leaf:
            try:
                targets.append(_target(place, records, like, alone))
            except (TypeError, InvalidArgumentError) as error:
                shaping.refusals.append(f"{'/'.join(place.route)!r}: {error}")
    if shaping.refusals:
        raise InvalidArgumentError("cannot restore into" + bullets(shaping.refusals))
    firsts: dict[int, Place] = {}
    for place in records.containers():
        records[place].is_repeat = firsts.setdefault(id(place.value), place) is not place
    if owners := {place: record.owner for place, record in records.items() if record.owner}:
        _untie_free(targets, owners, records)
        if not records.matching.notes_types():
            _guess_frameworks(targets, owners)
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


def _untie_free(targets: list[Target], owners: dict[Place, Place], records: Records) -> None:
    """Two tensors that share memory in a fresh object need not have been equal when saved."""
    taken = {target.identity for target in targets if target.place not in owners}
    for at, target in enumerate(targets):
        if isinstance(target, TensorTarget) and (place := target.place) in owners:
            if target.identity in taken and target.is_whole and (saved := records.saved(place)):
                targets[at] = SavedTarget(place, place, saved)
            target.is_free = True
            taken.add(target.identity)


def _guess_frameworks(targets: list[Target], owners: dict[Place, Place]) -> None:
    """Where a checkpoint notes no frameworks, an object gets tensors like those that it has."""
    adapters = {
        owners.get(target.place): target.adapter
        for target in targets
        if isinstance(target, TensorTarget) and target.adapter.name
    }
    for target in targets:
        if isinstance(target, SavedTarget) and target.place in owners:
            target.adapter = adapters.get(owners[target.place])
