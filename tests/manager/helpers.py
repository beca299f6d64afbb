import os
import subprocess
import sys
import textwrap
import threading

import numpy as np


def state(step):
    return {"a": np.full(300, step, np.float32), "b": np.full(300, step, np.int64)}


def assert_restores(manager, step, **options):
    into = state(-1)
    assert manager.restore(into, **options) == step
    assert all((array == step).all() for array in into.values())


def files(*steps, others=()):
    endings = [".index", ".data-00000-of-00001"]
    return {"checkpoint", *others} | {f"ckpt-{step}{end}" for step in steps for end in endings}


def listing(folder):
    return set(os.listdir(folder))


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def python(code, *args):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


class Gate:
    """A `progress` callback that holds a write at its start."""

    def __init__(self):
        self.reached, self._open = threading.Event(), threading.Event()

    def __call__(self, done, total):
        self.reached.set()
        assert self._open.wait(30)

    def open(self):
        self._open.set()
