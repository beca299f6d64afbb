"""`Module`: an object that a checkpoint follows by its attributes, even later ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from types import ModuleType
from typing import Any

import numpy as np

from ckpt.errors import InvalidArgumentError, KeyNotFoundError
from ckpt.frameworks.objects import tracking
from ckpt.frameworks.objects.form import Stateful
from ckpt.frameworks.objects.registry import form_of
from ckpt.frameworks.values import adapter_for
from ckpt.variables.partitioned import PartitionedVariable
from ckpt.variables.variable import Variable

AnyVariable = Variable | PartitionedVariable
#: An optimizer's slot: the variable that it is for, its name, and its own variable.
LiveSlot = tuple[AnyVariable, str, AnyVariable]

_ON_CHANGE, _SLOTS = "_ckpt_on_change", "_ckpt_slots"


class Watched:
    """An object that tells the latest restore when it gains a child, so that it is restored."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != _ON_CHANGE}


def watch(holder: Watched, on_change: Callable[[], None]) -> None:
    vars(holder)[_ON_CHANGE] = on_change


def _changed(holder: Watched) -> None:
    if on_change := vars(holder).get(_ON_CHANGE):
        on_change()


class Module(Watched):
    """What `tf.Module` is to a checkpoint. An optimizer is one that has slots.

    As in TensorFlow, a list or a dict that is assigned to an attribute is replaced by a copy that
    notices new items.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _watched(value))
        _changed(self)

    def add_slot(self, var: AnyVariable, slot_name: str, initializer: Any = 0) -> Variable:
        """This object's variable of that name for `var`, made with its shape and dtype if new."""
        slots = vars(self).setdefault(_SLOTS, {}).setdefault(var, {})
        if slot_name not in slots:
            values = np.full(var.shape, initializer, var.dtype.dtype)
            slots[slot_name] = Variable(values, slot_name, dtype=var.dtype)
            _changed(self)
        return self.get_slot(var, slot_name)

    def get_slot(self, var: AnyVariable, slot_name: str) -> Variable:
        slot: Variable | None = vars(self).get(_SLOTS, {}).get(var, {}).get(slot_name)
        if slot is None:
            raise KeyNotFoundError(f"there is no slot {slot_name!r} for {var!r}; call add_slot")
        return slot


def slots_of(holder: object) -> list[LiveSlot]:
    slots = vars(holder).get(_SLOTS, {}) if isinstance(holder, Module) else {}
    return [(var, name, slot) for var, named in slots.items() for name, slot in named.items()]


def children_of(holder: object) -> dict[str, object]:
    """An object's items or attributes that are variables or can hold some, but no settings."""
    if tracking.is_variable(holder):
        return {}
    pairs: Iterable[tuple[Any, Any]] | None
    if tracking.is_tracked(holder):
        tracking.prepare(holder)
        pairs = tracking.own_children(holder).items()
    elif (pairs := tracking.items_of(holder)) is None:
        pairs = (item for item in vars(holder).items() if item[0] not in (_ON_CHANGE, _SLOTS))
    named = {str(name): tracking.unwrapped(child) for name, child in pairs}
    for name, child in named.items():
        refuse_foreign(name, child)
    return {name: child for name, child in named.items() if can_hold_variables(child)}


def followed_of(holder: object) -> dict[str, object]:
    """The children that TensorFlow would follow."""
    if tracking.is_tracked(holder):
        return tracking.followed_children(holder)
    return {name: each for name, each in children_of(holder).items() if tracking.is_followed(each)}


def refuse_foreign(name: str, value: object) -> None:
    """Raises for what holds state that is not in variables."""
    kind: type = type(value)
    if tracking.is_tracked(value):
        is_foreign, advice = tracking.saves_itself(value), "only TensorFlow can save it"
    else:
        adapter = adapter_for(kind)
        is_object = not isinstance(value, Module) and isinstance(form_of(value), Stateful)
        is_foreign = is_object or bool(adapter and adapter.name)
        advice = "ckpt.save and ckpt.CheckpointManager take it"
    if is_foreign:
        raise InvalidArgumentError(
            f"{name!r} is a {kind.__name__}, whose state a Checkpoint would pass over; "
            f"{advice}, so keep it out of the Checkpoint"
        )


def can_hold_variables(value: object) -> bool:
    if tracking.is_variable(value) or tracking.is_tracked(value):
        return True
    if isinstance(value, Module) or tracking.items_of(value) is not None:
        return True
    is_code = isinstance(value, type | ModuleType) or hasattr(value, "__qualname__")
    return hasattr(value, "__dict__") and not is_code and not hasattr(value, "__array__")


def _noticing(kind: type, *names: str) -> type:
    """A subclass of a container whose methods of these names tell of the change."""

    def noticed(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(self: Any, *arguments: Any, **named: Any) -> Any:
            added = method(self, *map(_watched, arguments), **named)
            _changed(self)
            return added

        return call

    return type(
        f"_{kind.__name__.title()}",
        (kind, Watched),
        {name: noticed(getattr(kind, name)) for name in names} | {"__module__": __name__},
    )


_List = _noticing(list, "append", "extend", "insert", "__setitem__", "__iadd__")
_Dict = _noticing(dict, "update", "setdefault", "__setitem__", "__ior__")


def _watched(value: Any) -> Any:
    if type(value) is list:
        return _List(map(_watched, value))
    if type(value) is dict:
        return _Dict((name, _watched(item)) for name, item in value.items())
    return value
