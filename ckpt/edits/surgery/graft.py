"""Putting new tensors in the place of old ones, with all that depends on the old ones.

An operation says what it makes of some variables. Their slots and moving averages get the same,
partitions and ties are kept, and the tree and the object graph are rewritten.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.composite import Composite
from ckpt.core.geometry import Box, Shape, partition
from ckpt.core.keys import OBJECT_GRAPH_KEY
from ckpt.core.source import Source, TensorInfo, has_object_graph
from ckpt.edits.names.dependents import (
    APART,
    refuse_broken_ties,
    refuse_stale_scales,
    refuse_stale_state,
    tied_to,
)
from ckpt.edits.names.rekey import in_graph, rekeyed
from ckpt.edits.names.rename import following_name
from ckpt.edits.names.roles import slots_of
from ckpt.edits.names.rules import refusal
from ckpt.edits.settled import narrowed
from ckpt.edits.surgery.derived import Derived, DerivedSource, Stored

Make = Callable[[Sequence[Stored]], Sequence[Derived]]

TIE_ADVICE = f"name them in the same edit to keep the tie, or to break it {APART}"
STATE_ADVICE = f"name it in the same edit, or first leave it out with select(), or {APART}"


class Operation(NamedTuple):
    old: Sequence[str]
    new: Sequence[str]
    #: Makes the tensors for the new keys from those under the old keys.
    make: Make
    #: For each axis of a new tensor, the old axis whose partition it gets. By default the same.
    axes: Sequence[int | None] | None = None


def operated(source: Source, operations: Sequence[Operation]) -> Source:
    operations = _with_slots(source, operations)
    infos, ties = source.infos(), source.ties()
    #: Each old key with the new ones that take its place: none, if it was joined to another.
    heirs: dict[str, Sequence[str]] = {}
    made: dict[str, Derived] = {}
    homes: dict[str, str] = {}
    firsts: dict[object, Sequence[str]] = {}
    read = narrowed(source, [key for operation in operations for key in operation.old])
    for old, new, make, axes in operations:
        heirs |= dict.fromkeys(old, ()) | {old[0]: new}
        alike = make, tuple(ties.get(key, key) for key in old)
        if firsts.setdefault(alike, new) is new:
            for key, tensor in zip(new, make([Stored(read, key) for key in old]), strict=True):
                slices = slices_like(infos[old[0]], tensor.info.shape, axes)
                tensor.info = replace(tensor.info, slices=slices)
                made[key] = tensor
        homes.update(zip(new, firsts[alike], strict=True))
    _check_names(source, heirs)
    # No tie can undo the edit of a key that is gone.
    refuse_broken_ties(source, tied_to(source, heirs, homes), TIE_ADVICE)
    return _grafted(source, heirs, DerivedSource(read.about, made), homes)


def _with_slots(source: Source, operations: Sequence[Operation]) -> list[Operation]:
    infos = source.infos()
    named = {key for operation in operations for key in operation.old}
    following, behind = slots_of(source, named, infos.keys() - named)
    slots = defaultdict(list)
    for slot, variable in sorted(following.items()):
        slots[variable].append(slot)
    found = list(operations)
    for operation in operations:
        # The slots of one kind, such as Adam's m, are those that would get the same name.
        kinds = defaultdict(list)
        for key in operation.old:
            for slot in slots[key]:
                kinds[tuple(following_name(slot, key, new) for new in operation.new)].append(slot)
        for new, old in kinds.items():
            # An average cannot follow its weight to a name outside the model.
            has_names = len(set(new) & set(old)) == len(set(operation.new) & set(operation.old))
            if len(old) == len(operation.old) and has_names and len(set(new)) == len(new):
                found.append(operation._replace(old=old, new=new))
            else:
                behind += old
    refuse_stale_state(source, named, behind, STATE_ADVICE)
    refuse_stale_scales(source, named, infos.keys() - named, "name those in the same edit")
    return found


def _check_names(source: Source, heirs: Mapping[str, Sequence[str]]) -> None:
    taken, clashes = source.infos().keys() - heirs.keys(), {}
    for key in itertools.chain.from_iterable(heirs.values()):
        if key in taken:
            clashes[key] = "another tensor has this name"
        taken.add(key)
    if clashes:
        raise refusal(source, "name the results", clashes, "Choose other names.")


def slices_like(
    old: TensorInfo, shape: Shape, axes: Sequence[int | None] | None = None
) -> tuple[Box, ...]:
    """As many parts on each axis as before: the same ones if it is as long, or else even ones."""
    if not old.slices or not math.prod(shape):
        return ()
    if axes is None and shape == old.shape:
        return old.slices
    spans = []
    for size, axis in zip(shape, range(len(shape)) if axes is None else axes, strict=True):
        starts = [0]
        if axis is not None and axis < len(old.shape):
            starts = sorted({box.start[axis] for box in old.slices})
            if size != old.shape[axis]:
                starts = [box.start[0] for box in partition((size,), min(len(starts), size))]
        spans.append([(at, end - at) for at, end in itertools.pairwise([*starts, size])])
    boxes = tuple(Box(*zip(*each, strict=True)) for each in itertools.product(*spans) if each)
    return boxes if len(boxes) > 1 else ()


def _grafted(
    source: Source, heirs: Mapping[str, Sequence[str]], made: Source, homes: Mapping[str, str]
) -> Source:
    keys = {key: heirs.get(key, [key]) for key in source.infos()}
    renamed = rekeyed(source, {key: new[0] for key, new in keys.items() if new})
    about = renamed.about
    if added := [key for new in keys.values() for key in new[1:]]:
        about = replace(about, tree=source.about.tree.spread(keys, source.name))
    places = {
        key: (made, homes[key]) if key in homes else (renamed, key)
        for new in keys.values()
        for key in new
        if key in homes or key in renamed.infos()
    }
    return with_variables(Composite(about, [renamed, made], places, renamed), added)


def with_variables(source: Source, keys: Iterable[str]) -> Source:
    """The source with these keys added to its object graph, if it has one."""
    keys = list(filter(in_graph, keys))
    if not keys or not has_object_graph(source):
        return source
    from ckpt.frameworks.in_memory import InMemory
    from ckpt.tensorflow.object_graph import add_variables, encode_graph, read_graph

    root = read_graph(source)
    assert root is not None
    add_variables(root, keys)
    graph = InMemory({OBJECT_GRAPH_KEY: encode_graph(root)})
    return Composite.joining(source.about, [source, graph])
