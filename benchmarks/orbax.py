"""An Orbax folder that Orbax wrote, beside Orbax itself."""

import math
import os
from functools import partial
from multiprocessing import get_context

import numpy as np

from benchmarks import peers
from benchmarks.harness import OURS, Race, Target


def _checkpointer():
    os.environ["JAX_PLATFORMS"] = "cpu"
    import orbax.checkpoint as ocp

    return ocp.PyTreeCheckpointer()


def _ours(path):
    peers.import_ckpt()
    import ckpt.formats.orbax.reader

    return lambda: ckpt.load(path)


def _theirs(path):
    return partial(_checkpointer().restore, path)


def _save(path, count):
    random = np.random.default_rng(0)
    tree = {f"w{n}": random.standard_normal((1000, 2500), "f4") for n in range(count)}
    _checkpointer().save(path, tree)


def orbax(folder, options):
    path, count = folder / "orbax", math.ceil(50 * options.scale)
    with get_context("spawn").Pool(1) as pool:  # JAX's threads would not survive a later fork
        pool.apply(_save, (path, count))
    contenders = {OURS: partial(_ours, path), "Orbax": partial(_theirs, path)}
    yield Race(f"Load {count * 10} MB from Orbax", contenders, [Target(["Orbax"], 1)])
