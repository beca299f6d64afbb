"""Where zarr's named values lie: each in a file of its own, or in an OCDBT database."""

from __future__ import annotations

from collections.abc import Callable
from json import JSONDecodeError
from typing import Any, NamedTuple

from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.core.parsing import parse_json
from ckpt.errors import PathNotFoundError
from ckpt.fs.location import Location
from ckpt.storage.inner_names import file_inside


class FileRange(NamedTuple):
    file: Location
    offset: int
    size: int


#: A small value may have been read with the database's index.
Value = FileRange | bytes
#: Finds a value by its name. Raises ValueError.
Store = Callable[[str], Value | None]
#: The callback for a file with bytes after its end. Raises ValueError, except under salvage.
NoteTrailing = Callable[[Location], None]


def plain_files(folder: Location) -> Store:
    def find(name: str) -> Value | None:
        file = file_inside(folder, name)
        stat = file.find()
        return None if stat is None or stat.is_dir else FileRange(file, 0, stat.size)

    return find


def size_of(value: Value) -> int:
    return len(value) if isinstance(value, bytes) else value.size


def part_of(value: Value, offset: int, size: int) -> Value:
    """Raises ValueError."""
    if not 0 <= offset <= offset + size <= size_of(value):
        raise ValueError(f"a value of {size_of(value)} bytes has no {size} at offset {offset}")
    if isinstance(value, bytes):
        return value[offset : offset + size]
    return FileRange(value.file, value.offset + offset, size)


def read(value: Value) -> bytes:
    """All of a small value, such as metadata. Raises ValueError."""
    if isinstance(value, bytes):
        return value
    if value.size > MAX_HEADER_BYTES:
        raise ValueError(f"{value.file} is over the limit of {MAX_HEADER_BYTES} bytes")
    try:
        with value.file.open() as file:
            is_there = value.offset + value.size <= file.stat().size
            data = file.read(value.offset, value.size) if is_there else b""
    except PathNotFoundError:
        raise ValueError(f"{value.file} is missing") from None
    if len(data) < value.size:
        raise ValueError(f"{value.file} ends too soon")
    return data


def read_json(value: Value, note_trailing: NoteTrailing) -> Any:
    """Raises ValueError."""
    data = read(value)
    try:
        return parse_json(data)
    except ValueError:
        if isinstance(value, bytes) or (end := _end_of_json(data)) is None:
            raise
    note_trailing(value.file)
    return parse_json(data[:end])


def _end_of_json(data: bytes) -> int | None:
    """Where the first value ends, if more follows it."""
    try:
        parse_json(data.decode("latin-1"))  # a character for each byte
    except JSONDecodeError as error:
        return error.pos if error.msg == "Extra data" else None
    return None
