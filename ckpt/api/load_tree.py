"""`load_tree`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ckpt.api.load import edited, load_all
from ckpt.api.opening import Readable, read_afresh
from ckpt.api.restore import restore_from
from ckpt.core.dtypes import Array
from ckpt.core.group import Group
from ckpt.core.progress import Progress
from ckpt.core.selection import Patterns, reusable
from ckpt.core.source import Source
from ckpt.edits.names.rename import Rename
from ckpt.errors import InvalidArgumentError
from ckpt.frameworks.state import StateReviver
from ckpt.fs.resolving.resolve import StorageOptions
from ckpt.restoring.restore import Restoring


def load_tree(
    path: Readable,
    *,
    like: object = None,
    native: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    cast: Any = False,
    format: str | None = None,
    verify: bool = True,
    mmap: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Read a checkpoint with the nesting and the Python values that it was saved with.

    Tensors are NumPy arrays, or with `native` those of the framework that ckpt saved them from. A
    dataclass comes back as a dict, a named tuple as a tuple, and an object as its state. `rename`
    and `cast`, which is a float type, are those of `open`.

    With `mmap`, tensors are views of the file where `load` would give those. They may be written
    to, which copies the pages concerned and never changes the file. It excludes `like`.

    With `like`, the result has that tree's classes, static fields, devices and shardings instead.
    It must fit as for `restore`, whose `rename` and `cast` these then are. `like` stays as it is,
    and may describe its tensors as `ShapeDtypeStruct`s. What `include` or `exclude` leaves out is
    taken from it. A `RandomState` in it sets the generators. Any other object with a `state_dict`
    cannot be made anew, and comes back as its state.
    """
    read = tree_reader(Group(), like, native, include, exclude, rename, cast, progress, mmap)
    return read(path, format=format, verify=verify, storage_options=storage_options)


def tree_reader(
    group: Group,
    like: object,
    native: bool,
    include: Patterns,
    exclude: Patterns,
    rename: Rename | None,
    cast: Any,
    progress: Progress,
    mmap: bool,
) -> Callable[..., Any]:
    """`load_tree` as a function of a path and of how to open it. Bad options are refused now."""
    if like is None and cast is True:
        raise InvalidArgumentError("cast=True needs like=; without it, name a type such as 'bf16'")
    if like is not None and native:
        raise InvalidArgumentError("like= decides each tensor's framework; drop native=True")
    if like is not None and mmap:
        raise InvalidArgumentError("like= decides where each tensor lies; drop mmap=True")
    filters = reusable(include), reusable(exclude)

    def as_saved(source: Source) -> Any:
        source = edited(source, *filters, rename, cast)
        arrays = load_all(source, mmap, progress, tied=True)
        arrays = _usable(arrays) if mmap else arrays
        return source.about.tree.unflatten(arrays, source.name, StateReviver(source.name, native))

    if like is None:
        return partial(read_afresh, job=as_saved)
    restoring = Restoring(group, like, *filters, rename, True, cast, progress, like=True)

    def as_like(path: Readable, **how: Any) -> Any:
        restore_from(path, restoring, **how)
        return restoring.result

    return as_like


def _usable(arrays: dict[str, Array]) -> dict[str, Array]:
    """Copy what may not be written to, or what a framework would copy once for each tied key."""
    unfit = {id(each): each for each in arrays.values() if not each.flags.behaved}
    copies = {identity: each.copy() for identity, each in unfit.items()}
    return {key: copies.get(id(each), each) for key, each in arrays.items()}
