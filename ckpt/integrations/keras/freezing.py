"""`Freezing`: which layers and weights are frozen, since a callback may change that in a run."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import keras

from ckpt.frameworks.objects.tensorflow import members


class Freezing:
    """On TensorFlow a traced function goes on as it was traced, so those flags are kept too."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._function: object = None
        self._as_traced: dict[str, bool] = {}

    def before_batch(self) -> None:
        if self._model.train_function is not self._function:
            self._function, self._as_traced = self._model.train_function, _flags(self._parts())

    def state_dict(self) -> str:
        now = _flags(self._parts())
        is_stale = self._model.train_function is self._function and not self._model.run_eagerly
        traced = self._as_traced if is_stale and keras.backend.backend() == "tensorflow" else {}
        return json.dumps([now, {} if traced.items() <= now.items() else traced])

    def load_state_dict(self, saved: str) -> None:
        (now, traced), parts = json.loads(saved), self._parts()
        _set_flags(parts, now)
        if not traced:
            return
        train = self._model.train_function

        def train_as_traced(iterator: Any) -> Any:
            flags = _flags(parts)
            _set_flags(parts, traced)
            try:
                return train(iterator)
            finally:
                _set_flags(parts, flags)

        self._function = self._model.train_function = train_as_traced
        self._as_traced = traced

    def _parts(self) -> dict[str, Any]:
        """Outer layers come first, since a layer's flag sets those of all that it holds."""
        return {
            "/".join(each.route): each.value
            for each in members(self._model)
            if isinstance(each.value, keras.Layer | keras.Variable)
            and each.route[:1] != ("optimizer",)
        }


def _flags(parts: Mapping[str, Any]) -> dict[str, bool]:
    return {name: bool(part.trainable) for name, part in parts.items()}


def _set_flags(parts: Mapping[str, Any], flags: Mapping[str, bool]) -> None:
    for name, part in parts.items():
        if flags.get(name, part.trainable) != part.trainable:
            part.trainable = flags[name]
