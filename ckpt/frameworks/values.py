"""Whatever a user hands over as a tensor: its adapter, and its values for a writer.

Variables live in a higher layer, which adds their adapter. Their `__ckpt_value__()` gives a `Value`
that is a snapshot, which later updates leave as it is.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ckpt.core.dtypes import Variant
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.adapter import Adapter
from ckpt.frameworks.numpy import NumPyAdapter, from_objects
from ckpt.frameworks.tensor import SlicedTensor, Tensor
from ckpt.frameworks.tensor import Value as Value
from ckpt.frameworks.tensor import info_of as info_of
from ckpt.frameworks.torch import TorchAdapter
from ckpt.frameworks.torch import array_as_torch as array_as_torch

Parts = SlicedTensor

_NUMPY = NumPyAdapter()
ADAPTERS: list[Adapter] = [_NUMPY, TorchAdapter()]


@lru_cache(maxsize=256)
def adapter_for(kind: type) -> Adapter | None:
    return next((adapter for adapter in ADAPTERS if adapter.accepts(kind)), None)


def as_value(key: str, leaf: Any) -> Value:
    """Check a leaf and give it its form. Numeric data is not copied."""
    try:
        return _as_value(leaf)
    except (TypeError, ValueError, RuntimeError) as error:
        if hasattr(leaf, "__ckpt_value__"):
            raise
        raise InvalidArgumentError(f"cannot save {key!r}: {error}") from error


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
        raise TypeError(f"a value of type {kind.__name__} is not an array, number or string")
    return _NUMPY.read(np.asarray(leaf))
