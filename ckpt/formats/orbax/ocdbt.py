"""OCDBT, tensorstore's B+tree of named values. Only its newest version is read.

The manifest and each node have one frame. Numbers are varints unless a width is given.

    frame     magic (4) | length (8) | version | 1 if zstd | body | CRC-32C (4)
    manifest  uuid (16) | kind | 2 limits | arity (1) | 1 if zstd, then its level (4) | files |
              count | generations | heights (1) | file numbers | offsets | lengths | ...
    node      height (1) | files | count | shared lengths | own lengths | then
      leaf      own bytes | value lengths | 1 if out of line | file numbers | offsets | values
      interior  lengths shared by each subtree | own bytes | file numbers | offsets | lengths | ...
    files     count | shared lengths | own lengths | base lengths | own bytes

Plurals are columns. A key or path shares its start with the one before it. A subtree's shared
start, and the base of the path that led to it, go before all its keys and paths.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from ckpt.core.crc32c import crc32c
from ckpt.core.limits import MAX_ENTRIES, MAX_HEADER_BYTES, MAX_INDEX_BYTES
from ckpt.formats.common.compression import from_zstd
from ckpt.formats.common.cursor import Cursor
from ckpt.formats.orbax.stores import FileRange, NoteTrailing, Store, Value, read
from ckpt.fs.location import Location
from ckpt.storage.inner_names import file_inside

MANIFEST, NODE = bytes.fromhex("0cdb3a2a"), bytes.fromhex("0cdb20de")
_NO_ROOT = (1 << 64) - 1


class _Subtree(NamedTuple):
    node: FileRange
    base: bytes
    key_start: bytes
    height: int


class _Body(Cursor):
    def column(self, count: int) -> list[int]:
        if count > MAX_ENTRIES:
            raise ValueError(f"it is over the limit of {MAX_ENTRIES} entries")
        return [self.varint() for _ in range(count)]

    def name_lengths(self, count: int) -> list[tuple[int, int]]:
        shared = [0, *self.column(count - 1)] if count else []
        return list(zip(shared, self.column(count), strict=True))


def open_ocdbt(
    manifest: FileRange,
    parsing: Callable[[object], AbstractContextManager[None]],
    note_trailing: NoteTrailing,
) -> Store:
    """`parsing` goes around each node, so that salvage loses only what is below a damaged one."""
    walk = _Walk(manifest.file.parent)
    with parsing(manifest.file):
        walk.read_manifest(read(manifest), partial(note_trailing, manifest.file))
    while walk.unread:
        subtree = walk.unread.pop()
        with parsing(f"{subtree.node.file}, at offset {subtree.node.offset},"):
            walk.read_node(subtree)
    values = walk.values
    return lambda name: values.get(name.encode())


class _Walk:
    def __init__(self, folder: Location) -> None:
        self.values: dict[bytes, Value] = {}
        self.unread: list[_Subtree] = []
        self._folder, self._bytes = folder, 0
        self._seen: set[tuple[str, int]] = set()

    def read_manifest(self, data: bytes, note_trailing: Callable[[], None]) -> None:
        frame = data[: _stated_length(data)]
        body = self._unframed(frame, MANIFEST)
        if len(frame) < len(data):
            note_trailing()
        body.read(16)
        if body.varint():
            raise ValueError("it keeps its versions in numbered files, which Orbax does not")
        body.column(2)
        body.read(1)
        body.read(4 if body.varint() else 0)
        files = self._files(body, b"")
        count = len(body.column(body.varint()))
        heights = body.read(count)
        numbers, offsets, sizes = (body.column(count) for _ in range(3))
        if count and sizes[-1] != _NO_ROOT:
            file, base = _chosen(files, numbers[-1])
            root = FileRange(file, offsets[-1], sizes[-1])
            self.unread.append(_Subtree(root, base, b"", heights[-1]))

    def read_node(self, subtree: _Subtree) -> None:
        if (place := (subtree.node.file.path, subtree.node.offset)) in self._seen:
            raise ValueError("two branches lead to one node")
        self._seen.add(place)
        body = self._unframed(read(subtree.node), NODE)
        if body.read(1)[0] != subtree.height:
            raise ValueError("a node is not at the height that its parent states")
        files = self._files(body, subtree.base)
        lengths = body.name_lengths(count := body.varint())
        if not subtree.height:
            keys = self._names(body, lengths, subtree.key_start)
            self.values.update(zip(keys, _values(body, count, files), strict=True))
            if len(self.values) > MAX_ENTRIES:
                raise ValueError(f"it is over the limit of {MAX_ENTRIES} entries")
            return
        common = body.column(count)
        keys = self._names(body, lengths, subtree.key_start)
        columns = [body.column(count) for _ in range(3)]
        for key, length, number, offset, size in zip(keys, common, *columns, strict=True):
            file, base = _chosen(files, number)
            node, start = FileRange(file, offset, size), key[: len(subtree.key_start) + length]
            self.unread.append(_Subtree(node, base, start, subtree.height - 1))

    def _unframed(self, data: bytes, magic: bytes) -> _Body:
        if data[:4] != magic or _stated_length(data) != len(data):
            raise ValueError("it does not have OCDBT's signature and the length that it states")
        if crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("it does not match its checksum")
        frame = _Body.of_bytes(data[12:-4])
        version, compression = frame.column(2)
        if version or compression > 1:
            raise ValueError(f"OCDBT version {version} with compression {compression} is unknown")
        body = frame.read(frame.left)
        if compression:
            body = from_zstd(body, MAX_HEADER_BYTES)
        self._spend(len(body))
        return _Body.of_bytes(body)

    def _files(self, body: _Body, base: bytes) -> list[tuple[Location, bytes]]:
        """The data files, each with the base of its paths. An empty database's has no path."""
        lengths = body.name_lengths(count := body.varint())
        bases = body.column(count)
        return [
            (file_inside(self._folder, path.decode() or "none"), path[: len(base) + length])
            for path, length in zip(self._names(body, lengths, base), bases, strict=True)
        ]

    def _names(self, body: _Body, lengths: list[tuple[int, int]], start: bytes) -> list[bytes]:
        self._spend(sum(len(start) + shared + own for shared, own in lengths))
        names, name = [], b""
        for shared, own in lengths:
            name = name[:shared] + body.read(own)
            names.append(start + name)
        return names

    def _spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_INDEX_BYTES:
            self.unread.clear()
            raise ValueError(f"its index is over the limit of {MAX_INDEX_BYTES} bytes")


def _stated_length(frame: bytes) -> int:
    return int.from_bytes(frame[4:12], "little")


def _values(body: _Body, count: int, files: list[tuple[Location, bytes]]) -> list[Value]:
    sizes, out_of_line = body.column(count), list(map(bool, body.column(count)))
    numbers, offsets = (iter(body.column(sum(out_of_line))) for _ in range(2))
    return [
        FileRange(_chosen(files, next(numbers))[0], next(offsets), size) if out else body.read(size)
        for size, out in zip(sizes, out_of_line, strict=True)
    ]


def _chosen(files: list[tuple[Location, bytes]], number: int) -> tuple[Location, bytes]:
    if number >= len(files):
        raise ValueError(f"it names file {number} of {len(files)}")
    return files[number]
