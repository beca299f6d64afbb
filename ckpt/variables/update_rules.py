"""The optimizers' arithmetic, once for their dense and their sparse ops.

A rule changes its arrays in place, element by element. They are a chunk of each variable, or some
of its rows. The positional arguments are the variables and then the gradient, which is not changed.
The keyword arguments are scalars of the same dtype, and flags.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ckpt.core.dtypes import Array

Scalar = Any


def gradient_descent(var: Array, delta: Array, *, alpha: Scalar) -> None:
    var -= alpha * delta


def momentum(
    var: Array, accum: Array, grad: Array, *, lr: Scalar, momentum: Scalar, use_nesterov: bool
) -> None:
    accum *= momentum
    accum += grad
    var -= grad * lr + accum * momentum * lr if use_nesterov else accum * lr


def keras_momentum(
    var: Array, accum: Array, grad: Array, *, lr: Scalar, momentum: Scalar, use_nesterov: bool
) -> None:
    accum *= momentum
    accum -= grad * lr
    var += accum * momentum - grad * lr if use_nesterov else accum


def adagrad(
    var: Array, accum: Array, grad: Array, *, lr: Scalar, update_slots: bool, epsilon: Scalar = 0
) -> None:
    if update_slots:
        accum += grad * grad
    var -= grad * lr / (np.sqrt(accum) + epsilon)


def adadelta(
    var: Array,
    accum: Array,
    accum_update: Array,
    grad: Array,
    *,
    lr: Scalar,
    rho: Scalar,
    epsilon: Scalar,
) -> None:
    _decay_square(accum, grad, rho)
    update = np.sqrt(accum_update + epsilon) / np.sqrt(accum + epsilon) * grad
    var -= update * lr
    _decay_square(accum_update, update, rho)


def rms_prop(
    var: Array,
    ms: Array,
    mom: Array,
    grad: Array,
    *,
    lr: Scalar,
    rho: Scalar,
    momentum: Scalar,
    epsilon: Scalar,
) -> None:
    _decay_square(ms, grad, rho)
    mom *= momentum
    mom += grad * lr / np.sqrt(ms + epsilon)
    var -= mom


def centered_rms_prop(
    var: Array,
    mg: Array,
    ms: Array,
    mom: Array,
    grad: Array,
    *,
    lr: Scalar,
    rho: Scalar,
    momentum: Scalar,
    epsilon: Scalar,
) -> None:
    _decay_square(ms, grad, rho)
    _decay(mg, grad, rho)
    mom *= momentum
    mom += grad * lr / np.sqrt(ms - mg * mg + epsilon)
    var -= mom


def adam(
    var: Array,
    m: Array,
    v: Array,
    grad: Array,
    *,
    beta1_power: Scalar,
    beta2_power: Scalar,
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    epsilon: Scalar,
    use_nesterov: bool,
) -> None:
    _decay(m, grad, beta1)
    _decay_square(v, grad, beta2)
    direction = grad * (1 - beta1) + beta1 * m if use_nesterov else m
    _adam_step(var, direction, v, lr * np.sqrt(1 - beta2_power) / (1 - beta1_power), epsilon)


def adam_with_amsgrad(
    var: Array,
    m: Array,
    v: Array,
    vhat: Array,
    grad: Array,
    *,
    beta1_power: Scalar,
    beta2_power: Scalar,
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    epsilon: Scalar,
) -> None:
    _decay(m, grad, beta1)
    _decay_square(v, grad, beta2)
    np.maximum(vhat, v, out=vhat)
    _adam_step(var, m, vhat, lr * np.sqrt(1 - beta2_power) / (1 - beta1_power), epsilon)


def ada_max(
    var: Array,
    m: Array,
    v: Array,
    grad: Array,
    *,
    beta1_power: Scalar,
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    epsilon: Scalar,
) -> None:
    _decay(m, grad, beta1)
    np.maximum(beta2 * v, np.abs(grad), out=v)
    var -= lr / (1 - beta1_power) * (m / (v + epsilon))


def add_sign(
    var: Array,
    m: Array,
    grad: Array,
    *,
    lr: Scalar,
    alpha: Scalar,
    sign_decay: Scalar,
    beta: Scalar,
) -> None:
    _decay(m, grad, beta)
    var -= lr * (alpha + sign_decay * np.sign(grad) * np.sign(m)) * grad


def power_sign(
    var: Array,
    m: Array,
    grad: Array,
    *,
    lr: Scalar,
    logbase: Scalar,
    sign_decay: Scalar,
    beta: Scalar,
) -> None:
    _decay(m, grad, beta)
    var -= lr * np.exp(logbase * sign_decay * np.sign(grad) * np.sign(m)) * grad


def proximal_gradient_descent(
    var: Array, grad: Array, *, alpha: Scalar, l1: Scalar, l2: Scalar
) -> None:
    var[...] = _shrunk(var - alpha * grad, alpha * l1 if l1 > 0 else 0) / (1 + l2 * alpha)


def proximal_adagrad(
    var: Array, accum: Array, grad: Array, *, lr: Scalar, l1: Scalar, l2: Scalar
) -> None:
    accum += grad * grad
    proximal_gradient_descent(var, grad, alpha=lr / np.sqrt(accum), l1=l1, l2=l2)


def adagrad_da(
    var: Array,
    gradient_accumulator: Array,
    gradient_squared_accumulator: Array,
    grad: Array,
    *,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    global_step: Scalar,
) -> None:
    gradient_accumulator += grad
    gradient_squared_accumulator += grad * grad
    pull = _shrunk(gradient_accumulator, global_step * l1 if l1 > 0 else 0)
    var[...] = -lr * pull / (l2 * global_step * lr + np.sqrt(gradient_squared_accumulator))


def ftrl(
    var: Array,
    accum: Array,
    linear: Array,
    grad: Array,
    *,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    lr_power: Scalar,
    multiply_linear_by_lr: bool,
    l2_shrinkage: Scalar = 0,
) -> None:
    before = accum**-lr_power
    accum += grad * grad
    after = accum**-lr_power
    # With the flag, `linear` is stored multiplied by the rate, so the other terms are too.
    factor, divisor = (lr, 1) if multiply_linear_by_lr else (1, lr)
    linear += (grad + 2 * l2_shrinkage * var) * factor - (after - before) / divisor * var
    pull = _shrunk(linear, l1 * factor)
    var[...] = np.where(pull == 0, 0, -pull / (after / divisor + 2 * l2 * factor))


def _decay(average: Array, values: Array, rate: Scalar) -> None:
    """Move an exponential average toward `values`."""
    change = values - average
    change *= 1 - rate
    average += change


def _decay_square(average: Array, values: Array, rate: Scalar) -> None:
    """`_decay` toward the squares of `values`, in a single temporary."""
    change = values * values
    change -= average
    change *= 1 - rate
    average += change


def _adam_step(var: Array, direction: Array, squares: Array, rate: Scalar, epsilon: Scalar) -> None:
    step = np.sqrt(squares)
    step += epsilon
    np.divide(direction, step, out=step)
    step *= rate
    var -= step


def _shrunk(values: Array, by: Scalar) -> Array:
    """`values` moved toward zero by `by`, and never past it."""
    shrunk: Array = np.sign(values) * np.maximum(np.abs(values) - by, 0)
    return shrunk
