"""`RandomState`: the global random generators, as an object to save and restore."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from ckpt.frameworks.torch_generators import get_generators, set_generators


class RandomState:
    """Python's and NumPy's global generators, and PyTorch's if the program has imported it.

    PyTorch's are the CPU's and those of every device of an accelerator in use, such as CUDA, MPS,
    XPU or XLA. If another device is current at the restore, it gets the saved current one's.

    It holds nothing itself: saving reads the generators as they are, and restoring sets them.
    A restore imports PyTorch if its generator was saved. It passes over a generator that nothing
    here could draw from: PyTorch's where that is not installed, and a device's that is not there.
    """

    def state_dict(self) -> dict[str, Any]:
        version, words, spare = random.getstate()
        state: dict[str, Any] = {
            "python": {"version": version, "words": np.array(words, np.uint32), "spare": spare},
            "numpy": np.random.get_state(legacy=False),
        }
        if torch := sys.modules.get("torch"):
            state |= get_generators(torch)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if lacking := {"python", "numpy"} - state.keys():
            raise KeyError(min(lacking))
        set_some_generators(state)


def set_some_generators(state: Mapping[str, Any]) -> None:
    """Set those that a part of a `RandomState`'s state is for."""
    if "torch" in state and (sys.modules.get("torch") or find_spec("torch")):
        set_generators(import_module("torch"), state)
    if "python" in state:
        python = state["python"]
        random.setstate((int(python["version"]), tuple(python["words"].tolist()), python["spare"]))
    if "numpy" in state:
        np.random.set_state(dict(state["numpy"]))
