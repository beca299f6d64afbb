"""The optimizer ops: dense Adam beside TensorFlow's, and a sparse update as its table grows."""

from functools import partial

import numpy as np

import ckpt
from benchmarks.harness import OURS, Race, Target

ADAM = {
    "beta1_power": 0.9,
    "beta2_power": 0.9,
    "lr": 0.1,
    "beta1": 0.9,
    "beta2": 0.9,
    "epsilon": 1e-7,
}
SIZE = 10_000_000


def _ten_steps(op, make, grad):
    variables = {name: make(np.ones(SIZE, np.float32)) for name in ("var", "m", "v")}

    def step():
        op(**{name: each.handle for name, each in variables.items()}, grad=grad, **ADAM)

    step()
    return lambda: [step() for _ in range(10)]


def _gradient():
    return np.random.default_rng(0).random(SIZE, np.float32)


def _adam_in_ckpt():
    return _ten_steps(ckpt.ops.resource_apply_adam, ckpt.Variable, _gradient())


def _adam_in_tensorflow():
    import tensorflow as tf

    return _ten_steps(tf.raw_ops.ResourceApplyAdam, tf.Variable, tf.constant(_gradient()))


def _sparse(rows):
    table, accum = (ckpt.Variable(np.ones((rows, 64), np.float32)).handle for _ in range(2))
    grad, indices = np.ones((100, 64), np.float32), np.arange(100) * (rows // 100)
    step = partial(ckpt.ops.resource_sparse_apply_adagrad, table, accum, 0.1, grad, indices)
    step()
    return lambda: [step() for _ in range(1000)]


def optimizer_ops(folder, options):
    contenders = {OURS: _adam_in_ckpt, "TensorFlow": _adam_in_tensorflow}
    yield Race("10 steps of Adam on 10 million values", contenders, [Target(["TensorFlow"], 2)])
    contenders = {OURS: partial(_sparse, 1_000_000), "of 1,000 rows": partial(_sparse, 1000)}
    title = "1,000 updates of 100 rows in a table of 1,000,000"
    yield Race(title, contenders, [Target(["of 1,000 rows"], 1.5)])
