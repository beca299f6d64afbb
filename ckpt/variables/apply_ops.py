"""The optimizer ops that update whole variables, with the arguments of `tf.raw_ops`."""

from __future__ import annotations

from typing import Any

from ckpt.variables import update_rules
from ckpt.variables.handles import Handle
from ckpt.variables.updating import apply

__all__ = [
    "resource_apply_ada_max",
    "resource_apply_adadelta",
    "resource_apply_adagrad",
    "resource_apply_adagrad_da",
    "resource_apply_adagrad_v2",
    "resource_apply_adam",
    "resource_apply_adam_with_amsgrad",
    "resource_apply_add_sign",
    "resource_apply_centered_rms_prop",
    "resource_apply_ftrl",
    "resource_apply_ftrl_v2",
    "resource_apply_gradient_descent",
    "resource_apply_keras_momentum",
    "resource_apply_momentum",
    "resource_apply_power_sign",
    "resource_apply_proximal_adagrad",
    "resource_apply_proximal_gradient_descent",
    "resource_apply_rms_prop",
]


def resource_apply_ada_max(
    var: Handle,
    m: Handle,
    v: Handle,
    beta1_power: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    grad: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.ada_max, locals())


def resource_apply_adadelta(
    var: Handle,
    accum: Handle,
    accum_update: Handle,
    lr: Any,
    rho: Any,
    epsilon: Any,
    grad: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.adadelta, locals())


def resource_apply_adagrad(
    var: Handle,
    accum: Handle,
    lr: Any,
    grad: Any,
    use_locking: bool = False,
    update_slots: bool = True,
    name: str | None = None,
) -> None:
    apply(update_rules.adagrad, locals())


def resource_apply_adagrad_da(
    var: Handle,
    gradient_accumulator: Handle,
    gradient_squared_accumulator: Handle,
    grad: Any,
    lr: Any,
    l1: Any,
    l2: Any,
    global_step: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.adagrad_da, locals())


def resource_apply_adagrad_v2(
    var: Handle,
    accum: Handle,
    lr: Any,
    epsilon: Any,
    grad: Any,
    use_locking: bool = False,
    update_slots: bool = True,
    name: str | None = None,
) -> None:
    apply(update_rules.adagrad, locals())


def resource_apply_adam(
    var: Handle,
    m: Handle,
    v: Handle,
    beta1_power: Any,
    beta2_power: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    grad: Any,
    use_locking: bool = False,
    use_nesterov: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.adam, locals())


def resource_apply_adam_with_amsgrad(
    var: Handle,
    m: Handle,
    v: Handle,
    vhat: Handle,
    beta1_power: Any,
    beta2_power: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    grad: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.adam_with_amsgrad, locals())


def resource_apply_add_sign(
    var: Handle,
    m: Handle,
    lr: Any,
    alpha: Any,
    sign_decay: Any,
    beta: Any,
    grad: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.add_sign, locals())


def resource_apply_centered_rms_prop(
    var: Handle,
    mg: Handle,
    ms: Handle,
    mom: Handle,
    lr: Any,
    rho: Any,
    momentum: Any,
    epsilon: Any,
    grad: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.centered_rms_prop, locals())


def resource_apply_ftrl(
    var: Handle,
    accum: Handle,
    linear: Handle,
    grad: Any,
    lr: Any,
    l1: Any,
    l2: Any,
    lr_power: Any,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.ftrl, locals())


def resource_apply_ftrl_v2(
    var: Handle,
    accum: Handle,
    linear: Handle,
    grad: Any,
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


def resource_apply_gradient_descent(
    var: Handle, alpha: Any, delta: Any, use_locking: bool = False, name: str | None = None
) -> None:
    apply(update_rules.gradient_descent, locals())


def resource_apply_keras_momentum(
    var: Handle,
    accum: Handle,
    lr: Any,
    grad: Any,
    momentum: Any,
    use_locking: bool = False,
    use_nesterov: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.keras_momentum, locals())


def resource_apply_momentum(
    var: Handle,
    accum: Handle,
    lr: Any,
    grad: Any,
    momentum: Any,
    use_locking: bool = False,
    use_nesterov: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.momentum, locals())


def resource_apply_power_sign(
    var: Handle,
    m: Handle,
    lr: Any,
    logbase: Any,
    sign_decay: Any,
    beta: Any,
    grad: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.power_sign, locals())


def resource_apply_proximal_adagrad(
    var: Handle,
    accum: Handle,
    lr: Any,
    l1: Any,
    l2: Any,
    grad: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.proximal_adagrad, locals())


def resource_apply_proximal_gradient_descent(
    var: Handle,
    alpha: Any,
    l1: Any,
    l2: Any,
    delta: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.proximal_gradient_descent, locals())


def resource_apply_rms_prop(
    var: Handle,
    ms: Handle,
    mom: Handle,
    lr: Any,
    rho: Any,
    momentum: Any,
    epsilon: Any,
    grad: Any,
    use_locking: bool = False,
    name: str | None = None,
) -> None:
    apply(update_rules.rms_prop, locals())
