"""The leaves of the tree that `restore` writes into."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpt.core.containers import Place as Place
from ckpt.core.containers import children, walk
from ckpt.core.dtypes import Array, DType, as_dtype, from_numpy
from ckpt.core.geometry import Shape
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.values import is_torch_tensor, torch_as_array
from ckpt.variables.partitioned import PartitionedVariable
from ckpt.variables.variable import Variable

_VARIABLES = (Variable, PartitionedVariable)
_PLAIN = (type(None), int, float, complex, str, bytes, np.generic)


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
    for place in walk(Place(tree), skip_cycles=True):
        if not place.is_leaf:
            continue
        route = place.route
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
