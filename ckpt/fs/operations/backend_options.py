"""A backend's own options and caches. They belong to all paths with the same storage options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckpt.errors import InvalidArgumentError, KeyNotFoundError, UnimplementedError
from ckpt.fs.contract import FileSystem
from ckpt.fs.location import Location
from ckpt.fs.resolving.fork_safe import SharedFileSystem
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve
from ckpt.fs.translate_errors import Translated


@dataclass(frozen=True)
class Option:
    value: Any
    description: str


def _backend(place: Location) -> FileSystem:
    with Translated(place):
        return place.fs.backend if isinstance(place.fs, SharedFileSystem) else place.fs


def options(path: PathLike, *, storage_options: StorageOptions = None) -> dict[str, Option]:
    """The options of the backend of `path`, by name."""
    fs = _backend(resolve(path, storage_options))
    return {name: Option(getattr(fs, name), text) for name, text in fs.option_help.items()}


def get_option(path: PathLike, name: str, *, storage_options: StorageOptions = None) -> Any:
    """The value of one option."""
    place = resolve(path, storage_options)
    fs = _backend(place)
    if name not in fs.option_help:
        known = ", ".join(fs.option_help) or "none"
        raise KeyNotFoundError(f"{place}: no option is called {name!r}; the backend has {known}")
    return getattr(fs, name)


def set_options(path: PathLike, *, storage_options: StorageOptions = None, **values: Any) -> None:
    """Set options, in this process: all of them, or none if one is refused."""
    place = resolve(path, storage_options)
    fs = _backend(place)
    if not fs.option_help:
        raise UnimplementedError(f"{place}: this backend has no options")
    old = {name: get_option(place, name) for name in values}  # type: ignore[arg-type]
    for name, value in values.items():
        kind, given = type(old[name]), type(value)
        if old[name] is not None and given is not kind and (kind, given) != (float, int):
            raise InvalidArgumentError(
                f"{place}: the option {name} takes {kind.__name__}, not {given.__name__}"
            )
        if given in (list, tuple) and not value:
            raise InvalidArgumentError(f"{place}: the option {name} needs at least one value")
    try:
        with Translated(place):
            for name, value in values.items():
                setattr(fs, name, value)
    except BaseException:
        for name, value in old.items():
            setattr(fs, name, value)
        raise


def flush_caches(path: PathLike, *, storage_options: StorageOptions = None) -> None:
    """Make the backend of `path` forget what it remembers about the storage."""
    place = resolve(path, storage_options)
    with Translated(place):
        place.fs.flush_caches()
