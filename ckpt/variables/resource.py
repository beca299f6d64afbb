"""The storage behind a variable: one array, copied on write only while a snapshot is held."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, DType
from ckpt.core.geometry import Shape
from ckpt.errors import InvalidArgumentError
from ckpt.variables import kernels
from ckpt.variables.kernels import Rows, Rule
from ckpt.variables.operands import Operand


class _Lease:
    """Lends an array's memory read-only. It lives as long as any view of that memory."""

    __slots__ = ("__array_interface__", "__weakref__", "array")

    def __init__(self, array: Array, interface: dict[str, object]) -> None:
        self.array, self.__array_interface__ = array, interface


def _read_only_interface(array: Array) -> dict[str, object]:
    # It cannot spell ml_dtypes' types, so numbers cross it as raw bytes.
    return {
        "version": 3,
        "shape": array.shape,
        "typestr": "|O" if array.dtype == object else f"|V{array.itemsize}",
        "data": (array.__array_interface__["data"][0], True),
    }


class Resource:
    """Each method is atomic, and makes all its checks before it changes anything."""

    def __init__(self, value: Operand, label: str) -> None:
        self.dtype = value.dtype
        self.label = label
        self._lock = threading.RLock()
        self.adopt(np.array(value.array, order="C"))

    @property
    def shape(self) -> Shape:
        return self._array.shape

    def adopt(self, array: Array) -> None:
        """Take over a contiguous array of this dtype, which nobody else holds."""
        with self._lock:
            self._array = array
            self._lease: weakref.ref[_Lease] | None = None
            self._interface: dict[str, object] | None = None

    def snapshot(self, dtype: DType | None = None) -> Array:
        self._require_dtype(dtype)
        with self._lock:
            if (lease := self._lent()) is None:
                self._interface = self._interface or _read_only_interface(self._array)
                lease = _Lease(self._array, self._interface)
                self._lease = weakref.ref(lease)
            return np.asarray(lease).view(self._array.dtype)

    def assign(self, value: Operand, same_shape: bool) -> None:
        with self._checked(value.dtype):
            if same_shape:
                _require_shape("the value", value.array, self.shape)
            if self._lent() or value.array.shape != self.shape:
                self.adopt(np.array(value.array, order="C"))
            else:
                self._array[...] = value.array

    def assign_at(self, index: Any, value: Operand) -> None:
        """`index` is NumPy's, and the value is broadcast to the place that it names."""
        with self._checked(value.dtype):
            try:
                place = np.broadcast_to(np.empty((), bool), self.shape)[index]
                values = np.broadcast_to(value.array, np.shape(place))
            except (IndexError, ValueError) as error:
                raise InvalidArgumentError(f"cannot assign at {index!r}: {error}") from None
            self._own()[index] = values if values.ndim else values[()]

    def accumulate(self, ufunc: np.ufunc, value: Operand) -> None:
        with self._checked(value.dtype):
            kernels.ADD.check(value.dtype)
            _require_shape("the value", value.array, self.shape)
            out = np.empty_like(self._array) if self._lent() else self._array
            with np.errstate(all="ignore"):
                ufunc(self._array, value.array, out=out)
            if out is not self._array:
                self.adopt(out)

    def gather(self, indices: Array, dtype: DType | None = None, batch_dims: int = 0) -> Array:
        with self._checked(dtype):
            return kernels.take(self._array, kernels.rows_by_index(indices, self.shape, batch_dims))

    def gather_nd(self, indices: Array, dtype: DType | None = None) -> Array:
        with self._checked(dtype):
            return kernels.take(self._array, kernels.rows_by_coordinates(indices, self.shape))

    def scatter(self, rule: Rule, indices: Array, updates: Operand) -> None:
        with self._checked(updates.dtype):
            rule.check(updates.dtype)
            rows, values = kernels.rows_by_index(indices, self.shape), updates.array
            if values.ndim:
                _require_shape("updates", values, rows.shape_in(self.shape))
            if rule is kernels.DIV and not values.all():
                raise InvalidArgumentError("cannot divide by the zero in updates")
            self._write(rule, rows, np.broadcast_to(values, rows.shape_in(self.shape)))

    def scatter_nd(self, rule: Rule, indices: Array, updates: Operand, skip_bad: bool) -> None:
        with self._checked(updates.dtype):
            rule.check(updates.dtype)
            if indices.ndim == 1:  # several rows, as TensorFlow checks it; to a gather, one point
                indices = indices[:, None]
            bad, values = kernels.outside(indices, self.shape), updates.array
            if not (depth := indices.shape[-1]):
                raise InvalidArgumentError("each index needs at least one coordinate")
            _require_shape("updates", values, bad.shape + self.shape[depth:])
            if skip_bad:
                indices, values = indices[~bad], values[~bad]
            self._write(rule, kernels.rows_by_coordinates(indices, self.shape), values)

    def _write(self, rule: Rule, rows: Rows, updates: Array) -> None:
        if not updates.size:
            return
        updates = updates.reshape(-1, *self.shape[rows.depth :])
        with np.errstate(all="ignore"):
            positions, values = kernels.combined(
                rows.table(self._array), rows.positions.reshape(-1), updates, rule
            )
        rows.table(self._own())[positions] = values

    def _own(self) -> Array:
        """The array, to write to: a new copy if a snapshot of it is held."""
        if self._lent():
            self.adopt(self._array.copy())
        return self._array

    def _lent(self) -> _Lease | None:
        return self._lease() if self._lease else None

    def _require_dtype(self, dtype: DType | None) -> None:
        if dtype is not None and dtype != self.dtype:
            raise InvalidArgumentError(
                f"{self.label} holds {self.dtype}, not {dtype}; ops do not cast"
            )

    @contextmanager
    def _checked(self, dtype: DType | None) -> Iterator[None]:
        """Hold the lock, and name the variable in any refusal."""
        self._require_dtype(dtype)
        with self._lock:
            try:
                yield
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{self.label}: {error}") from None


def update_together(
    resources: Sequence[Resource], plan: Callable[[], Callable[[Sequence[Array]], None]]
) -> None:
    """Change several variables as one. `plan` makes the checks, and gives what does the writing."""
    with ExitStack() as held:
        for resource in sorted(resources, key=id):  # one order for all, or two could deadlock
            held.enter_context(resource._lock)
        write = plan()
        write([resource._own() for resource in resources])


def _require_shape(what: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise InvalidArgumentError(f"{what} must have shape {shape}, not {array.shape}")
