"""A Flax file's nesting, found by hopping over its arrays.

The file is one msgpack map. Flax adds three extension types, each of which holds msgpack again:

    1  an array          [shape, dtype name, bytes in C order]
    2  a complex number  [real, imaginary]
    3  a NumPy scalar    as an array

An array of over 1 GiB is a map: {"__msgpack_chunked_array__": true, "shape": {"0": ...},
"chunks": {"0": flat array, ...}}.

The msgpack library is not used, since it reads and buffers an array even to skip it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.limits import MAX_ENTRIES, MAX_HEADER_BYTES, MAX_NESTING
from ckpt.formats.common.cursor import Cursor
from ckpt.formats.common.nested import LOST, NestedSource, StoredArray, described, unreadable
from ckpt.formats.common.notes import Notes
from ckpt.formats.flax import ARRAY, CHUNKED, COMPLEX, NOTES, NUMPY_SCALAR
from ckpt.fs.trailing import check_trailing
from ckpt.storage.reading.extents import Elements, Extent, StoredBytes, Streamed
from ckpt.storage.versioned_files import VersionedFile

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
#: The first bytes that a length follows, each with what it starts and the length's form.
_SIZED = {
    first + step: (kind, form)
    for kind, first, forms in [
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    ]
    for step, form in enumerate(forms)
}
_READ_AHEAD = 16 << 10

#: Given a text or a complete map, what stands in its place.
Resolve = Callable[[Any], Any]


def scan(file: VersionedFile, source: NestedSource, resolve: Resolve) -> dict[Any, Any]:
    """Under salvage, all that comes before the damage."""
    top: dict[Any, Any] = {}
    with file.reading(), source.parsing(file.location):
        scanner = _Scanner(file, source.number_of(file.location), resolve)
        kind, count = scanner.header()
        if kind != "map":
            raise ValueError("it does not start with a msgpack map")
        if count > 1 and (text := scanner.notes()) is not None:
            source.notes, count = Notes.decode(text, file.location), count - 1
        scanner.fill(top, count, 0)
        if scanner.at < file.size:  # Flax refuses even padding
            check_trailing(file.location, file.file.read, scanner.at, file.size)
            source.note_trailing(file.location)
    return top


class _Scanner:
    def __init__(self, file: VersionedFile, number: int, resolve: Resolve) -> None:
        self._cursor, self._number = Cursor.of_file(file, _READ_AHEAD), number
        self._resolve, self._values = resolve, 0

    @property
    def at(self) -> int:
        return self._cursor.at

    def header(self) -> tuple[str, Any]:
        """A kind and its length, or "plain" and the value itself."""
        self._values += 1
        if self._values > 4 * MAX_ENTRIES:
            raise ValueError(f"it is over the limit of {4 * MAX_ENTRIES} values")
        first = self._cursor.read(1)[0]
        if first < 0x80 or first >= 0xE0:
            return "plain", first if first < 0x80 else first - 0x100
        if first < 0xA0:
            return "map" if first < 0x90 else "list", first & 0x0F
        if first < 0xC0:
            return "text", first & 0x1F
        if first in _CONSTANTS:
            return "plain", _CONSTANTS[first]
        if first in _NUMBERS:
            return "plain", self._unpack(_NUMBERS[first])
        if first in _SIZED:
            return _SIZED[first][0], self._unpack(_SIZED[first][1])
        if 0xD4 <= first <= 0xD8:
            return "extension", 1 << first - 0xD4
        raise ValueError(f"the byte at offset {self.at - 1} starts no msgpack value")

    def notes(self) -> bytes | None:
        """The text of the next entry if that is ckpt's. Any other is left to be read."""
        start = self.at
        self._plain()
        kind, size = self.header()
        if kind == "extension" and self._unpack("b") == NOTES:
            return self._take(size)
        self._cursor.at = start
        return None

    def fill(self, entries: dict[Any, Any], count: int, depth: int) -> None:
        """In place, so that what came before any damage is kept."""
        for _ in range(count):
            name = self._plain()
            if name in entries:
                raise ValueError(f"a map has the name {name!r:.100} twice")
            self._put(entries, name, depth + 1)

    def _put(self, parent: dict[Any, Any], name: object, depth: int) -> None:
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested over {MAX_NESTING} deep")
        kind, size = self.header()
        if kind == "map":
            entries = parent[name] = dict[Any, Any]()
            try:
                self.fill(entries, size, depth)
            finally:
                if CHUNKED in entries:  # of no use unless it is whole
                    parent[name] = LOST
            parent[name] = _joined(entries) if CHUNKED in entries else self._resolve(entries)
        elif kind == "list":
            items: dict[Any, Any] = {}
            for position in range(size):
                self._put(items, position, depth + 1)
            parent[name] = list(items.values())
        elif kind == "extension":
            parent[name] = self._extension(size)
        elif kind == "text":
            parent[name] = self._resolve(self._take(size).decode())
        else:
            parent[name] = self._take(size) if kind == "bytes" else size

    def _plain(self) -> Any:
        kind, size = self.header()
        if kind not in ("plain", "text"):
            raise ValueError(f"there is no name or number before offset {self.at}")
        return self._take(size).decode() if kind == "text" else size

    def _length_of(self, wanted: str) -> int:
        kind, size = self.header()
        if kind != wanted:
            raise ValueError(f"there is no {wanted} before offset {self.at}")
        return int(size)

    def _extension(self, size: int) -> object:
        code = self._unpack("b")
        if size > self._cursor.left:
            raise ValueError(f"it ends inside the value at offset {self.at}")
        end = self.at + size
        value: object
        if code in (ARRAY, NUMPY_SCALAR):
            self._length_of("list")
            shape = [self._plain() for _ in range(self._length_of("list"))]
            info = described(self._plain(), shape)
            length = self._length_of("bytes")
            if not info.unreadable and length != info.nbytes:
                raise ValueError(f"{length} bytes at offset {self.at} are no {info.shape} array")
            extents = [Extent(self._number, self.at, length)]
            value = StoredArray(info, lambda: extents)
            self._cursor.skip(length)
        elif code == COMPLEX:
            parts = [self._plain() for _ in range(self._length_of("list"))]
            if list(map(type, parts)) != [float, float]:
                raise ValueError(f"there is no complex number before offset {self.at}")
            value = complex(*parts)
        else:
            value = unreadable(f"it has the msgpack extension type {code}")
            self._cursor.skip(size)
        if self.at != end:
            raise ValueError(f"the value before offset {end} does not have the length it states")
        return value

    def _unpack(self, form: str) -> Any:
        return self._cursor.unpack(f">{form}")[0]

    def _take(self, size: int) -> bytes:
        if MAX_HEADER_BYTES < size <= self._cursor.left:
            raise ValueError(f"a value is over the limit of {MAX_HEADER_BYTES} bytes")
        return self._cursor.read(size)


def _joined(entries: dict[Any, Any]) -> StoredArray:
    shape, parts = (_numbered(entries.get(name)) for name in ("shape", "chunks"))
    if not parts or not all(isinstance(part, StoredArray) for part in parts):
        raise ValueError("an array that is stored in parts has none")
    info = described(parts[0].info.dtype.name, shape)
    if info.unreadable:
        return StoredArray(info)
    runs = [extent for part in parts for extent in part.locate()]
    is_plain = all(part.info.dtype == info.dtype for part in parts)
    if not is_plain or any(run.codec for run in runs) or sum(r.size for r in runs) != info.nbytes:
        raise ValueError(f"the parts of an array do not make up its shape {info.shape}")
    start, end = min(run.offset for run in runs), max(run.offset + run.size for run in runs)
    codec = Streamed(partial(_Runs, [(run.offset - start, run.size) for run in runs], info.size))
    return StoredArray(info, lambda: [Extent(runs[0].file, start, end - start, codec=codec)])


def _numbered(entries: object) -> list[Any]:
    """Flax stores a tuple as a map from "0", "1" and so on."""
    if not isinstance(entries, dict) or set(entries) != set(map(str, range(len(entries)))):
        raise ValueError("an array that is stored in parts lacks its shape or its parts")
    return [entries[str(position)] for position in range(len(entries))]


class _Runs(Elements):
    """An array whose bytes lie in several runs, cut at any element."""

    def __init__(self, runs: Sequence[tuple[int, int]], count: int, stored: StoredBytes) -> None:
        self._runs, self._stored, self._position = runs, stored, 0
        self._itemsize = sum(size for _, size in runs) // count

    def read_into(self, out: Array) -> None:
        buffer, at = bytes_of(out), self._position * self._itemsize
        for offset, size in self._runs:
            if part := buffer[: max(0, size - at)]:
                self._stored.read_into(offset + at, part)
            buffer, at = buffer[len(part) :], max(0, at - size)
        self._position += len(out)

    def skip(self, count: int) -> None:
        self._position += count
