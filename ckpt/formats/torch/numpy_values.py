"""NumPy's arrays and scalars, from the records of a pickle.

_reconstruct(...), then the state (version, shape, dtype, is Fortran, data)
_frombuffer(data, dtype, shape, order, perhaps axes), from protocol 5 on
scalar(dtype, data)
dtype(code, ...), then the state (version, byte order, ...)
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ckpt.core.dtypes import BY_NAME
from ckpt.formats.torch.storages import described, unreadable
from ckpt.formats.torch.unpickle import Global, Record

MAKERS = {
    f"numpy.{core}.{function}"
    for core in ("core", "_core")
    for function in ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
}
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
    else:
        shape, kind, is_fortran, data = record.state[-4:]
    shape, code, data = described("uint8", shape).shape, kind.args[0], plain(data)
    if code in ("O4", "O8"):
        return data
    if (dtype := _dtype_of(code)) is None:
        return unreadable("it is a NumPy value of a dtype that ckpt cannot read", shape=shape)
    if not dtype.itemsize:
        return np.array(b"", object)  # only a scalar can be so short
    if kind.state[1] == ">":
        dtype = dtype.newbyteorder(">")
    if type(data) is str:  # from Python 2
        data = data.encode("utf-8", "surrogateescape")
    if dtype.kind == "U":
        data.decode("utf-32-be" if kind.state[1] == ">" else "utf-32-le")  # NumPy does not check
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
    return array.transpose(*axes) if any(axes) else array


def _dtype_of(code: Any) -> np.dtype[Any] | None:
    if type(code) is Global:  # such as ml_dtypes.bfloat16
        known = BY_NAME.get(code.name.removeprefix("ml_dtypes."))
        return known.dtype if known and known.is_numeric else None
    return np.dtype(code) if _PLAIN_CODE.fullmatch(code) else None
