"""`history` beside `verify` of the same steps. Its run is also the picture in the README."""

from functools import partial

import numpy as np

import ckpt
from benchmarks.harness import OURS, Race, Target, verdict
from benchmarks.processes import peak_megabytes

#: The kind, the first step and the tensor of each fault in `planted_run`.
PLANTED = [
    ("frozen", 100, "layers.3.attn.k.weight"),
    ("explodes", 500, "layers.17.mlp.up.weight"),
    ("collapses", 600, "layers.9.norm2.weight"),
    ("infinity", 800, "layers.20.attn.q.bias"),
    ("nan", 900, "layers.17.mlp.down.weight"),
]
_PARTS = {"attn.q": 1, "attn.k": 1, "attn.v": 1, "mlp.up": 4, "mlp.down": 4}


def planted_run(folder, width, layers=25, steps=10):
    """Twelve tensors a layer that wander as trained ones do, but for the faults in `PLANTED`."""
    random = np.random.default_rng(0)
    state = {}
    for layer in range(layers):
        for part, times in _PARTS.items():
            shape = width * times, width
            state[f"layers.{layer}.{part}.weight"] = 0.02 * random.standard_normal(shape, "f4")
            state[f"layers.{layer}.{part}.bias"] = np.zeros(shape[0], "f4")
        for part in "norm1", "norm2":
            state[f"layers.{layer}.{part}.weight"] = np.ones(width, "f4")
    manager = ckpt.CheckpointManager(folder, None, durable=False)
    for step in range(100, 100 * steps + 1, 100):
        for key, values in state.items():
            values += 0.02 / step**0.5 * random.standard_normal(values.shape, "f4") * _moves(key)
        for kind, start, key in PLANTED:
            if step >= start:
                state[key] *= {"explodes": 3, "collapses": 0.2}.get(kind, 1)
                state[key][0] *= {"infinity": np.inf, "nan": np.nan}.get(kind, 1)
        loss = 2 + 200 / step + max(step - 600, 0) / 150
        manager.save(step, state, metrics={"loss": loss, "accuracy": 1.7 / loss})
    return manager


def _moves(key):
    return key != PLANTED[0][2]


def _history(folder):
    return partial(ckpt.history, folder)


def _verify(folder):
    manager, verify = ckpt.CheckpointManager(folder), ckpt.verify
    return lambda: [verify(manager.path(step)) for step in manager.steps]


def history(folder, options):
    planted_run(folder, 512)
    contenders = {OURS: partial(_history, folder), "verify": partial(_verify, folder)}
    title = "History of 10 steps of 300 tensors, 289 MB each"
    yield Race(title, contenders, [Target(["verify"], 3)], megabytes=300)
    peak = peak_megabytes("history", folder)
    verdict(peak < 300, f"{peak:.0f} MB, for under 300")
