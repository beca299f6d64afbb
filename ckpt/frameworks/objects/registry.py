"""Which form an object has, and `register_type`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.objects.form import Conversion, Form, Stateful
from ckpt.frameworks.objects.jax import jax_form
from ckpt.frameworks.objects.notes import Notes, NotesForm
from ckpt.frameworks.objects.per_rank import PerRank, PerRankForm
from ckpt.frameworks.objects.tensorflow import tracked_form
from ckpt.frameworks.objects.torch import torch_form
from ckpt.frameworks.objects.torch_tensors import tensor_form
from ckpt.frameworks.random_state import RandomState
from ckpt.frameworks.values import adapter_for

_Value = TypeVar("_Value")

#: The family of the types that users register.
CUSTOM = "custom"
#: What ckpt stores as it is.
PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, dict, OrderedDict, list, tuple, np.ndarray}
)
_BY_CLASS: dict[type, Conversion] = {}
_BY_NAME: dict[str, Conversion] = {}


class _GlobalState(Stateful):
    """A `RandomState` holds nothing, so a new tree has the same one, and the generators are set."""

    def rebuilt(self, value: Any, content: Any) -> Any:
        self.update(value, content)
        return value


def register_type(
    cls: type[_Value],
    to_state: Callable[[_Value], Any],
    from_state: Callable[[Any], _Value],
    *,
    name: str | None = None,
) -> None:
    """Let checkpoints hold instances of a class, and of its subclasses, without pickle.

    `to_state` gives anything that ckpt can save, and `from_state` makes an instance from that.
    Files hold `name`, by default the class's module and name, so give one if the class may move.

    Where a program has not registered a type, `load_tree` gives its plain state, or with `native`
    an error. The same goes for an enum that it has not defined.

    These need no registering: paths, enums, sets, `Counter`, `deque`, `range`, `slice`, namespaces,
    dates and times (a time zone is kept as its offset), `Decimal`, `Fraction`, `UUID`, dtypes, and
    PyTorch's `device` and `Size`.
    """
    if not isinstance(cls, type) or not callable(to_state) or not callable(from_state):
        raise InvalidArgumentError("register_type takes a class and two functions")
    if cls in PLAIN or cls is object:
        raise InvalidArgumentError(f"{cls.__name__} cannot be registered; register a subclass")
    name = f"{cls.__module__}.{cls.__qualname__}" if name is None else name
    _BY_CLASS[cls] = _BY_NAME[name] = Conversion(f"{CUSTOM}:{name}", to_state, from_state)


def registered_as(name: str) -> Conversion | None:
    return _BY_NAME.get(name)


def form_of(value: object) -> Form | None:
    """A value's form. None for a tensor, a plain value or container, and what cannot be saved."""
    kind: type = type(value)
    if kind in PLAIN:
        return None
    if _BY_CLASS and (base := next(filter(_BY_CLASS.__contains__, kind.__mro__), None)):
        return _BY_CLASS[base]
    if adapter := adapter_for(kind):
        if adapter.name == "torch":
            return tensor_form(value)
        return jax_form(value) if adapter.name == "jax" else None
    if isinstance(value, np.generic):
        return None
    if isinstance(value, PerRank):
        return PerRankForm()
    if isinstance(value, RandomState):
        return _GlobalState()
    if isinstance(value, Notes):
        return NotesForm()
    if form := tracked_form(value) or torch_form(value):  # a Keras layer may be a PyTorch module
        return form
    if all(callable(getattr(kind, name, None)) for name in ("state_dict", "load_state_dict")):
        return Stateful()
    from ckpt.frameworks.objects.standard import standard_form  # it imports a dozen modules

    return standard_form(value) or jax_form(value)
