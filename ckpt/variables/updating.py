"""Applying an update rule to its variables: all checks first, then all of them at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, DType, as_dtype
from ckpt.errors import InvalidArgumentError
from ckpt.threads import cores, for_each
from ckpt.variables import kernels, update_rules
from ckpt.variables.handles import lookup, operand_for
from ckpt.variables.operands import as_flag, as_indices, as_operand
from ckpt.variables.resource import Resource, update_together

UpdateRule = Callable[..., None]

#: Small enough for the CPU's cache, and large enough that threads seldom wait for the interpreter.
_CHUNK_BYTES = 1 << 20
_MOST_THREADS = 8
#: The rules that neither compare values nor take their signs.
_FOR_COMPLEX = {
    *(update_rules.gradient_descent, update_rules.momentum, update_rules.keras_momentum),
    *(update_rules.adagrad, update_rules.adadelta, update_rules.adam),
    *(update_rules.rms_prop, update_rules.centered_rms_prop),
}


def apply(rule: UpdateRule, arguments: Mapping[str, Any]) -> None:
    """Run an op, whose `arguments` have the names of the rule's. With `indices` it is sparse."""
    (*variables, _), settings = _parameters(rule)
    grad, dtype = operand_for(arguments["var"], arguments.get("grad", arguments.get("delta")))
    kernels.DESCEND.check(dtype)
    if dtype.kind == "complex" and rule not in _FOR_COMPLEX:
        raise InvalidArgumentError(f"{rule.__name__} takes real numbers, not {dtype}")
    scalars = {
        name: as_flag(name, arguments[name]) if is_flag else _scalar(name, arguments[name], dtype)
        for name, is_flag in settings.items()
        if name in arguments
    }
    indices = as_indices(arguments["indices"]) if "indices" in arguments else None
    resources = [lookup(arguments[name]) for name in variables]
    _check_ranges(rule, scalars, is_sparse=indices is not None)
    bound = partial(_quietly, rule, scalars)

    def plan() -> Callable[[Sequence[Array]], None]:
        _check_alike(variables, resources, dtype)
        if indices is None:
            _require_shape("the gradient", grad, resources[0].shape)
            return partial(_update_all, bound, grad)
        if indices.ndim != 1:
            raise InvalidArgumentError(f"indices must be a vector, not of shape {indices.shape}")
        rows = kernels.rows_by_index(indices, resources[0].shape)
        _require_shape("the gradient", grad, rows.shape_in(resources[0].shape))
        return partial(_update_rows, bound, grad, indices)

    update_together(resources, plan)


@cache
def _parameters(rule: UpdateRule) -> tuple[list[str], dict[str, bool]]:
    """The names of a rule's arrays, and of its settings with whether each is a flag."""
    parameters = inspect.signature(rule).parameters.values()
    settings = {p.name: p.annotation == "bool" for p in parameters if p.kind is p.KEYWORD_ONLY}
    return [p.name for p in parameters if p.name not in settings], settings


def _scalar(name: str, value: Any, dtype: DType) -> Any:
    wanted = as_dtype("int64") if name == "global_step" else dtype
    array, found = as_operand(value, wanted)
    if found != wanted or array.ndim:
        raise InvalidArgumentError(
            f"{name} must be a {wanted} scalar, not {found} of shape {array.shape}"
        )
    with np.errstate(over="ignore"):
        return array.astype(dtype.dtype)[()]


def _check_ranges(rule: UpdateRule, scalars: Mapping[str, Any], is_sparse: bool) -> None:
    """TensorFlow checks the settings of just these ops."""
    if rule is not update_rules.proximal_adagrad and not (rule is update_rules.ftrl and is_sparse):
        return
    lr, power = scalars["lr"], scalars.get("lr_power", 0)
    if not (lr > 0 or (lr == 0 and scalars.get("multiply_linear_by_lr"))):
        raise InvalidArgumentError(f"lr must be positive, not {lr}")
    if not power <= 0:
        raise InvalidArgumentError(f"lr_power must be 0 or less, not {power}")
    for name in ("l1", "l2", "l2_shrinkage"):
        if not scalars.get(name, 0) >= 0:
            raise InvalidArgumentError(f"{name} must be 0 or more, not {scalars[name]}")


def _check_alike(names: Sequence[str], resources: Sequence[Resource], dtype: DType) -> None:
    if len(set(resources)) < len(resources):
        raise InvalidArgumentError(f"{', '.join(names)} must be different variables")
    for name, resource in zip(names, resources, strict=True):
        if (resource.dtype, resource.shape) != (dtype, resources[0].shape):
            raise InvalidArgumentError(
                f"{name}, {resource.label}, is {resource.dtype} {resource.shape}, but the update "
                f"is {dtype} {resources[0].shape}; ops do not cast"
            )


def _require_shape(what: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InvalidArgumentError(f"{what} must have shape {shape}, not {array.shape}")


def _quietly(rule: UpdateRule, scalars: Mapping[str, Any], *arrays: Array) -> None:
    with np.errstate(all="ignore"):  # each thread has a state of its own
        rule(*arrays, **scalars)


def _update_all(rule: UpdateRule, grad: Array, variables: Sequence[Array]) -> None:
    flat = [array.reshape(-1) for array in (*variables, grad)]
    step = _CHUNK_BYTES // grad.itemsize

    def update(start: int) -> None:
        rule(*(array[start : start + step] for array in flat))

    starts = range(0, grad.size, step)
    for_each(update, starts, min(cores(), _MOST_THREADS, len(starts) // 2 + 1))


def _update_rows(rule: UpdateRule, grad: Array, indices: Array, tables: Sequence[Array]) -> None:
    """A row that is named again is updated again, in order."""
    for turn in kernels.turns(indices):
        rows = [table[indices[turn]] for table in tables]
        rule(*rows, grad[turn])
        for table, values in zip(tables, rows, strict=True):
            table[indices[turn]] = values
