"""Which of a saved optimizer's parameters is which of a live one's.

The best evidence counts: the key of its weight, which ckpt notes as it saves; then a name, from DCP
or from `param_names`; and last its position in its group, which is all that PyTorch goes by.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpt.core.tree.nodes import Branch
from ckpt.core.tree.optimizers import states_of
from ckpt.frameworks.objects.torch_modules import bare_name
from ckpt.frameworks.torch import identity_of
from ckpt.restoring.match import Matching
from ckpt.restoring.records import Weight


@dataclass(eq=False)
class Slot:
    """A parameter of the saved optimizer."""

    #: The name of its state: its number, or DCP's name for it.
    id: Any
    group: int
    key: str | None
    name: str | None

    @property
    def is_named(self) -> bool:
        """`param_names` are whatever the program chose, so one that differs proves nothing."""
        return self.key is not None or isinstance(self.id, str)


@dataclass(eq=False)
class Parameter:
    """A parameter of the live optimizer."""

    tensor: Any
    number: Any
    group: int
    own_name: str | None
    #: Its keys in the state that is restored, if it is there, both after the rename and before.
    keys: list[str] = field(default_factory=list)
    stored_keys: list[str] = field(default_factory=list)
    #: Whether the restore leaves its weight as it is.
    is_skipped: bool = False


def slots_of(groups: list[dict[str, Any]], optimizer: Branch) -> list[Slot]:
    slots, keys = [], iter(optimizer.weights if any(optimizer.weights) else ())
    for at, group in enumerate(groups):
        ids, names = group.get("params", ()), iter(group.get("param_names", ()))
        slots += [Slot(each, at, next(keys, None), next(names, None)) for each in ids]
    renamed = {old: str(new) for old, (new, _) in states_of(optimizer).items() if old != str(new)}
    taken = {*renamed.values()} - renamed.keys()
    slots = [slot for slot in slots if slot.id not in taken]
    for slot in slots:
        if name := renamed.get(str(slot.id)):
            slot.id = name
            # State that was renamed otherwise than its weight is meant for the weight of that name.
            if slot.key != "" and bare_name(name) not in _dotted_names([slot.key or ""]):
                slot.key = name
    return slots


def parameters_of(
    optimizer: Any,
    groups: list[dict[str, Any]],
    matching: Matching,
    weights: Mapping[Hashable, list[Weight]],
) -> list[Parameter]:
    """`groups` are those of the optimizer's `state_dict()`."""
    found = []
    for at, (live, packed) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        names = map(bare_name, live.get("param_names", ()))
        for tensor, number in zip(live["params"], packed["params"], strict=True):
            found.append(parameter := Parameter(tensor, number, at, next(names, None)))
            homes = weights.get(identity_of(tensor), [])
            for route, _ in homes:
                parameter.keys += filter(None, ["/".join(route), matching.key_at(route)])
                parameter.stored_keys += filter(None, [matching.stored_key_at(route)])
            parameter.is_skipped = bool(homes) and not any(each.is_restored for each in homes)
    # An `include` that names none of the weights asks for the optimizer by itself.
    if matching.includes and all(each.is_skipped or not each.keys for each in found):
        for parameter in found:
            parameter.is_skipped = matching.excludes(parameter.keys)
    return found


def pair(parameters: Sequence[Parameter], slots: Sequence[Slot]) -> dict[Parameter, Slot]:
    pairs: dict[Parameter, Slot] = {}

    def unpaired() -> tuple[list[Parameter], list[Slot]]:
        taken = set(pairs.values())
        return [p for p in parameters if p not in pairs], [s for s in slots if s not in taken]

    def pair_by(label: Callable[[Slot], Any], labels: Callable[[Parameter], Iterable[Any]]) -> None:
        """Only where neither side has another candidate."""
        left, free = unpaired()
        by_label, suitors = defaultdict(list), defaultdict(list)
        for slot in free:
            by_label[label(slot)].append(slot)
        by_label.pop(None, None)
        for parameter in left if by_label else ():
            found = next(filter(None, map(by_label.get, labels(parameter))), [])
            if len(found) == 1:
                suitors[found[0]].append(parameter)
        pairs.update({found[0]: slot for slot, found in suitors.items() if len(found) == 1})

    pair_by(lambda slot: slot.key, lambda parameter: parameter.keys)
    # Where a file has several models with the same names, the key may be that of another's weight.
    pair_by(_renamed, lambda parameter: _dotted_names(parameter.keys))
    pair_by(_name_of, lambda parameter: [] if parameter.keys else [parameter.own_name])
    pair_by(
        lambda slot: _name_of(slot) if slot.key is None else None,
        lambda p: [p.own_name, *_dotted_names([*p.stored_keys, *p.keys])],
    )
    names = {parameter.keys[0] for parameter in parameters if parameter.keys}
    left, free = unpaired()
    for group in {parameter.group for parameter in left}:
        pairs |= _by_position(
            [each for each in left if each.group == group],
            [each for each in free if each.group == group],
            names,
        )
    return pairs


def _by_position(
    parameters: list[Parameter], slots: list[Slot], names: set[str]
) -> dict[Parameter, Slot]:
    """A position says nothing of a parameter that a rename fills from another's place."""
    if len(parameters) != len(slots):  # a parameter that the checkpoint lacks has no slot either
        parameters = [each for each in parameters if each.stored_keys or not each.is_skipped]
    if len(parameters) != len(slots):
        return {}
    pairs = zip(parameters, slots, strict=True)
    return {
        parameter: slot
        for parameter, slot in pairs
        if not (parameter.keys and slot.is_named)
        if all(key in parameter.keys or key not in names for key in parameter.stored_keys)
    }


def _name_of(slot: Slot) -> str | None:
    name = slot.id if isinstance(slot.id, str) else slot.name
    return name and bare_name(name)


def _renamed(slot: Slot) -> str | None:
    return bare_name(slot.key.rpartition("/")[2]) if slot.key and _name_of(slot) else None


def _dotted_names(keys: list[str]) -> Iterator[str]:
    """`nets/g/0.weight` may be called `nets.g.0.weight`, `g.0.weight` or `0.weight`."""
    for steps in (key.split("/") for key in keys):
        yield from (bare_name(".".join(steps[start:])) for start in range(len(steps)))
