"""The arguments of an op, converted and checked before any variable is touched."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import whole_region
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.tensor import borrow, info_of
from ckpt.frameworks.values import as_value

#: The dtypes that Python's bools, ints, floats and complex numbers may take, by NumPy's letter.
_TAKES = {
    "b": ("bool",),
    "i": ("int", "quantized", "float", "complex"),
    "u": ("int", "quantized", "float", "complex"),
    "f": ("float", "complex"),
    "c": ("complex",),
}


class Operand(NamedTuple):
    """An array, maybe the caller's own, with its dtype: NumPy cannot tell qint8 from int8."""

    array: Array
    dtype: DType


def as_operand(value: Any, like: DType | None = None) -> Operand:
    """An array keeps its dtype. Python's numbers and lists take that of `like`, if they fit it."""
    value = list(value) if isinstance(value, range) else value
    plain = isinstance(value, int | float | complex | list | tuple)
    plain = plain and not isinstance(value, np.generic)
    try:
        form = as_value("value", np.asarray(value) if isinstance(value, int) else value)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"not a tensor: {error.__cause__ or error}") from None
    info = info_of(form)
    array = borrow(form, whole_region(info.shape))
    if like is None or like == info.dtype:
        return Operand(array, info.dtype)
    if like.kind == "quantized" and array.dtype == like.dtype:
        return Operand(array, like)
    if plain and (not array.size or like.kind in _TAKES.get(array.dtype.kind, ())):
        with np.errstate(all="ignore"):
            converted = array.astype(like.dtype)
        if like.kind in ("int", "quantized") and converted.tolist() != array.tolist():
            raise InvalidArgumentError(f"{array.min()} to {array.max()} does not fit in {like}")
        return Operand(converted, like)
    return Operand(array, info.dtype)


def as_indices(indices: Any) -> Array:
    array, dtype = as_operand(indices)
    if not array.size and isinstance(indices, list | tuple | range):
        return array.astype(np.int64)
    if dtype.name not in ("int32", "int64"):
        raise InvalidArgumentError(f"indices must be int32 or int64, not {dtype}")
    return array.astype(np.int64)  # a copy, which no other thread can change once it is checked


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgumentError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def strided_index(begin: Any, end: Any, strides: Any, masks: tuple[int, ...]) -> tuple[Any, ...]:
    """The NumPy index that the arguments of TensorFlow's strided-slice ops spell."""
    vectors = [as_indices(vector) for vector in (begin, end, strides)]
    if len({vector.shape for vector in vectors}) > 1 or vectors[0].ndim != 1:
        raise InvalidArgumentError("begin, end and strides must be vectors of one length")
    index: list[Any] = []
    for at, (start, stop, step) in enumerate(np.stack(vectors, axis=1).tolist()):
        no_start, no_stop, is_ellipsis, is_new, is_single = (mask >> at & 1 for mask in masks)
        if is_ellipsis or is_new:
            index.append(... if is_ellipsis else None)
        elif step == 0 or (is_single and step < 0):
            raise InvalidArgumentError(f"strides[{at}] cannot be {step}")
        elif is_single:
            index.append(start)
        else:
            index.append(slice(None if no_start else start, None if no_stop else stop, step))
    return tuple(index)
