"""TensorFlow's resource-variable and checkpoint ops, with the arguments of `tf.raw_ops`.

Every op is atomic: it checks its arguments first, and changes nothing if it raises. Values are
NumPy arrays. `name`, `debug_name`, `allowed_devices`, `use_locking` and `validate_indices` are
accepted for TensorFlow's sake, and have no effect.

Handles with the same `container` and `shared_name` reach one variable, which lives until it is
destroyed. `shared_name=ANONYMOUS_NAME` makes one that is freed with its handle. A sparse optimizer
op updates a row twice if it is named twice.

Values and error classes are those of TensorFlow 2.22, eager on a CPU, apart from these cases:

- Where TensorFlow aborts the process, writes out of bounds, or keeps part of a faulty update, ckpt
  raises `InvalidArgumentError`. That covers indices out of range, wrong shapes and dtypes, and
  empty keys. The lowest integer divided by -1 wraps around.
- ckpt also refuses slices that overlap, one variable given for two arguments, a scatter on a
  scalar, `scatter_nd` arithmetic on bools, and a gather whose indices leave their batch.
- `scatter_nd` applies all the indices of a flat list, where TensorFlow applies the first.
- Python's numbers and lists take the variable's dtype, or without one float64 or int64.
- An anonymous variable raises until it is assigned, as a named one does. An optimizer op on an
  unassigned variable raises `NotFoundError`.
- A data file that is missing or too short is `DataLossError`.
- More works: gathers and overwriting scatters on float8 and int4, reads across the slices of any
  dtype, saves under missing folders, and `restore_v2` on whatever `ckpt.open` takes.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, as_dtype
from ckpt.errors import FailedPreconditionError, InvalidArgumentError
from ckpt.variables import apply_ops, handles, kernels, sparse_apply_ops
from ckpt.variables.apply_ops import *  # noqa: F403
from ckpt.variables.checkpoint_ops import merge_v2_checkpoints, restore_v2, save_v2
from ckpt.variables.handles import ANONYMOUS_NAME, Handle, lookup, operand_for
from ckpt.variables.kernels import Rule
from ckpt.variables.operands import Operand, as_flag, as_indices, as_operand, strided_index
from ckpt.variables.sparse_apply_ops import *  # noqa: F403

__all__ = [
    "ANONYMOUS_NAME",
    "assign_add_variable_op",
    "assign_sub_variable_op",
    "assign_variable_op",
    "destroy_resource_op",
    "merge_v2_checkpoints",
    "read_variable_op",
    "resource_gather",
    "resource_gather_nd",
    "resource_scatter_add",
    "resource_scatter_div",
    "resource_scatter_max",
    "resource_scatter_min",
    "resource_scatter_mul",
    "resource_scatter_nd_add",
    "resource_scatter_nd_max",
    "resource_scatter_nd_min",
    "resource_scatter_nd_sub",
    "resource_scatter_nd_update",
    "resource_scatter_sub",
    "resource_scatter_update",
    "resource_strided_slice_assign",
    "restore_v2",
    "save_v2",
    "var_handle_op",
    "var_is_initialized_op",
    "variable_shape",
]
__all__ += apply_ops.__all__
__all__ += sparse_apply_ops.__all__


def var_handle_op(
    dtype: Any,
    shape: Any,
    container: str = "",
    shared_name: str = "",
    debug_name: str = "",
    allowed_devices: Sequence[str] = (),
    name: str | None = None,
) -> Handle:
    """A handle, which creates nothing. Those with equal names reach one variable.

    The empty `shared_name` is a name like any other. `ANONYMOUS_NAME` gives a variable of its own.
    """
    if not isinstance(container, str | bytes) or not isinstance(shared_name, str | bytes):
        raise InvalidArgumentError(f"names must be strings, not {container!r} and {shared_name!r}")
    _check_shape(shape)
    return handles.new_handle(as_dtype(dtype), os.fsdecode(container), os.fsdecode(shared_name))


def read_variable_op(resource: Handle, dtype: Any, name: str | None = None) -> Array:
    """A read-only snapshot, which costs no copy."""
    wanted = as_dtype(dtype)
    return lookup(resource, FailedPreconditionError).snapshot(wanted)


def assign_variable_op(
    resource: Handle, value: Any, validate_shape: bool = False, name: str | None = None
) -> None:
    """Create or overwrite. The dtype stays that of the first value; the shape may change."""
    same_shape = as_flag("validate_shape", validate_shape)
    handles.assign(resource, operand_for(resource, value), same_shape)


def assign_add_variable_op(resource: Handle, value: Any, name: str | None = None) -> None:
    delta = _operand(kernels.ADD, resource, value)
    lookup(resource).accumulate(np.add, delta)


def assign_sub_variable_op(resource: Handle, value: Any, name: str | None = None) -> None:
    delta = _operand(kernels.SUB, resource, value)
    lookup(resource).accumulate(np.subtract, delta)


def var_is_initialized_op(resource: Handle, name: str | None = None) -> bool:
    return handles.find(resource) is not None


def variable_shape(input: Handle, out_type: Any = np.int32, name: str | None = None) -> Array:
    if (dtype := as_dtype(out_type)).name not in ("int32", "int64"):
        raise InvalidArgumentError(f"out_type must be int32 or int64, not {dtype}")
    return as_operand(list(lookup(input).shape), dtype).array


def destroy_resource_op(
    resource: Handle, ignore_lookup_error: bool = True, name: str | None = None
) -> None:
    """Free a named variable. An anonymous one is freed with its handle instead."""
    handles.destroy(resource, as_flag("ignore_lookup_error", ignore_lookup_error))


def resource_gather(
    resource: Handle,
    indices: Any,
    dtype: Any,
    batch_dims: int = 0,
    validate_indices: bool = True,
    name: str | None = None,
) -> Array:
    """The rows at `indices`. With `batch_dims`, each batch of indices picks within its own."""
    if not isinstance(batch_dims, int | np.integer) or batch_dims < 0:
        raise InvalidArgumentError(f"batch_dims must be an integer from 0, not {batch_dims!r}")
    positions, wanted = as_indices(indices), as_dtype(dtype)
    return lookup(resource).gather(positions, wanted, int(batch_dims))


def resource_gather_nd(
    resource: Handle, indices: Any, dtype: Any, name: str | None = None
) -> Array:
    """The values at the coordinates along the last axis of `indices`."""
    positions, wanted = as_indices(indices), as_dtype(dtype)
    return lookup(resource).gather_nd(positions, wanted)


def resource_scatter_update(
    resource: Handle, indices: Any, updates: Any, name: str | None = None
) -> None:
    """Write rows, or one scalar. In every scatter, duplicate indices all apply, in order."""
    _scatter(kernels.UPDATE, resource, indices, updates)


def resource_scatter_add(
    resource: Handle, indices: Any, updates: Any, name: str | None = None
) -> None:
    _scatter(kernels.ADD, resource, indices, updates)


def resource_scatter_sub(
    resource: Handle, indices: Any, updates: Any, name: str | None = None
) -> None:
    _scatter(kernels.SUB, resource, indices, updates)


def resource_scatter_mul(
    resource: Handle, indices: Any, updates: Any, name: str | None = None
) -> None:
    _scatter(kernels.MUL, resource, indices, updates)


def resource_scatter_div(
    resource: Handle, indices: Any, updates: Any, name: str | None = None
) -> None:
    """Integers round toward zero. A zero in `updates` is refused, for floats too."""
    _scatter(kernels.DIV, resource, indices, updates)


def resource_scatter_min(
    resource: Handle, indices: Any, updates: Any, name: str | None = None
) -> None:
    """Keeps a NaN in the variable, and ignores one in `updates`. So do the other min and max."""
    _scatter(kernels.MIN, resource, indices, updates)


def resource_scatter_max(
    resource: Handle, indices: Any, updates: Any, name: str | None = None
) -> None:
    _scatter(kernels.MAX, resource, indices, updates)


def resource_scatter_nd_update(
    ref: Handle,
    indices: Any,
    updates: Any,
    use_locking: bool = True,
    bad_indices_policy: str = "",
    name: str | None = None,
) -> None:
    """Write at coordinates. `bad_indices_policy="IGNORE"` passes over those that miss."""
    _scatter_nd(kernels.UPDATE, ref, indices, updates, bad_indices_policy)


def resource_scatter_nd_add(
    ref: Handle,
    indices: Any,
    updates: Any,
    use_locking: bool = True,
    bad_indices_policy: str = "",
    name: str | None = None,
) -> None:
    _scatter_nd(kernels.ADD, ref, indices, updates, bad_indices_policy)


def resource_scatter_nd_sub(
    ref: Handle,
    indices: Any,
    updates: Any,
    use_locking: bool = True,
    bad_indices_policy: str = "",
    name: str | None = None,
) -> None:
    _scatter_nd(kernels.SUB, ref, indices, updates, bad_indices_policy)


def resource_scatter_nd_min(
    ref: Handle,
    indices: Any,
    updates: Any,
    use_locking: bool = True,
    bad_indices_policy: str = "",
    name: str | None = None,
) -> None:
    _scatter_nd(kernels.MIN, ref, indices, updates, bad_indices_policy)


def resource_scatter_nd_max(
    ref: Handle,
    indices: Any,
    updates: Any,
    use_locking: bool = True,
    bad_indices_policy: str = "",
    name: str | None = None,
) -> None:
    _scatter_nd(kernels.MAX, ref, indices, updates, bad_indices_policy)


def resource_strided_slice_assign(
    ref: Handle,
    begin: Any,
    end: Any,
    strides: Any,
    value: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    name: str | None = None,
) -> None:
    """`ref[begin:end:strides] = value`. Bit n of each mask is about the nth item of that index."""
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    index, values = strided_index(begin, end, strides, masks), operand_for(ref, value)
    lookup(ref).assign_at(index, values)


def _operand(rule: Rule, resource: Handle, value: Any) -> Operand:
    """As in TensorFlow, a dtype that the op lacks is refused ahead of a missing variable."""
    operand = operand_for(resource, value)
    rule.check(operand.dtype)
    return operand


def _scatter(rule: Rule, resource: Handle, indices: Any, updates: Any) -> None:
    positions, values = as_indices(indices), _operand(rule, resource, updates)
    lookup(resource).scatter(rule, positions, values)


def _scatter_nd(rule: Rule, resource: Handle, indices: Any, updates: Any, policy: str) -> None:
    if policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise InvalidArgumentError(
            f"bad_indices_policy is DEFAULT, ERROR or IGNORE, not {policy!r}"
        )
    positions, values = as_indices(indices), _operand(rule, resource, updates)
    lookup(resource).scatter_nd(rule, positions, values, policy == "IGNORE")


def _check_shape(shape: Any) -> None:
    """None stands for an unknown shape, and None or -1 for an unknown size."""
    if shape is None or getattr(shape, "rank", 0) is None:
        return
    with suppress(TypeError):
        sizes = [shape] if isinstance(shape, int) else shape
        if all(size is None or operator.index(size) >= -1 for size in sizes):
            return
    raise InvalidArgumentError(f"{shape!r} is not a shape")
