"""A V1 file's table, whose values can be read a part at a time.

V1 keeps a whole tensor in one entry, and so in one block. A large block is never held in memory:
one pass checks its CRC, and its values are then read straight from the file.
"""

from __future__ import annotations

import threading
from collections import Counter

from ckpt.core.crc32c import crc32c, mask
from ckpt.core.limits import MAX_BLOCK_ENTRIES, MAX_KEY_BYTES
from ckpt.formats.common.cursor import Cursor
from ckpt.fs.location import OpenFile
from ckpt.storage.ranges import Read
from ckpt.tensorflow.table import MAX_SNAPPY_RATIO, TRAILER_BYTES, Table, block_contents
from ckpt.tensorflow.table_block import decode_block

LARGE_BLOCK_BYTES = 4 << 20
_STEP_BYTES = 8 << 20
_CACHED_BLOCKS = 4


class V1Table(Table):
    """Once it is made, its blocks are read through the caller, and its file may be closed."""

    remote_tail_bytes = 1 << 20  # the rest is tensors

    def __init__(self, file: OpenFile, verify: bool) -> None:
        super().__init__(file)
        self._verify = verify
        self._small: dict[int, dict[bytes, bytes]] = {}
        self._large: dict[int, dict[bytes, tuple[int, int]]] = {}
        self._fitting: set[bytes] = set()
        self._taken: Counter[int] = Counter()
        self._scanning = threading.Lock()

    def place_of(self, key: bytes) -> tuple[int, int]:
        """The offset and size of the block that can hold the key, or zeros if the file has none."""
        number = self.block_of(key)
        offset, size = self.handles[number] if number < self.block_count else (self.size, 0)
        return (
            (offset, size + TRAILER_BYTES) if offset + size + TRAILER_BYTES <= self.size else (0, 0)
        )

    def may_hold(self, key: bytes, size: int) -> bool:
        """Whether the key's block has room for this value beside the others asked about."""
        number = self.block_of(key)
        _, stored = self.place_of(key)
        with self._scanning:
            if key not in self._fitting:
                if self._taken[number] + size > MAX_SNAPPY_RATIO * stored:
                    return False
                self._taken[number] += size
                self._fitting.add(key)
        return True

    def cursor(self, key: bytes, read: Read) -> Cursor:
        """Over the key's value. `read` counts from the start of its block. Raises ValueError."""
        number, size = self.block_of(key), self.place_of(key)[1] - TRAILER_BYTES
        # A compressed block cannot be read in parts.
        if size > LARGE_BLOCK_BYTES and (number in self._large or read(size, 1) == b"\0"):
            with self._scanning:
                if number not in self._large:
                    self._large[number] = self._scan(read, size)
            if span := self._large[number].get(key):
                return Cursor(read, *span)
        elif size >= 0 and (value := self._values(number, read, size).get(key)) is not None:
            return Cursor.of_bytes(value)
        raise ValueError("the file has no values for it")

    def _values(self, number: int, read: Read, size: int) -> dict[bytes, bytes]:
        if (values := self._small.get(number)) is None:
            if size > self.most_block_bytes:
                raise ValueError(f"its block is over the limit of {self.most_block_bytes} bytes")
            if len(self._small) >= _CACHED_BLOCKS:
                self._small.clear()
            stored = read(0, size + TRAILER_BYTES)
            contents = block_contents(stored, self.most_block_bytes, self._verify)
            values = self._small[number] = dict(zip(*decode_block(contents), strict=True))
        return values

    def _scan(self, read: Read, size: int) -> dict[bytes, tuple[int, int]]:
        """Where each value of a block starts and stops."""
        if self._verify:
            crc = 0
            for at in range(0, size + 1, _STEP_BYTES):  # with the byte for the block's type
                crc = crc32c(read(at, min(_STEP_BYTES, size + 1 - at)), crc)
            if mask(crc).to_bytes(4, "little") != read(size + 1, 4):
                raise ValueError("its block does not match its checksum")
        restarts = int.from_bytes(read(size - 4, 4), "little")
        entries = Cursor(read, 0, size - 4 - 4 * restarts)
        spans: dict[bytes, tuple[int, int]] = {}
        key, key_bytes = b"", 0
        while entries.at < entries.stop:
            shared, unshared, value_size = entries.varint(), entries.varint(), entries.varint()
            key_bytes += shared + unshared + 1
            too_many = key_bytes > 16 * MAX_KEY_BYTES or len(spans) == MAX_BLOCK_ENTRIES
            if shared > len(key) or too_many:
                raise ValueError("its block is malformed")
            previous, key = key, key[:shared] + entries.read(unshared)
            if spans and key <= previous:
                raise ValueError("the keys of its block are out of order")
            spans[key] = entries.at, entries.at + value_size
            entries.skip(value_size)
        return spans
