"""`reshape`, `split`, `concat`, `stack`, `unstack` and `take`: their arguments, checked."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Shape
from ckpt.core.keys import encode_key, natural_order, some
from ckpt.core.selection import Patterns, listed
from ckpt.core.source import Source
from ckpt.edits.names.optimizer_keys import followers
from ckpt.edits.names.rename import key_like
from ckpt.edits.names.roles import roles_of
from ckpt.edits.names.rules import Rules, matched
from ckpt.edits.surgery.derived import Derived, Stored
from ckpt.edits.surgery.graft import Make, Operation, operated
from ckpt.edits.surgery.parts import parts_of
from ckpt.edits.surgery.rows import NEW, Taken, as_rows
from ckpt.edits.surgery.shapes import Joined, Reshaped, boxes_along, with_size
from ckpt.errors import InvalidArgumentError, OutOfRangeError
from ckpt.frameworks.in_memory import InMemory
from ckpt.frameworks.values import adapter_for

#: The slots that an optimizer divides by, and so does not start at zero.
_DIVISOR = re.compile(r"/(Adagrad|Ftrl|ProximalAdagrad|accumulator)(/\.ATTRIBUTES/\w+)?$")


def reshaped(source: Source, rules: Rules[int | Sequence[int]]) -> Source:
    def make(shape: Any, parts: Sequence[Stored]) -> list[Derived]:
        with explained(source, "reshape", [parts[0].key]):
            # NumPy's own rules, on an array that takes no memory.
            hollow = np.broadcast_to(False, parts[0].info.size)
            return [Reshaped(parts[0], hollow.reshape(shape).shape)]

    makes: dict[str, Make] = {}
    for keys, shape in _variables(source, rules):
        makes |= dict.fromkeys(keys, partial(make, shape))
    return operated(source, [Operation([key], [key], each) for key, each in makes.items()])


def split(source: Source, key: str, into: Sequence[str] | Mapping[str, int], axis: int) -> Source:
    shape = source.infos()[key].shape
    with explained(source, "split", [key]):
        axis = as_axis(axis, len(shape))
        if isinstance(into, str) or not into:
            raise ValueError("`into` is a list of names, or maps each name to its size")
        sizes = [shape[axis] // len(into)] * len(into)
        if isinstance(into, Mapping):
            sizes = list(map(operator.index, into.values()))
        if sum(sizes) != shape[axis] or min(sizes) < 0:
            raise ValueError(f"axis {axis} of {shape} is not made of parts of sizes {sizes}")
        names = _names(key, into)

    def make(parts: Sequence[Stored]) -> list[Derived]:
        return [*parts_of(parts[0], boxes_along(shape, axis, sizes))]

    return operated(source, [Operation([key], names, make)])


def unstacked(source: Source, key: str, into: str | Sequence[str], axis: int) -> Source:
    shape = source.infos()[key].shape
    with explained(source, "unstack", [key]):
        axis = as_axis(axis, len(shape))
        if isinstance(into, str):
            into = [into.format(number) for number in range(shape[axis])]
        if len(set(into)) != shape[axis] or len(into) != shape[axis] or not into:
            raise ValueError(f"`into` must give {shape[axis]} names, as 'layer_{{}}/w' would")
        names = _names(key, into)

    def make(parts: Sequence[Stored]) -> list[Derived]:
        layers = parts_of(parts[0], boxes_along(shape, axis, [1] * shape[axis]))
        return [Reshaped(layer, shape[:axis] + shape[axis + 1 :]) for layer in layers]

    axes = [each for each in range(len(shape)) if each != axis]
    return operated(source, [Operation([key], names, make, axes)])


def concatenated(source: Source, patterns: Patterns, into: str, axis: int) -> Source:
    def make(parts: Sequence[Stored]) -> list[Derived]:
        with explained(source, "concat", [part.key for part in parts]):
            return [joined(parts, axis)]

    keys = _in_order(source, patterns)
    return operated(source, [Operation(keys, _names(keys[0], [into]), make)])


def stacked(source: Source, patterns: Patterns, into: str, axis: int) -> Source:
    keys = _in_order(source, patterns)
    rank = len(source.infos()[keys[0]].shape)
    with explained(source, "stack", keys):
        axis = as_axis(axis, rank + 1)

    def make(parts: Sequence[Stored]) -> list[Derived]:
        shape = parts[0].info.shape
        with explained(source, "stack", [part.key for part in parts]):
            check_alike(parts, lambda each: each)
        raised = (*shape[:axis], 1, *shape[axis:])
        return [Joined([Reshaped(part, raised) for part in parts], axis)]

    axes = [*range(axis), None, *range(axis, rank)]
    return operated(source, [Operation(keys, _names(keys[0], [into]), make, axes)])


def taken(
    source: Source, patterns: Patterns, rows: Any, fill: Any, axis: int, slot_fill: Any
) -> Source:
    keys, averages = _in_order(source, patterns), roles_of(source).averages
    checked: dict[int, Any] = {}
    named = set(keys)

    def make(parts: Sequence[Stored]) -> list[Derived]:
        (part,) = parts
        with explained(source, "take rows of", [part.key]):
            shape = part.info.shape
            count = shape[along := as_axis(axis, len(shape))]
            if count not in checked:
                checked[count] = as_rows(rows, count, NEW)
            if checked[count].ndim != 1:
                raise ValueError("rows must be a flat list")
            is_weight = part.key in named or part.key in averages
            shape = with_size(shape, along, int(np.count_nonzero(checked[count] == NEW)))
            if not is_weight and slot_fill is None and shape[along] and _DIVISOR.search(part.key):
                raise ValueError(
                    "its optimizer divides by it; give slot_fill=, the initial accumulator value"
                )
            slot_rows = 0 if slot_fill is None else slot_fill
            new = _new_rows(fill if is_weight else slot_rows, part, shape)
        return [Taken(part, checked[count], along, new)]

    return operated(source, [Operation([key], [key], make) for key in keys])


def _new_rows(fill: Any, part: Stored, shape: Shape) -> Any:
    dtype = part.info.dtype
    if not math.prod(shape):
        return None
    if not dtype.is_numeric:
        as_bytes = np.frompyfunc(lambda v: v.encode() if isinstance(v, str) else v or b"", 1, 1)
        return np.broadcast_to(np.asarray(as_bytes(np.array(fill, object)), object), shape)
    values = as_dtype_of(fill, dtype)
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"the fill is {values.shape}, but the new rows are {shape}") from None


def as_dtype_of(value: Any, dtype: DType) -> Array:
    """Numbers in a tensor's dtype. A float may be rounded, but not to infinity."""
    kind: type = type(value)
    if adapter_for(kind):
        value = InMemory({"the value": value}).borrow(["the value"])[0]
    with np.errstate(over="ignore"):
        array = np.array(value, dtype.dtype)
    if dtype.kind in ("float", "complex"):
        fits = np.array_equal(np.isfinite(array), np.isfinite(np.asarray(value, complex)))
    else:
        fits = np.array_equal(array, value)
    if not fits:
        raise ValueError(f"{dtype} cannot hold {value!r:.60}")
    return array


def joined(parts: Sequence[Derived], axis: int) -> Derived:
    axis = as_axis(axis, len(parts[0].info.shape))
    check_alike(parts, lambda shape: (len(shape), *with_size(shape, axis, 0)))
    return Joined(parts, axis)


def check_alike(parts: Sequence[Derived], rest: Callable[[Shape], Shape]) -> None:
    first = parts[0].info
    for info in (part.info for part in parts):
        if (info.dtype, rest(info.shape)) != (first.dtype, rest(first.shape)):
            raise ValueError(f"{first.dtype} {first.shape} does not fit {info.dtype} {info.shape}")


def as_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank


@contextmanager
def explained(source: Source, action: str, keys: Sequence[str]) -> Iterator[None]:
    """Add the names of the checkpoint and the tensors to the error of an argument's check."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, OutOfRangeError) as error:
        kind = OutOfRangeError if isinstance(error, OutOfRangeError) else InvalidArgumentError
        raise kind(f"{source.name}: cannot {action} {some(keys)}: {error}") from None


def _names(key: str, names: Any) -> list[str]:
    for name in names:
        encode_key(name)
    return [key_like(key, name) for name in names]


def _in_order(source: Source, patterns: Patterns) -> list[str]:
    """The keys in the order of the patterns, and those of one pattern as people count."""
    found = _variables(source, [(pattern, None) for pattern in listed(patterns)])
    keys = [key for each, _ in found for key in sorted(each, key=natural_order)]
    if not keys:
        raise InvalidArgumentError(f"{source.name}: name at least one tensor")
    return keys


def _variables(source: Source, rules: Rules[Any]) -> Iterator[tuple[list[str], Any]]:
    """`matched`, less the slots that a pattern matched beside their variable: those follow it."""
    found = matched(source, rules)
    owners = followers(source.infos()) if any(len(keys) > 1 for keys, _ in found) else {}
    for keys, setting in found:
        chosen = set(keys)
        yield [key for key in keys if owners.get(key) not in chosen], setting
