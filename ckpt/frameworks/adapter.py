"""`Adapter`: all that ckpt needs to know of a framework's tensors.

A new framework is one file beside this one, and one entry in `values.ADAPTERS`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Box, Shape, index_of, region_of
from ckpt.frameworks.tensor import Value


class LocalSlice(NamedTuple):
    """A box of a tensor that this process holds."""

    #: The framework's own object for it, which `read` and `sink` take.
    data: Any
    box: Box


class Sink:
    """Where a restore writes one slice in place."""

    __slots__ = ("identity", "memory")

    def __init__(self, identity: Hashable, memory: Array | None) -> None:
        #: Equal for slices that are one and the same, such as tied weights.
        self.identity = identity
        #: Where NumPy can reach the slice, a reader may fill this directly, without `write`.
        self.memory = memory

    def begin(self) -> None:
        """Called before the first write of either kind."""

    def write(self, start: Shape, values: Array) -> None:
        """`values` have the slice's dtype, and `start` counts from the slice's own start."""
        assert self.memory is not None
        is_whole = values.shape == self.memory.shape
        self.memory[... if is_whole else index_of(region_of(Box(start, values.shape)))] = values


class Adapter(ABC):
    """An adapter has no state. Refusals are TypeErrors, to which the caller adds the leaf's name.

    A leaf is restored through `sink` if it can be written in place, and else through `rebuild`.
    """

    #: Whether `rebuild` gives a new object, which must then take the leaf's place.
    immutable = False
    #: Noted with each leaf, so that `native` can give it back. None for what is loaded as NumPy's.
    name: str | None = None
    #: Whether a process may restore its own slices without the others.
    restores_alone = False

    @abstractmethod
    def accepts(self, kind: type) -> bool:
        """Asked once for each type of leaf. It must not import the framework."""

    @abstractmethod
    def describe(self, leaf: Any) -> tuple[DType, Shape]:
        """The dtype and shape of the whole tensor, wherever its slices are."""

    def slices(self, leaf: Any) -> Sequence[LocalSlice] | None:
        """The slices that this process holds, which may be none. None if the leaf is one array."""
        return None

    def slice_of(self, leaf: Any) -> tuple[Shape, Box] | None:
        """For a leaf that may also be restored from a larger tensor: its shape, and the box."""
        return None

    @abstractmethod
    def read(self, data: Any) -> Value:
        """The values of a slice or of a whole leaf, without a copy if that can be done."""

    def sink(self, data: Any) -> Sink | None:
        return None

    def rebuild(self, leaf: Any, arrays: Sequence[Array]) -> Any:
        """The leaf with new values: an array for each of its slices, which it may keep."""
        raise NotImplementedError

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """The memory for one of the arrays that `rebuild` and `new_like` take."""
        return np.empty(shape, dtype.dtype)

    def new_like(self, leaf: Any, arrays: Sequence[Array]) -> Any:
        """As `rebuild`, but the leaf stays as it is, and may be one without values."""
        if self.immutable:
            return self.rebuild(leaf, arrays)
        return arrays[0]

    def describe_like(self, leaf: Any) -> tuple[DType, Shape]:
        """`describe` for `new_like`."""
        return self.describe(leaf)

    def native(self, array: Array) -> Any:
        """A loaded array as a leaf of this framework, which is imported for it."""
        return array


def refuse_broadcast(shape: Shape, strides: Shape) -> None:
    if 0 not in strides or 0 in shape:
        return
    if any(size > 1 and not step for size, step in zip(shape, strides, strict=True)):
        raise TypeError("it is broadcast, so its elements share memory; pass a contiguous copy")
