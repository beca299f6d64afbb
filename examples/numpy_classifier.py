"""Train a ReLU and softmax classifier on ckpt's variables, with NumPy and autograd alone.

    python examples/numpy_classifier.py runs/rings

Its checkpoints are TensorFlow's own, so either can finish a run that the other began.
"""

import argparse

import autograd.numpy as anp
import numpy as np
from autograd import grad
from autograd.test_util import check_grads

import ckpt
from ckpt.compat import train

CLASSES, HIDDEN = 3, 32
ADAM = {"lr": 0.02, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7}


def rings(seed, count=128):
    """Points on three rings. A batch depends only on its step, so a resumed run sees the same."""
    random = np.random.default_rng(seed)
    labels, angles = random.integers(CLASSES, size=count), random.uniform(0, 2 * np.pi, count)
    radii = labels + 0.5 + random.normal(0, 0.15, count)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1), labels


def first_weights():
    random = np.random.default_rng(0)
    shapes = {"w1": (2, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}
    return {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}


def logits(weights, points):
    return anp.maximum(points @ weights["w1"] + weights["b1"], 0) @ weights["w2"] + weights["b2"]


def loss(weights, points, labels):
    scores = logits(weights, points)
    scores = scores - anp.max(scores, axis=1, keepdims=True)
    chosen = scores[np.arange(len(labels)), labels]
    return anp.mean(anp.log(anp.sum(anp.exp(scores), axis=1)) - chosen)


class Adam(train.Module):
    def __init__(self):
        self.iter = ckpt.Variable(np.int64(0))

    def apply(self, variables, gradients):
        step = int(self.iter.assign_add(1))
        powers = {"beta1_power": ADAM["beta1"] ** step, "beta2_power": ADAM["beta2"] ** step}
        for name, variable in variables.items():
            m, v = (
                self.add_slot(variable, slot).handle for slot in "mv"
            )  # restored as they are made
            ckpt.ops.resource_apply_adam(
                variable.handle, m, v, grad=gradients[name], **powers, **ADAM
            )


def values_of(variables):
    return {name: variable.numpy() for name, variable in variables.items()}


def run(directory, steps):
    net = {name: ckpt.Variable(values, name) for name, values in first_weights().items()}
    adam = Adam()
    manager = train.CheckpointManager(train.Checkpoint(net=net, adam=adam), directory, 3)
    manager.restore_or_initialize()
    check_grads(lambda weights: loss(weights, *rings(0, 8)), modes=["rev"], order=1)(
        first_weights()
    )

    while int(adam.iter) < steps:
        adam.apply(net, grad(loss)(values_of(net), *rings(int(adam.iter))))
        if int(adam.iter) % 50 == 0 or int(adam.iter) == steps:
            manager.save(adam.iter)
    points, labels = rings(10**6, 1000)
    return np.mean(logits(values_of(net), points).argmax(axis=1) == labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=200)
    print(f"accuracy {run(**vars(parser.parse_args())):.3f}")
