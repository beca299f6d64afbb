"""Whatever a user hands over as a tensor: its adapter, and its values for a writer.

Variables live in a higher layer, which adds their adapter. Their `__ckpt_value__()` gives a `Value`
that is a snapshot, which later updates leave as it is.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ckpt.core.dtypes import Variant
from ckpt.core.geometry import Box, whole
from ckpt.core.source import TensorInfo
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.adapter import Adapter
from ckpt.frameworks.jax import JaxAdapter
from ckpt.frameworks.numpy import NumPyAdapter, from_objects
from ckpt.frameworks.tensor import Tensor, Value, info_of
from ckpt.frameworks.tensorflow import KerasAdapter, LearnedAdapter, TensorFlowAdapter
from ckpt.frameworks.torch import TorchAdapter


@lru_cache(maxsize=256)
def adapter_for(kind: type) -> Adapter | None:
    return next((adapter for adapter in ADAPTERS if adapter.accepts(kind)), None)


def adapter_of(variable: object) -> Adapter:
    kind: type = type(variable)
    adapter = adapter_for(kind)
    assert adapter is not None
    return adapter


_NUMPY = NumPyAdapter()
ADAPTERS: list[Adapter] = [
    _NUMPY,
    TorchAdapter(),
    JaxAdapter(),
    TensorFlowAdapter(),
    KerasAdapter(adapter_for),
    LearnedAdapter(),
]


def as_value(key: str, leaf: Any) -> Value:
    """Check a leaf and give it its form. Numeric data is not copied."""
    try:
        return _as_value(leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        if hasattr(leaf, "__ckpt_value__"):
            raise
        raise InvalidArgumentError(f"cannot save {key!r}: {error}") from error


def local_values(key: str, leaf: Any) -> tuple[TensorInfo, dict[Box, Value]]:
    """For a save by many: the whole tensor's dtype and shape, and the slices that are here."""
    kind: type = type(leaf)
    # A variable is all here, and is read as one snapshot.
    adapter = None if hasattr(leaf, "__ckpt_value__") else adapter_for(kind)
    try:
        if adapter and (slices := adapter.slices(leaf)) is not None:
            info = TensorInfo(*adapter.describe(leaf))
            if not info.size:
                return info, {whole(info.shape): np.empty(info.shape, info.dtype.dtype)}
            return info, {box: adapter.read(data) for data, box in slices}
    except TypeError as error:
        raise InvalidArgumentError(f"cannot save {key!r}: {error}") from error
    info = info_of(value := as_value(key, leaf))
    return TensorInfo(info.dtype, info.shape), {whole(info.shape): value}


def _as_value(leaf: Any) -> Value:
    kind: type = type(leaf)
    if adapter := adapter_for(kind):
        return adapter.read(leaf)
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, bytes | bytearray | str | Variant):
        boxed = np.empty((), object)
        boxed[()] = leaf
        return from_objects(boxed)
    if isinstance(leaf, int) and not -(1 << 63) <= leaf < 1 << 63:
        return _as_value(str(leaf))  # random generators hold such; `load_tree` parses it back
    if isinstance(leaf, list | tuple):  # NumPy's own string dtypes would drop trailing NULs
        objects = np.array(leaf, object)
        if any(isinstance(item, bytes | str) for item in objects.flat):
            return from_objects(objects)
    elif not isinstance(leaf, int | float | complex) and not hasattr(leaf, "__array__"):
        raise TypeError(
            f"a value of type {kind.__name__} is not an array, number or string; "
            "give it state_dict() and load_state_dict(), or see ckpt.register_type"
        )
    return _NUMPY.read(np.asarray(leaf))
