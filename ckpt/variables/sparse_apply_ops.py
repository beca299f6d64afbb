"""The optimizer ops that update the rows at `indices`, with the arguments of `tf.raw_ops`."""

from __future__ import annotations

from typing import Any

from ckpt.variables import update_rules
from ckpt.variables.handles import Handle
from ckpt.variables.updating import apply

__all__ = [
    "resource_sparse_apply_adadelta",
    "resource_sparse_apply_adagrad",
    "resource_sparse_apply_adagrad_da",
    "resource_sparse_apply_adagrad_v2",
    "resource_sparse_apply_centered_rms_prop",
    "resource_sparse_apply_ftrl",
    "resource_sparse_apply_ftrl_v2",
    "resource_sparse_apply_keras_momentum",
    "resource_sparse_apply_momentum",
    "resource_sparse_apply_proximal_adagrad",
    "resource_sparse_apply_proximal_gradient_descent",
    "resource_sparse_apply_rms_prop",
]


def resource_sparse_apply_adadelta(
    var: Handle,
    accum: Handle,
    accum_update: Handle,
    lr: Any,
    rho: Any,
    epsilon: Any,
    grad: Any,
    indices: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.adadelta, locals())


def resource_sparse_apply_adagrad(
    var: Handle,
    accum: Handle,
    lr: Any,
    grad: Any,
    indices: Any,
    use_locking: bool = False,
    update_slots: bool = True,
    name: str | None = None,
) -> None:
    apply(update_rules.adagrad, locals())


def resource_sparse_apply_adagrad_da(
    var: Handle,
    gradient_accumulator: Handle,
    gradient_squared_accumulator: Handle,
    grad: Any,
    indices: Any,
    lr: Any,
    l1: Any,
    l2: Any,
    global_step: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.adagrad_da, locals())


def resource_sparse_apply_adagrad_v2(
    var: Handle,
    accum: Handle,
    lr: Any,
    epsilon: Any,
    grad: Any,
    indices: Any,
    use_locking: bool = False,
    update_slots: bool = True,
    name: str | None = None,
) -> None:
    apply(update_rules.adagrad, locals())


def resource_sparse_apply_centered_rms_prop(
    var: Handle,
    mg: Handle,
    ms: Handle,
    mom: Handle,
    lr: Any,
    rho: Any,
    momentum: Any,
    epsilon: Any,
    grad: Any,
    indices: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.centered_rms_prop, locals())


def resource_sparse_apply_ftrl(
    var: Handle,
    accum: Handle,
    linear: Handle,
    grad: Any,
    indices: Any,
    lr: Any,
    l1: Any,
    l2: Any,
    lr_power: Any,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.ftrl, locals())


def resource_sparse_apply_ftrl_v2(
    var: Handle,
    accum: Handle,
    linear: Handle,
    grad: Any,
    indices: Any,
    lr: Any,
    l1: Any,
    l2: Any,
    l2_shrinkage: Any,
    lr_power: Any,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.ftrl, locals())


def resource_sparse_apply_keras_momentum(
    var: Handle,
    accum: Handle,
    lr: Any,
    grad: Any,
    indices: Any,
    momentum: Any,
    use_locking: bool = False,
    use_nesterov: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.keras_momentum, locals())


def resource_sparse_apply_momentum(
    var: Handle,
    accum: Handle,
    lr: Any,
    grad: Any,
    indices: Any,
    momentum: Any,
    use_locking: bool = False,
    use_nesterov: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.momentum, locals())


def resource_sparse_apply_proximal_adagrad(
    var: Handle,
    accum: Handle,
    lr: Any,
    l1: Any,
    l2: Any,
    grad: Any,
    indices: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.proximal_adagrad, locals())


def resource_sparse_apply_proximal_gradient_descent(
    var: Handle,
    alpha: Any,
    l1: Any,
    l2: Any,
    grad: Any,
    indices: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.proximal_gradient_descent, locals())


def resource_sparse_apply_rms_prop(
    var: Handle,
    ms: Handle,
    mom: Handle,
    lr: Any,
    rho: Any,
    momentum: Any,
    epsilon: Any,
    grad: Any,
    indices: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.rms_prop, locals())
