"""The global random generators, with Keras's own among them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckpt.frameworks.random_state import RandomState, set_some_generators
from ckpt.integrations.keras import internals


def get_generators() -> dict[str, Any]:
    seeds = internals.global_seeds(create=False)
    return RandomState().state_dict() | ({} if seeds is None else {"keras": seeds.numpy()})


def set_generators(states: Mapping[str, Any]) -> None:
    """Set these. The others are not even set to what they were, since a thread may be drawing."""
    if "keras" in states:
        internals.global_seeds(create=True).assign(states["keras"])
    set_some_generators(states)


def generators_as_text() -> dict[str, str]:
    states = get_generators().items()
    return {name: json.dumps(each, default=np.ndarray.tolist) for name, each in states}


def set_generators_from_text(texts: Mapping[str, str]) -> None:
    now = get_generators()
    set_generators({name: _like(now[name], json.loads(texts[name])) for name in texts.keys() & now})


def _like(pattern: Any, plain: Any) -> Any:
    """What JSON gave, with arrays where the pattern has them."""
    if isinstance(pattern, dict):
        return {name: _like(pattern.get(name), each) for name, each in plain.items()}
    if isinstance(pattern, list):
        return list(map(_like, pattern, plain))
    return np.array(plain, pattern.dtype) if isinstance(pattern, np.ndarray) else plain
