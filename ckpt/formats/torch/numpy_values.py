"""NumPy's arrays and scalars, from the records of a pickle.

_reconstruct(...), then the state (version, shape, dtype, is Fortran, data)
_frombuffer(data, dtype, shape, order, perhaps axes), from protocol 5 on
scalar(dtype, data)
dtype(code, ...), then the state (version, byte order, ...)
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME
from ckpt.core.geometry import Shape
from ckpt.formats.torch.pickled_storages import span_of
from ckpt.formats.torch.spans import Span
from ckpt.formats.torch.storages import (
    StoredTensor,
    described,
    place_of,
    unreadable,
    untyped,
    view_of,
)
from ckpt.formats.torch.unpickle import Global, Record
from ckpt.storage.reading.plan import c_strides

MAKERS = {
    f"numpy.{core}.{function}"
    for core in ("core", "_core")
    for function in ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
} | {"numpy.ma.core._mareconstruct"}
_PLAIN_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU]\d{1,8}")


def numpy_value(record: Record, plain: Callable[[Any], Any]) -> Any:
    """`plain` gives the value of anything else in the pickle."""
    shape: Any
    axes: list[Any] = []
    if record.name.endswith("scalar"):
        (kind, data), shape, is_fortran = record.args, (), False
    elif record.name.endswith("_frombuffer"):
        data, kind, shape, order, *axes = record.args
        is_fortran = order == "F"
    elif len(record.state) in (4, 5) and type(record.state[-3]) is Record:
        shape, kind, is_fortran, data = record.state[-4:]
    else:
        return unreadable("it is of a subclass of NumPy's arrays that pickles in its own way")
    shape, code = described("uint8", shape).shape, kind.args[0]
    if code in ("O4", "O8"):
        return plain(data) if record.name.endswith("scalar") else _nested(plain(data), shape)
    if (dtype := _dtype_of(code)) is None:
        return unreadable("it is a NumPy value of a dtype that ckpt cannot read", shape=shape)
    if not dtype.itemsize:
        return np.array(b"", object)  # only a scalar can be so short
    is_big = kind.state[1] == ">"
    if (span := span_of(data)) and not any(axes) and not described(dtype.name, shape).unreadable:
        return _in_file(span, dtype, shape, is_fortran, is_big)
    if type(data := plain(data)) is str:  # from Python 2
        data = data.encode("utf-8", "surrogateescape")
    if dtype.kind == "U":
        data.decode("utf-32-be" if is_big else "utf-32-le")  # NumPy does not check
    array = np.frombuffer(data, dtype.newbyteorder(">") if is_big else dtype)
    array = array.reshape(shape, order="F" if is_fortran else "C")
    return array.transpose(*axes) if any(axes) else array


def _in_file(
    span: Span, dtype: np.dtype[Any], shape: Shape, is_fortran: bool, is_big: bool
) -> StoredTensor:
    if not span.may_hold(size := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"the {span.size} bytes at offset {span.offset} are no array of {shape}")
    strides = c_strides(shape[::-1])[::-1] if is_fortran else c_strides(shape)
    # Its key is that of no storage, as it is none of PyTorch's.
    storage = untyped("", size, place_of([span], size, is_big))
    return view_of(storage, 0, shape, strides, dtype=dtype.name)


def _nested(items: list[Any], shape: Shape) -> Any:
    """An array of objects as lists, or as its one object if it has no axes."""
    if type(items) is not list or len(items) != math.prod(shape):
        raise ValueError(f"an array of objects does not fill its shape {shape}")
    for size in shape[:0:-1] if items else ():
        items = [items[at : at + size] for at in range(0, len(items), size)]
    return items if shape else items[0]


def _dtype_of(code: Any) -> np.dtype[Any] | None:
    if type(code) is Global:  # such as ml_dtypes.bfloat16
        known = BY_NAME.get(code.name.removeprefix("ml_dtypes."))
        return known.dtype if known and known.is_numeric else None
    return np.dtype(code) if _PLAIN_CODE.fullmatch(code) else None
