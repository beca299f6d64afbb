"""What indexing a `Variable` gives: a copy of the values, which can `assign` to their place."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from ckpt.errors import InvalidArgumentError

Assign = Callable[[Any], Any]


def indexed(picked: Any, assign: Assign) -> Any:
    """`picked` is what NumPy's indexing gave: an array, a scalar, or an element such as bytes."""
    if isinstance(picked, np.ndarray):
        # A view of one row would hold the whole snapshot, and cost the next update a copy.
        copy = picked.copy().view(IndexedArray)
        copy._assign, copy._is_indexed = assign, True
        return copy
    with suppress(TypeError, AttributeError):  # NumPy's booleans cannot be subclassed
        scalar = _with_assign(picked.__class__)(picked)
        scalar.assign = assign
        return scalar
    return picked


class IndexedArray(np.ndarray[Any, Any]):
    """A copy that warns when written to, as in `v[0][1] = 5`. Its results are plain arrays."""

    _assign: Assign | None = None
    _is_indexed = False

    def assign(self, value: Any) -> Any:
        """Write `value` to the place in the variable that these values came from."""
        if self._assign is None:
            raise InvalidArgumentError("assign needs one index on the variable, as in v[0, 1]")
        return self._assign(value)

    def __array_finalize__(self, origin: Any) -> None:
        if getattr(origin, "_is_indexed", False):
            self._is_indexed = np.may_share_memory(self, origin)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        plain = {name: _plain(value) for name, value in options.items()}
        return getattr(ufunc, method)(*_plain(inputs), **plain)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._warn()
        super().__setitem__(index, value)

    def fill(self, value: Any) -> None:
        self._warn()
        super().fill(value)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()

    def _warn(self) -> None:
        if self._is_indexed:
            warnings.warn(
                "this writes into a copy, and the variable stays as it is; use v[i, j].assign(x), "
                "or take .copy() first if a copy is meant",
                RuntimeWarning,
                stacklevel=3,
            )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return np.asarray(value) if isinstance(value, IndexedArray) else value


@cache
def _with_assign(kind: type) -> type:
    if not issubclass(kind, np.generic):
        raise TypeError
    return type(kind.__name__, (kind,), {"__reduce__": lambda self: (kind, (self.item(),))})
