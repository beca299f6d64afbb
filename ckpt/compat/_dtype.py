"""The part of `tf.DType` that weight-loading scripts use."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckpt.core.dtypes import DType, as_dtype
from ckpt.errors import InvalidArgumentError
from ckpt.tensorflow.dtype_codes import CODES


class TensorFlowDType:
    """Equals the TensorFlow dtype, the NumPy dtype, the name and the enum value of its type."""

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self.name = dtype.name
        self.size = dtype.itemsize
        self.as_datatype_enum = CODES.get(dtype.name, 0)  # DT_INVALID, if TensorFlow lacks it
        self.is_bool = dtype.kind == "bool"
        self.is_complex = dtype.kind == "complex"
        self.is_floating = dtype.kind == "float"
        self.is_integer = dtype.kind == "int"
        self.is_quantized = dtype.kind == "quantized"
        self.is_unsigned = dtype.name.startswith("uint")

    @property
    def base_dtype(self) -> TensorFlowDType:
        return self

    @property
    def as_numpy_dtype(self) -> Any:
        if self.is_quantized:
            return np.dtype([(self.name, self._dtype.dtype)])
        return self._dtype.dtype.type if self.size else object

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: {self.name!r}>"

    def __hash__(self) -> int:
        return self.as_datatype_enum

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return other == self.as_datatype_enum
        try:
            return as_dtype(other) is self._dtype
        except InvalidArgumentError:
            return False
