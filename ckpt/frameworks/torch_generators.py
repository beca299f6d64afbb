"""PyTorch's global generators as plain values: the CPU's, and those of each accelerator in use.

    {"torch": the CPU's, "cuda": the current GPU's,
     "cuda_devices": {"current": 1, "states": [each GPU's]}}    only where there are several

The other accelerators have the same entries under their own names. XLA has just one number.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_BUILT_IN = "cuda", "xpu", "mps", "mtia", "hpu"


def get_generators(torch: Any) -> dict[str, Any]:
    """Once a backend has started, reading a device's generator does not start that device."""
    state: dict[str, Any] = {"torch": torch.get_rng_state().numpy()}
    for name, backend in _backends(torch).items():
        if _has_started(backend):
            states = [backend.get_rng_state(at).numpy() for at in range(backend.device_count())]
            state[name] = states[current := _current(backend)].copy()
            if len(states) > 1:
                state[f"{name}_devices"] = {"current": current, "states": states}
    if (xla := _xla()) and sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized():
        state["xla"] = xla.get_rng_state()
    return state


def set_generators(torch: Any, state: Mapping[str, Any]) -> None:
    def as_tensor(values: Any) -> Any:
        return torch.tensor(np.asarray(values), device="cpu")

    torch.set_rng_state(as_tensor(state["torch"]))
    for name, backend in _backends(torch).items():
        if name in state and backend.is_available():
            saved = state.get(f"{name}_devices", {"current": 0, "states": [state[name]]})
            for device, values in _dealt(backend, int(saved["current"]), saved["states"]).items():
                backend.set_rng_state(as_tensor(values), device)
    if "xla" in state and (xla := _xla()):
        xla.set_rng_state(int(state["xla"]))


def _dealt(backend: Any, was_current: int, states: list[Any]) -> dict[int, Any]:
    """The current device gets the state of the one that was current, and the others move with it.

    A program that has not started the backend has yet to choose its device, so then none moves.
    """
    has_chosen = _has_started(backend)
    if not has_chosen and hasattr(backend, "init"):
        backend.init()  # a seed that waits for the start would replace the state
    count, current = backend.device_count(), _current(backend)
    shift = current - was_current if has_chosen else 0
    moved = {(at + shift) % max(count, len(states)): each for at, each in enumerate(states)}
    return {at: each for at, each in moved.items() if at < count} | {current: states[was_current]}


def _backends(torch: Any) -> dict[str, Any]:
    """An extension such as torch_npu registers its module under a name that it chooses."""
    names = *_BUILT_IN, torch._C._get_privateuse1_backend_name()
    modules = {name: getattr(torch, name, None) for name in names}
    return {name: each for name, each in modules.items() if hasattr(each, "get_rng_state")}


def _has_started(backend: Any) -> bool:
    return bool(getattr(backend, "is_initialized", backend.is_available)())  # MPS needs no start


def _current(backend: Any) -> int:
    return int(backend.current_device()) if hasattr(backend, "current_device") else 0


def _xla() -> Any:
    return sys.modules.get("torch_xla.core.xla_model")
