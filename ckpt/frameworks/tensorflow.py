"""The adapters for TensorFlow's variables, and for Keras's on any backend.

Neither framework is imported here: a class is known by the names of its bases.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from ckpt.core.dtypes import STRING, Array, DType, from_numpy, object_array
from ckpt.core.geometry import Shape
from ckpt.frameworks.adapter import Adapter
from ckpt.frameworks.numpy import NumPyAdapter, from_objects
from ckpt.frameworks.tensor import Value


def is_a(value: object, *names: str) -> bool:
    """Whether a value is of any of these classes, each named as `package.Class`."""
    kind: type = type(value)
    return not _bases(kind).isdisjoint(names)


@lru_cache(maxsize=1024)
def _bases(kind: type) -> frozenset[str]:
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return frozenset(map("{}.{.__name__}".format, packages, kind.__mro__))


class TensorFlowAdapter(Adapter):
    """A variable has no sink, since the tensors that were read from it share its memory."""

    def accepts(self, kind: type) -> bool:
        return "tensorflow.Variable" in _bases(kind)

    def describe(self, leaf: Any) -> tuple[DType, Shape]:
        if not sys.modules["tensorflow"].compat.v1.executing_eagerly_outside_functions():
            raise TypeError("in TensorFlow's graph mode only a session has a variable's values")
        is_held = leaf.dtype.is_numpy_compatible
        if not is_held or (dtype := from_numpy(np.dtype(leaf.dtype.as_numpy_dtype))) is None:
            raise TypeError(f"a checkpoint cannot hold {leaf.dtype}")
        return dtype, tuple((leaf if leaf.shape.is_fully_defined() else leaf.read_value()).shape)

    def read(self, data: Any) -> Value:
        dtype, _ = self.describe(data)
        if not sys.modules["tensorflow"].executing_eagerly():
            raise TypeError("it has no values while a tf.function is traced; save outside of it")
        # `numpy()` would copy the values.
        return NumPyAdapter().read(np.asarray(data.read_value()._numpy(), dtype.dtype))

    def rebuild(self, leaf: Any, arrays: Sequence[Array]) -> Any:
        with _outside_functions():
            leaf.assign(arrays[0])
        return leaf


class KerasAdapter(Adapter):
    """A Keras variable holds its backend's tensor, which that backend's adapter reads."""

    def __init__(self, adapter_for: Callable[[type], Adapter | None]) -> None:
        self._adapter_for = adapter_for

    def accepts(self, kind: type) -> bool:
        return "keras.Variable" in _bases(kind)

    def describe(self, leaf: Any) -> tuple[DType, Shape]:
        if _awaits_initializer(leaf):
            return NumPyAdapter().describe(np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape))
        return self._backend(leaf).describe(leaf._value)

    def read(self, data: Any) -> Value:
        return self._backend(data).read(data._value)

    def rebuild(self, leaf: Any, arrays: Sequence[Array]) -> Any:
        if _awaits_initializer(leaf):
            leaf._initializer = lambda *_, **__: leaf._convert_to_tensor(arrays[0], leaf.dtype)
            return leaf
        with _outside_functions():
            leaf.assign(arrays[0])
        return leaf

    def _backend(self, leaf: Any) -> Adapter:
        if (adapter := self._adapter_for(type(leaf._value))) is None:
            raise TypeError(
                "it holds no tensor now, as while fit() runs on JAX; pass its model with it"
            )
        return adapter


class Learned:
    """What a layer has learned outside its variables, such as a vocabulary, kept as JSON."""

    def __init__(self, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
        self.get, self.set = get, set


class LearnedAdapter(Adapter):
    def accepts(self, kind: type) -> bool:
        return kind is Learned

    def describe(self, leaf: Learned) -> tuple[DType, Shape]:
        return STRING, ()

    def read(self, data: Learned) -> Value:
        return from_objects(object_array([json.dumps(data.get()).encode()], ()))

    def rebuild(self, leaf: Learned, arrays: Sequence[Array]) -> Learned:
        if (saved := json.loads(arrays[0].item())) != leaf.get():
            leaf.set(saved)
        return leaf


def _awaits_initializer(variable: Any) -> bool:
    """A variable that is made while Keras works out shapes gets its values afterwards."""
    return variable._value is None and variable._initializer is not None


def _outside_functions() -> Any:
    """A variable that is restored as it is made may be made while a `tf.function` is traced."""
    tf = sys.modules.get("tensorflow")
    return tf.init_scope() if tf else nullcontext()
