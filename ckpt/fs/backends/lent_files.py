"""A file object that the caller lends, as the only file of a small filesystem.

The file is the object's bytes from its position to its end. ckpt never closes the object.
"""

from __future__ import annotations

import io
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from ckpt.errors import InvalidArgumentError
from ckpt.fs.contract import FileSystem, Stat
from ckpt.fs.location import Location
from ckpt.fs.redact import redact_url

ONE_FILE = "a file object is one file, and this checkpoint has several; give a path instead"

#: The modules whose files claim to seek, and do it by unpacking all from their start.
_PACKERS = {"gzip", "bz2", "lzma", "zipfile", "compression"}
_PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_MOST_LAYERS = 8


class SupportsRead(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


class SupportsWrite(Protocol):
    def write(self, data: bytes, /) -> object: ...


def is_file_object(value: object, method: str) -> bool:
    """Some paths have a `read`, and fsspec's local files pass for paths."""
    if isinstance(value, io.IOBase):
        return True
    return hasattr(value, method) and not isinstance(value, os.PathLike)


def name_of(file: object) -> str:
    """The object's own name, or else its type's, as in `<BytesIO>`. Never holds a credential."""
    for attribute in "name", "path":
        name = getattr(file, attribute, None)
        if isinstance(name, str | bytes | os.PathLike) and (name := os.fsdecode(name)):
            name = redact_url(name.partition("?")[0]) if "://" in name else name
            stem, suffix = posixpath.splitext(name)
            return stem if suffix in _PACKED_SUFFIXES and is_packed(file) else name
    return f"<{type(file).__name__}>"


def layers(file: Any) -> Iterator[Any]:
    """The object, and those that it is known to pass its calls to."""
    for _ in range(_MOST_LAYERS):
        yield file
        if (file := getattr(file, "raw", None) or getattr(file, "fileobj", None)) is None:
            return


def is_packed(file: object) -> bool:
    return any(type(each).__module__.partition(".")[0] in _PACKERS for each in layers(file))


def is_on_disk(file: Any) -> bool:
    """Whether the descriptor has the object's very bytes. That of a wrapper or subclass may not."""
    raw = file.raw if type(file) in _BUFFERED else file
    return type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)


def span_of(file: Any) -> tuple[int, int] | None:
    """The object's position and its end. None unless it can seek, and at little cost."""
    try:
        if is_packed(file) or (hasattr(file, "seekable") and not file.seekable()):
            return None
        start = file.tell()
        file.seek(0, io.SEEK_END)
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return None
    end = file.tell()
    file.seek(start)
    return start, end


class LentFile(FileSystem):
    """What reading and writing an object share. `able` is the method that says if it can be."""

    def __init__(self, file: Any, able: str) -> None:
        self.file, self.name = file, name_of(file)
        if isinstance(file, io.TextIOBase) or getattr(file, "encoding", None):
            raise InvalidArgumentError("the file object takes text; open it in binary mode")
        if getattr(file, "closed", False) is True:
            raise InvalidArgumentError("the file object is closed")
        # IOBase says no for a subclass that has only overridden `read` or `write`.
        is_inherited = getattr(type(file), able, None) is getattr(io.IOBase, able)
        can_tell = type(file) in _BUFFERED or (hasattr(file, able) and not is_inherited)
        if can_tell and not getattr(file, able)():
            raise InvalidArgumentError(f"the file object is not {able}; open it in another mode")
        #: Where the file lies, if its name on the local disk still leads to it.
        self.real_path: str | None = None
        with suppress(AttributeError, OSError, TypeError, ValueError):
            *_, bottom = layers(file)
            if is_on_disk(bottom) and os.path.samestat(
                os.stat(self.name), os.stat(bottom.fileno())
            ):
                self.real_path = os.path.realpath(self.name)

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"{self.name} is a file object, which cannot go to another process; open it by its path"
        )

    @property
    def location(self) -> Location:
        return Location(self, self.name)

    def stat(self, path: str) -> Stat:
        if path != posixpath.dirname(self.name):
            raise FileNotFoundError(path)
        return Stat(is_dir=True)

    def children(self, path: str) -> list[str]:
        if not self.stat(path).is_dir:
            raise NotADirectoryError("it is a file, not a folder")
        return [posixpath.basename(self.name)] if self.location.exists() else []
