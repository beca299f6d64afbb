"""Writing an OCDBT database, as drawn in `ocdbt.py`: one version, whose root is its only node.

One data file holds the values and then the node. A file for each value would cost a sync, or a
request, for each.
"""

from __future__ import annotations

import struct
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ckpt.core.crc32c import crc32c
from ckpt.core.limits import MAX_HEADER_BYTES
from ckpt.errors import ResourceExhaustedError
from ckpt.formats.orbax import OCDBT_FILE
from ckpt.formats.orbax.ocdbt import MANIFEST, NODE
from ckpt.fs.location import Location, NewFile
from ckpt.storage.commit.single_file import new_file
from ckpt.storage.options import SaveOptions
from ckpt.tensorflow.varint import encode_varint

#: Orbax's limits for a value in a node and for a node, its arity, and zstd at level 0.
_SETTINGS = encode_varint(1024) + encode_varint(100_000_000) + b"\4\1" + bytes(4)


class _Range(NamedTuple):
    offset: int
    size: int


class Database:
    def __init__(self, file: NewFile, path: str) -> None:
        self._file, self._position = file, 0
        self._files = _column([1, len(path), 0]) + path.encode()
        self._values: dict[bytes, bytes | _Range] = {}

    def put_in_node(self, name: str, value: bytes) -> None:
        """For a small value that every reader wants."""
        self._values[name.encode()] = value

    def put(self, name: str, value: memoryview, size: int) -> None:
        """Zeros follow the value, up to `size`."""
        self._values[name.encode()] = _Range(self._position, size)
        self._file.write(value)
        if size > len(value):
            self._file.write(bytes(size - len(value)))
        self._position += size

    def finish(self) -> bytes:
        """Write the node, and give the manifest."""
        node = _framed(NODE, self._node())
        if len(node) > MAX_HEADER_BYTES:
            raise ResourceExhaustedError(
                f"{self._file.location}: its index would be over the limit of {MAX_HEADER_BYTES} "
                "bytes; save so many tensors as a bundle"
            )
        self._file.write(node)
        root = [1, 1, 0, 0, self._position, len(node)]
        totals = [len(self._values), len(node), self._position]
        version = _column(root + totals) + struct.pack("<Q", time.time_ns())
        settings = uuid.uuid4().bytes + b"\0" + _SETTINGS
        return _framed(MANIFEST, settings + self._files + version + b"\0")

    def _node(self) -> bytes:
        keys = sorted(self._values)
        values = [self._values[key] for key in keys]
        offsets = [value.offset for value in values if isinstance(value, _Range)]
        parts = [
            b"\0" + self._files + encode_varint(len(keys)),
            bytes(len(keys) - 1),  # no key shares its start with another
            _column(map(len, keys)),
            *keys,
            _column(each.size if isinstance(each, _Range) else len(each) for each in values),
            bytes(isinstance(value, _Range) for value in values),
            bytes(len(offsets)),  # all lie in the first file
            _column(offsets),
            *(value for value in values if isinstance(value, bytes)),
        ]
        return b"".join(parts)


@contextmanager
def new_database(folder: Location, options: SaveOptions, size_hint: int) -> Iterator[Database]:
    """It must get at least one value."""
    path = f"d/{uuid.uuid4().hex}"
    with new_file(folder / path, options, size_hint) as file:
        yield (database := Database(file, path))
        manifest = database.finish()
    with new_file(folder / OCDBT_FILE, options, len(manifest)) as file:
        file.write(manifest)


def _column(numbers: Iterable[int]) -> bytes:
    return b"".join(map(encode_varint, numbers))


def _framed(magic: bytes, body: bytes) -> bytes:
    frame = magic + struct.pack("<Q2x", len(body) + 18) + body
    return frame + struct.pack("<I", crc32c(frame))
