"""Handing an array to another library through DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

from ckpt.core.dtypes import Array

CPU = (1, 0)

#     DLTensor:  void* data | i32 device type | i32 device | i32 rank | u8 type code | u8 bits | ...
_TYPE_CODE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 12
_BFLOAT = 4
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(snapshot: Array, copy: bool | None, **options: Any) -> Any:
    """A capsule with a copy, unless `copy` is False.

    PyTorch ignores DLPack's read-only flag, and a write to a snapshot would reach all who hold it.
    """
    if copy is False:
        return snapshot.__dlpack__(**options)
    if options.get("dl_device") not in (None, CPU):
        raise BufferError("a variable is on the CPU")
    if snapshot.dtype.name != "bfloat16":
        return snapshot.copy().__dlpack__()
    capsule = snapshot.copy().view("u2").__dlpack__()  # NumPy exports only its own dtypes
    tensor = _pointer_in(capsule, b"dltensor")
    ctypes.c_uint8.from_address(tensor + _TYPE_CODE_OFFSET).value = _BFLOAT
    return capsule
