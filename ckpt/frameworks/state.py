"""A program's state as tensors and a tree that notes their types, and the way back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ckpt.core.collector import collector_paused
from ckpt.core.dtypes import Array
from ckpt.core.group import Group
from ckpt.core.limits import MAX_NESTING
from ckpt.core.tree.containers import Place, walk
from ckpt.core.tree.flatten import flatten
from ckpt.core.tree.nodes import NUMPY, SCALAR, Reviver
from ckpt.core.tree.role import Role
from ckpt.core.tree.value import Tree
from ckpt.errors import InvalidArgumentError, UnimplementedError
from ckpt.frameworks import values
from ckpt.frameworks.jax import is_job_of_many, spans_processes
from ckpt.frameworks.objects import per_rank, torch_tensors
from ckpt.frameworks.objects import torch as torch_forms
from ckpt.frameworks.objects.form import OBJECT
from ckpt.frameworks.objects.jax import KEY, WEAK, is_optax_state, key_from, weak_from
from ckpt.frameworks.objects.per_rank import PerRank, RankLevel
from ckpt.frameworks.objects.registry import CUSTOM, form_of, registered_as
from ckpt.frameworks.objects.torch_optimizers import WeightLinks

#: From this length on, a list of one kind of number is one tensor. Below it each item has a key.
LONG_LIST = 1024
_PACKED_AS = {bool: np.bool_, int: np.int64, float: np.float64}


@collector_paused()
def flatten_state(state: object, group: Group | None = None) -> tuple[dict[str, Any], Tree]:
    """`flatten`, with objects taken apart, long lists packed, and frameworks and roles noted."""
    links = WeightLinks()
    leaves, tree = flatten(state, partial(_unwrap, group or Group(), links))
    links.finish(leaves)
    return leaves, tree


def group_for(state: object) -> Group:
    """The group of a call that names none: JAX's processes if each holds a part of the state."""
    return jax_processes() if is_job_of_many() and _is_split(state) else Group()


def jax_processes() -> Group:
    if not is_job_of_many():
        return Group()
    from ckpt.frameworks.groups.jax import JaxGroup

    return JaxGroup()


def _is_split(state: object) -> bool:
    """The walk stops at the first such leaf. Errors are left for all processes to hear of."""
    alone = Group()

    def unwrap(place: Place) -> None:
        with suppress(InvalidArgumentError):
            if not isinstance(place.value, PerRank):
                _unwrap(alone, WeightLinks(), place)

    unwrap(top := Place(state))
    leaves = (place.value for place in chain([top], walk(top, unwrap)))
    return any(isinstance(leaf, PerRank) or spans_processes(leaf) for leaf in leaves)


def _unwrap(group: Group, links: WeightLinks, place: Place) -> None:
    for _ in range(MAX_NESTING):
        if (form := form_of(place.value)) is None:
            break
        if group.alone and per_rank.differs_by_rank(place):
            per_rank.refuse_one_rank_of_many(place, "save")
        if per_rank.needs_level(place, group):
            place.value = RankLevel(group.rank).content(place.value)
            return
        try:
            place.roles = place.roles or form.roles(place.value)
            links.note(place, form)
            content = form.content if group.alone else form.local_content
            name, place.value = form.name(place.value), content(place.value)
        except TypeError as error:
            raise InvalidArgumentError(f"cannot save {'/'.join(place.route)!r}: {error}") from error
        place.types += (name,) if name else ()
    else:
        raise InvalidArgumentError(f"cannot save {'/'.join(place.route)!r}: its state is itself")
    kind: type = type(value := place.value)
    if isinstance(value, tuple) and is_optax_state(value):
        place.roles = Role.OPTIMIZER_STATE
    elif kind is dict and "flax.nnx" in sys.modules and _is_in_nnx(place):
        # `nnx.SpectralNorm` has tuples for names. A restore goes by the module's own.
        place.value = {str(n) if isinstance(n, tuple) else n: v for n, v in value.items()}
    elif kind in (list, tuple):
        if place.parent and (packed := _packed(value)) is not None:
            place.value, place.types = packed, (*place.types, kind.__name__)
    elif isinstance(value, np.generic):
        place.types += (SCALAR,)
    elif (adapter := values.adapter_for(kind)) and adapter.name:
        place.types += (WEAK if getattr(value, "weak_type", False) else adapter.name,)
        place.is_leaf = True
        if kind.__name__ == "Parameter":
            place.roles = Role.WEIGHT


def _is_in_nnx(place: Place | None) -> bool:
    return place is not None and ("nnx" in place.types or _is_in_nnx(place.parent))


def _packed(items: list[Any] | tuple[Any, ...]) -> Array | None:
    if len(items) < LONG_LIST or type(items[0]) not in _PACKED_AS or len(set(map(type, items))) > 1:
        return None
    try:
        return np.fromiter(items, _PACKED_AS[type(items[0])], len(items))
    except OverflowError:
        return None


@dataclass(frozen=True)
class StateReviver(Reviver):
    """With `native`, tensors are a framework's, and a type that the program lacks is an error.

    No module is imported because a file names it, other than PyTorch and JAX under `native`.
    """

    where: str
    native: bool

    def within(self, types: tuple[str, ...]) -> StateReviver:
        """A registered type's function gets back just what its other function gave."""
        named = (name.partition(":") for name in types)
        is_custom = any(family == CUSTOM and registered_as(rest) for family, _, rest in named)
        return replace(self, native=True) if is_custom else self

    def revived(self, types: tuple[str, ...], value: Any) -> Any:
        reviver = self.within(types)
        for name in reversed(types):
            if (make := reviver._maker(name)) is None:
                continue
            try:
                if isinstance(value, range) and not name.startswith((CUSTOM, "enum")):
                    raise TypeError("it is a range")  # which a forged file could make endless
                value = make(value)
            except ImportError as error:
                raise UnimplementedError(
                    f"{self.where} holds a value of {name}, which is not installed: {error}"
                ) from error
            except MemoryError:
                raise
            except Exception as error:  # each type's constructor has errors of its own
                raise InvalidArgumentError(
                    f"{self.where}: cannot make a {name!r} from what was saved: {error!r}; "
                    "leave it out with exclude=, or use load()"
                ) from error
        return value

    def _maker(self, name: str) -> Callable[[Any], Any] | None:
        family, _, detail = name.partition(":")
        if family in (OBJECT, NUMPY, "nnx"):
            return None
        if family in ("list", "tuple"):
            return np.ndarray.tolist if family == "list" else lambda array: tuple(array.tolist())
        if family == SCALAR:
            return (lambda array: array[()]) if self.native else None
        if name == WEAK:
            return weak_from if self.native else None
        if family == KEY:
            return partial(key_from, impl=detail) if self.native else None
        if adapter := next((each for each in values.ADAPTERS if each.name == family), None):
            return adapter.native if self.native else None
        if form := torch_forms.BY_TYPE_NAME.get(family):
            return form.from_state if self.native or "torch" in sys.modules else None
        if family in torch_tensors.MAKERS:
            is_wanted = self.native and "torch" in sys.modules
            return torch_tensors.MAKERS[family](detail) if is_wanted else None
        if (make := _maker_of_class(family, detail)) or not self.native:
            return make
        advice = {CUSTOM: "call ckpt.register_type for it", "enum": "import its module first"}
        raise UnimplementedError(
            f"{self.where} holds a value of the type {detail or name!r}, which this program lacks; "
            f"{advice.get(family, 'upgrade ckpt')}, or use load_tree without native"
        )


def _maker_of_class(family: str, detail: str) -> Callable[[Any], Any] | None:
    from ckpt.frameworks.objects import standard

    if family == "enum":
        return standard.enum_named(detail)
    form = registered_as(detail) if family == CUSTOM else standard.BY_TYPE_NAME.get(family)
    return form.from_state if form else None
