"""The checked operations on single files and folders, which behave alike on every backend."""

from __future__ import annotations

import codecs
import io
from typing import Any

from ckpt import errors
from ckpt.fs.contract import Capabilities, Stat, WriteOptions
from ckpt.fs.file_objects import (
    BinaryReader,
    BinaryWriter,
    RandomAccessFile,
    ReadStream,
    TextReader,
    TextWriter,
)
from ckpt.fs.location import Location, OpenFile
from ckpt.fs.operations import checks
from ckpt.fs.resolving.resolve import PathLike, StorageOptions, resolve, resolve_pair
from ckpt.fs.translate_errors import Translated

_LEAST_BUFFER_BYTES = 64 << 10


def open(
    path: PathLike,
    mode: str = "r",
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """A Python file object, in mode `r`, `w`, `a` or `x`, for text (UTF-8) or, with `b`, bytes.

    A `w` or `x` file appears when it is closed, and not at all if its `with` block fails or it
    is dropped. Files being written also have `sync()` and `abort()`.

    An `a` file shows its new bytes at `sync()` and `close()`. A local one grows in place. Elsewhere
    each of those rewrites the file, and raises `AbortedError` if someone else has changed it.
    """
    place = resolve(path, storage_options)
    action = _action_of(place, mode, (encoding, errors, newline))
    text = (encoding or "utf-8", errors, newline)
    if action == "r":
        file, found = _open_checked(place)
        buffer_bytes = max(place.fs.capabilities.gap_bytes, _LEAST_BUFFER_BYTES)
        reader = BinaryReader(ReadStream(file, found.size), buffer_bytes)
        return reader if "b" in mode else TextReader(reader, *text)
    old = checks.target_file(place, overwrite=action != "x")
    if action == "a":
        writer = BinaryWriter(place.append(), "ab", old.size if old else 0)
    else:
        writer = BinaryWriter(place.create(WriteOptions(exclusive=action == "x")), action + "b")
    return writer if "b" in mode else TextWriter(writer, *text)


def _action_of(place: Location, mode: str, text: tuple[str | None, ...]) -> str:
    action = mode.replace("b" if "b" in mode else "t", "", 1)
    if action not in ("r", "w", "a", "x"):
        raise errors.InvalidArgumentError(
            f"{place}: cannot open in mode {mode!r}; use r, w, a or x, with b for bytes"
        )
    if "b" in mode and text != (None, None, None):
        raise errors.InvalidArgumentError(f"{place}: a binary file takes no encoding or newline")
    try:
        codecs.lookup(text[0] or "utf-8")
        io.StringIO(newline=text[2])
    except (LookupError, ValueError) as error:
        raise errors.InvalidArgumentError(f"{place}: {error}") from None
    return action


def _open_checked(place: Location) -> tuple[OpenFile, Stat]:
    try:
        file = place.open()
        found = file.stat()
    except (errors.PathNotFoundError, errors.FailedPreconditionError):
        checks.existing_file(place)  # backends differ in what they raise for a folder
        raise
    if found.is_dir:
        file.close()
        raise errors.FailedPreconditionError(f"{place} is a folder, not a file")
    return file, found


def random_access(path: PathLike, *, storage_options: StorageOptions = None) -> RandomAccessFile:
    """Open a file for reads at any offset, from any thread.

    A read past the end raises `OutOfRangeError`, whose `data` holds the bytes that exist.
    """
    file, found = _open_checked(resolve(path, storage_options))
    return RandomAccessFile(file, found.size)


def memory_region(path: PathLike, *, storage_options: StorageOptions = None) -> memoryview:
    """A whole file as read-only memory: mapped where the backend can, and else read."""
    file, found = _open_checked(resolve(path, storage_options))
    with file:
        if not found.size:
            raise errors.InvalidArgumentError(f"{file.location} is empty, so it has no region")
        if (region := file.map()) is None:
            region = memoryview(bytearray(found.size))
            region = region[: file.read_into(0, region)]
        return region.toreadonly()


def exists(path: PathLike, *, storage_options: StorageOptions = None) -> bool:
    """Whether a file or a folder is there. A refusal or an outage raises, and is never False."""
    return resolve(path, storage_options).exists()


def is_dir(path: PathLike, *, storage_options: StorageOptions = None) -> bool:
    """Whether a folder is there. A refusal or an outage raises, and is never False."""
    found = resolve(path, storage_options).find()
    return found is not None and found.is_dir


def stat(path: PathLike, *, storage_options: StorageOptions = None) -> Stat:
    """The kind, size, time and version of a file or a folder."""
    return checks.existing(resolve(path, storage_options))


def size(path: PathLike, *, storage_options: StorageOptions = None) -> int:
    """The length of a file, in bytes."""
    return checks.existing_file(resolve(path, storage_options)).size


def children(path: PathLike, *, storage_options: StorageOptions = None) -> list[str]:
    """The bare names in a folder, sorted."""
    place = resolve(path, storage_options)
    checks.existing_folder(place)
    return sorted(place.children())


def make_dir(path: PathLike, *, storage_options: StorageOptions = None) -> None:
    """Create one folder, whose name must be free. An implied folder shows with its first file."""
    place = resolve(path, storage_options)
    if checks.before_creating(place):
        raise errors.AlreadyExistsError(f"{place} already exists")
    with Translated(place):
        place.fs.make_dir(place.path)


def make_dirs(path: PathLike, *, storage_options: StorageOptions = None) -> None:
    """Create a folder and its parents, where they are missing."""
    resolve(path, storage_options).make_dirs()


def delete(path: PathLike, *, storage_options: StorageOptions = None) -> None:
    """Delete one file, or one symbolic link. The name is never a pattern."""
    place = resolve(path, storage_options)
    if not place.is_link():
        checks.existing_file(place)
    place.delete()


def delete_dir(path: PathLike, *, storage_options: StorageOptions = None) -> None:
    """Delete an empty folder."""
    place = resolve(path, storage_options)
    checks.existing_folder(place)
    if place.children():
        raise errors.FailedPreconditionError(f"{place} is not empty; delete what it holds first")
    place.delete_dir()


def copy(
    source: PathLike,
    target: PathLike,
    *,
    overwrite: bool = True,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
) -> None:
    """Copy a file, to any store. The target appears whole or not at all."""
    old, new = _checked_pair(source, target, overwrite, storage_options, dst_storage_options)
    old.copy(new, exclusive=not overwrite)


def rename(
    source: PathLike,
    target: PathLike,
    *,
    overwrite: bool = True,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
) -> None:
    """Move a file, to any store. Where that takes a copy, the source goes once it is complete."""
    old, new = _checked_pair(source, target, overwrite, storage_options, dst_storage_options)
    if old.same_store(new):
        old.rename(new)
    else:
        old.copy(new, exclusive=not overwrite)
        old.delete()


def _checked_pair(
    source: PathLike,
    target: PathLike,
    overwrite: bool,
    options: StorageOptions,
    dst_options: StorageOptions,
) -> tuple[Location, Location]:
    old, new = resolve_pair(source, target, options, dst_options)
    checks.transfer(old, new, overwrite=overwrite)
    return old, new


def capabilities(path: PathLike, *, storage_options: StorageOptions = None) -> Capabilities:
    """What the backend of `path` promises."""
    return resolve(path, storage_options).fs.capabilities
