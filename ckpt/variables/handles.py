"""Handles: the names by which ops find a variable, whether or not it exists yet."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ckpt.core.dtypes import DType
from ckpt.errors import Error, InvalidArgumentError, NotFoundError
from ckpt.variables.operands import Operand, as_operand
from ckpt.variables.resource import Resource

#: The `shared_name` that stands for a new variable of its own, freed with its handle.
ANONYMOUS_NAME = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"

_Name = tuple[str, str]
# Every use is a single dict operation, so threads need no lock here.
_SHARED: dict[_Name, Resource] = {}


@dataclass(frozen=True, eq=False)
class Handle:
    """Opaque to users."""

    _dtype: DType
    _name: _Name
    _store: dict[_Name, Resource] = field(repr=False)


def new_handle(dtype: DType, container: str, shared_name: str) -> Handle:
    store = {} if shared_name == ANONYMOUS_NAME else _SHARED
    return Handle(dtype, (container or "localhost", shared_name), store)


def handle_to(resource: Resource) -> Handle:
    handle = new_handle(resource.dtype, "", ANONYMOUS_NAME)
    handle._store[handle._name] = resource
    return handle


def find(handle: Handle) -> Resource | None:
    if not isinstance(handle, Handle):
        raise InvalidArgumentError(
            f"expected the result of var_handle_op or a Variable's .handle, "
            f"not {type(handle).__name__}"
        )
    return handle._store.get(handle._name)


def lookup(handle: Handle, error: type[Error] = NotFoundError) -> Resource:
    if (resource := find(handle)) is None:
        raise error(f"{_label(handle)} was never assigned, or was destroyed; assign it first")
    return resource


def operand_for(handle: Handle, value: Any) -> Operand:
    resource = find(handle)
    return as_operand(value, resource.dtype if resource else handle._dtype)


def assign(handle: Handle, value: Operand, same_shape: bool) -> None:
    if (resource := find(handle)) is None:
        if handle._store is not _SHARED and value.dtype != handle._dtype:
            raise InvalidArgumentError(f"{_label(handle)} holds {handle._dtype}, not {value.dtype}")
        created = Resource(value, _label(handle))
        if (resource := handle._store.setdefault(handle._name, created)) is created:
            return
    resource.assign(value, same_shape)


def destroy(handle: Handle, missing_ok: bool) -> None:
    missing = find(handle) is None
    if handle._store is _SHARED:
        if missing and not missing_ok:
            raise NotFoundError(f"cannot destroy {_label(handle)}, which does not exist")
        _SHARED.pop(handle._name, None)


def _label(handle: Handle) -> str:
    if handle._store is not _SHARED:
        return "the anonymous variable"
    return f"variable {'/'.join(handle._name)!r}"
