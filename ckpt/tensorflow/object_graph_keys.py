"""The keys of a TF2 checkpoint. Each records the first route to its node in the object graph:

net/dense/kernel/.ATTRIBUTES/VARIABLE_VALUE
net/dense/kernel/.OPTIMIZER_SLOT/opt/m/.ATTRIBUTES/VARIABLE_VALUE
`-- variable ---'                `-' `- slot name
                           optimizer
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ckpt.core.keys import ATTRIBUTES, OPTIMIZER_SLOT, VALUE_SUFFIX, unescaped
from ckpt.core.tree.containers import Route as Route

SAVE_COUNTER = "save_counter"

_SLOT = OPTIMIZER_SLOT.strip("/")


class Address(NamedTuple):
    """A key, taken apart."""

    route: Route
    attribute: str
    #: For a slot, `route` leads to its variable.
    optimizer: Route | None = None
    slot_name: str = ""


def variable_key(route: Route) -> str:
    escaped = (name.replace(".", "..").replace("/", ".S") for name in route)
    return "/".join(escaped) + VALUE_SUFFIX


def slot_key(variable: str, route: Route) -> str:
    """Given its variable's key, and the route to its optimizer followed by its own name."""
    return variable.removesuffix(VALUE_SUFFIX) + OPTIMIZER_SLOT + variable_key(route)


def address_of(key: str) -> Address | None:
    """None for a key that TensorFlow would not accept in a graph."""
    path, marker, attribute = key.rpartition(ATTRIBUTES)
    if not marker:
        return None
    steps = path.split("/") if path else []
    names = tuple(map(unescaped, steps))
    if _SLOT not in steps[:-1]:
        return Address(names, attribute)
    at = steps.index(_SLOT)
    optimizer = names[at + 1 : -1]
    return Address(names[:at], attribute, () if optimizer == ("",) else optimizer, names[-1])


def is_text(name: str) -> bool:
    """Whether a graph can hold this name: a key may be any bytes, but these are UTF-8."""
    return name.isascii() or not re.search("[\ud800-\udfff]", name)
