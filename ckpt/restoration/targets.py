"""The leaves of the tree that `restore` writes into."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt.core.dtypes import Array, DType, as_dtype, from_numpy
from ckpt.core.geometry import Shape
from ckpt.core.limits import MAX_NESTING
from ckpt.core.tree import children
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.values import is_torch_tensor, torch_as_array
from ckpt.variables.partitioned import PartitionedVariable
from ckpt.variables.variable import Variable

_VARIABLES = (Variable, PartitionedVariable)
_PLAIN = (type(None), int, float, complex, str, bytes, np.generic)


@dataclass(eq=False, slots=True)
class Place:
    """A value, and where in its container it stands."""

    value: Any
    parent: Place | None = None
    name: Any = None
    position: int = 0

    @property
    def replaceable(self) -> bool:
        if self.parent is None:
            return False
        container = self.parent.value
        if isinstance(container, Mapping):
            return isinstance(container, MutableMapping)
        return not _frozen(container) or self.parent.replaceable

    def replace(self, value: Any) -> None:
        """A tuple or a frozen dataclass is itself replaced, by a changed copy."""
        assert self.parent is not None
        self.value, container = value, self.parent.value
        if isinstance(container, tuple):
            items = (*container[: self.position], value, *container[self.position + 1 :])
            self.parent.replace(getattr(container, "_make", type(container))(items))
        elif isinstance(container, MutableMapping | list):
            container[self.name] = value
        elif _frozen(container):
            changed = copy.copy(container)
            object.__setattr__(changed, self.name, value)
            self.parent.replace(changed)
        else:
            setattr(container, self.name, value)


def _frozen(container: Any) -> bool:
    parameters = getattr(container, "__dataclass_params__", None)
    return isinstance(container, tuple) or bool(parameters and parameters.frozen)


@dataclass(eq=False, slots=True)
class Target:
    route: tuple[str, ...]
    place: Place
    #: None for a Python value, which is replaced by whatever was saved.
    dtype: DType | None = None
    shape: Shape = ()
    #: The caller's own memory, where NumPy can reach it.
    array: Array | None = None
    #: Equal for leaves that are one and the same, such as tied weights.
    identity: Hashable = None
    is_variable: bool = False

    @property
    def name(self) -> str:
        return "/".join(self.route)

    @property
    def leaf(self) -> Any:
        return self.place.value


def targets_of(
    tree: object, make: Callable[[tuple[str, ...], Place], Target] | None = None
) -> list[Target]:
    """`make` stands in for `target_at`, to take leaves of other kinds."""
    if children(tree) is None:
        hint = "its state_dict()" if hasattr(tree, "state_dict") else "it by name: {'name': value}"
        raise InvalidArgumentError(
            "restore needs a mapping, list, tuple or dataclass to write into, "
            f"not {type(tree).__name__}; pass {hint}"
        )
    targets, refused = [], []
    for route, place in _leaves(Place(tree), (), set()):
        try:
            targets.append((make or target_at)(route, place))
        except (TypeError, InvalidArgumentError) as error:
            refused.append(f"{'/'.join(route)!r}: {error}")
    if refused:
        raise InvalidArgumentError("cannot restore into" + bullets(refused))
    return targets


def bullets(lines: list[str], most: int = 100) -> str:
    rest = [f"... and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + rest)


def _leaves(
    place: Place, route: tuple[str, ...], ancestors: set[int]
) -> Iterator[tuple[tuple[str, ...], Place]]:
    if len(route) >= MAX_NESTING:
        raise InvalidArgumentError(f"{'/'.join(route[:4])}/... is nested over {MAX_NESTING} deep")
    within = ancestors | {id(place.value)}
    for position, (name, child) in enumerate(children(place.value) or ()):
        below = (*route, name if type(name) is str else _text(name))
        if children(child) is None:
            yield below, Place(child, place, name, position)
        elif id(child) not in within:
            yield from _leaves(Place(child, place, name, position), below, within)


def _text(name: object) -> str:
    """A name as `save` spells it."""
    if isinstance(name, np.generic):
        return str(name.item())
    return str(name.value if isinstance(name, enum.Enum) else name)


def target_at(route: tuple[str, ...], place: Place) -> Target:
    leaf = place.value
    if isinstance(leaf, _VARIABLES):
        return Target(route, place, leaf.dtype, leaf.shape, None, id(leaf), is_variable=True)
    if isinstance(leaf, _PLAIN):
        return Target(route, place, identity=place)
    if isinstance(leaf, np.ndarray):
        if not leaf.flags.writeable:
            raise TypeError("the array is read-only; pass a copy, or the Variable it came from")
        return _in_array(route, place, np.asarray(leaf))
    if is_torch_tensor(leaf):
        return _in_tensor(route, place)
    hint = "pass its state_dict()" if hasattr(leaf, "state_dict") else "use load_tree"
    raise TypeError(f"a value of type {type(leaf).__name__} cannot be written in place; {hint}")


def _in_array(route: tuple[str, ...], place: Place, array: Array) -> Target:
    dtype = from_numpy(array.dtype)
    if dtype is None or array.dtype.kind in "SUT":
        raise TypeError(f"no tensor has dtype {array.dtype}; strings need dtype object")
    if array.dtype.names:
        array = array[array.dtype.names[0]]
    _refuse_broadcast(array.shape, array.strides)
    layout = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
    return Target(route, place, dtype, array.shape, array, layout if array.size else place)


def _in_tensor(route: tuple[str, ...], place: Place) -> Target:
    tensor = place.value
    if hasattr(tensor, "device_mesh"):
        raise TypeError("it is a DTensor; use ckpt.distributed.torch")
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no memory; call to_empty() first")
    if str(tensor.layout) != "torch.strided" or tensor.is_quantized:
        raise TypeError("a sparse or quantized tensor cannot be written in place; use load_tree")
    dtype, shape = as_dtype(tensor.dtype), tuple(tensor.shape)
    if tensor.device.type == "cpu" and not (tensor.is_conj() or tensor.is_neg()):
        return _in_array(route, place, torch_as_array(tensor))
    _refuse_broadcast(shape, tensor.stride())
    layout = (tensor.device, tensor.data_ptr(), shape, tensor.stride(), dtype)
    return Target(route, place, dtype, shape, None, layout if tensor.numel() else place)


def _refuse_broadcast(shape: Shape, strides: Shape) -> None:
    if 0 not in strides or 0 in shape:
        return
    if any(size > 1 and not step for size, step in zip(shape, strides, strict=True)):
        raise TypeError("it is broadcast, so its elements share memory; pass a contiguous copy")
