"""The element types of a checkpoint, named without importing ml_dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from ckpt.caching import cached_property
from ckpt.errors import InvalidArgumentError

Array = npt.NDArray[Any]
Kind = Literal["bool", "int", "quantized", "float", "complex", "string", "variant", "unknown"]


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
    def is_numeric(self) -> bool:
        """Whether the values are numbers or booleans, and not strings, variants or unknown."""
        return self.itemsize > 0

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the values. Under this name `np.dtype(...)` finds it too."""
        if not self.is_numeric:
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
        return unknown_dtype if self.kind == "unknown" else as_dtype, (self.name,)


_FLOAT8 = ["e5m2", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz", "e8m0fnu"]

#: Every type that ckpt can read. Each format has its own table of codes for those that it holds.
BY_NAME = {
    dtype.name: dtype
    for dtype in [
        DType("bool", "bool", 1),
        *(DType(f"int{bits}", "int", max(1, bits // 8)) for bits in (2, 4, 8, 16, 32, 64)),
        *(DType(f"uint{bits}", "int", max(1, bits // 8)) for bits in (2, 4, 8, 16, 32, 64)),
        *(DType(f"qint{bits}", "quantized", bits // 8) for bits in (8, 16, 32)),
        *(DType(f"quint{bits}", "quantized", bits // 8) for bits in (8, 16)),
        DType("float4_e2m1fn", "float", 1),
        *(DType(f"float6_{layout}", "float", 1) for layout in ("e2m3fn", "e3m2fn")),
        *(DType(f"float8_{layout}", "float", 1) for layout in _FLOAT8),
        DType("bfloat16", "float", 2),
        *(DType(f"float{bits}", "float", bits // 8) for bits in (16, 32, 64)),
        *(DType(f"complex{bits}", "complex", bits // 8) for bits in (64, 128)),
        DType("string", "string", 0),
        DType("variant", "variant", 0),
    ]
}
STRING, VARIANT = BY_NAME["string"], BY_NAME["variant"]


def unknown_dtype(name: str) -> DType:
    """A type that ckpt cannot read, under the name that its format has for it."""
    return DType(name, "unknown", 0)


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


def object_array(items: Sequence[object], shape: tuple[int, ...]) -> Array:
    array = np.empty(shape, object)
    array.reshape(-1)[:] = items
    return array
