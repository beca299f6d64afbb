"""The element types of a checkpoint, named without importing ml_dtypes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from ckpt.errors import InvalidArgumentError

Array = npt.NDArray[Any]
Kind = Literal["bool", "int", "quantized", "float", "complex", "string", "variant"]


@dataclass(frozen=True)
class Variant:
    """One element of a variant tensor, such as a `tf.data` iterator: bytes that ckpt only keeps."""

    data: bytes


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A stored element type. It equals its name, and the NumPy dtype that its values have."""

    name: str
    kind: Kind
    #: Bytes an element, or 0 where elements differ in size. Sub-byte types take a whole byte.
    itemsize: int

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the values. Under this name `np.dtype(...)` finds it too."""
        if not self.itemsize:
            return np.dtype(object)
        name = self.name.removeprefix("q")
        if not hasattr(np, name.replace("bool", "bool_")):
            import_module("ml_dtypes")  # teaches NumPy the name; slow, so only when needed
        return np.dtype(name)

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, DType | str):
            return self.name == str(other)
        try:
            return other is not None and bool(self.dtype == np.dtype(other))
        except (TypeError, ValueError):
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


#: By TensorFlow's enum value. Its 20 is a resource handle, which cannot be saved.
BY_CODE = {
    1: DType("float32", "float", 4),
    2: DType("float64", "float", 8),
    3: DType("int32", "int", 4),
    4: DType("uint8", "int", 1),
    5: DType("int16", "int", 2),
    6: DType("int8", "int", 1),
    7: DType("string", "string", 0),
    8: DType("complex64", "complex", 8),
    9: DType("int64", "int", 8),
    10: DType("bool", "bool", 1),
    11: DType("qint8", "quantized", 1),
    12: DType("quint8", "quantized", 1),
    13: DType("qint32", "quantized", 4),
    14: DType("bfloat16", "float", 2),
    15: DType("qint16", "quantized", 2),
    16: DType("quint16", "quantized", 2),
    17: DType("uint16", "int", 2),
    18: DType("complex128", "complex", 16),
    19: DType("float16", "float", 2),
    21: DType("variant", "variant", 0),
    22: DType("uint32", "int", 4),
    23: DType("uint64", "int", 8),
    24: DType("float8_e5m2", "float", 1),
    25: DType("float8_e4m3fn", "float", 1),
    26: DType("float8_e4m3fnuz", "float", 1),
    27: DType("float8_e4m3b11fnuz", "float", 1),
    28: DType("float8_e5m2fnuz", "float", 1),
    29: DType("int4", "int", 1),
    30: DType("uint4", "int", 1),
    31: DType("int2", "int", 1),
    32: DType("uint2", "int", 1),
    33: DType("float4_e2m1fn", "float", 1),
}
BY_NAME = {dtype.name: dtype for dtype in BY_CODE.values()}
CODES = {dtype.name: code for code, dtype in BY_CODE.items()}
STRING, VARIANT = BY_NAME["string"], BY_NAME["variant"]

#: TensorFlow reads a sliced tensor of any other type only one stored slice at a time.
TENSORFLOW_JOINS = frozenset(BY_CODE[code] for code in (*range(1, 7), *range(8, 15), 18, 29, 30))


def as_dtype(spec: Any) -> DType:
    """The type meant by a name, or by a dtype of NumPy, TensorFlow or PyTorch."""
    if isinstance(spec, DType):
        return spec
    name = str(getattr(spec, "name", spec)).removeprefix("torch.")
    if name in BY_NAME:
        return BY_NAME[name]
    try:
        found = None if spec is None else from_numpy(np.dtype(spec))
    except (TypeError, ValueError):
        found = None
    if found is None:
        raise InvalidArgumentError(f"{spec!r} is not one of the dtypes: {', '.join(BY_NAME)}")
    return found


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """The type that stores a NumPy dtype of either byte order, if there is one."""
    if dtype.kind in "OSUT":
        return STRING
    if dtype.names:  # TensorFlow's quantized types are records of one field, named for the type
        found = BY_NAME.get(dtype.names[0])
        return found if found and found.kind == "quantized" and len(dtype.names) == 1 else None
    return BY_NAME.get(dtype.name)


def bytes_of(array: Array) -> memoryview:
    """The elements in C order. A contiguous array is not copied, so writes reach it."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
