"""The sorted map of byte strings that holds a bundle's index or a V1 checkpoint.

    file:     data block ... | empty metaindex block | index block | footer
    block:    contents | u8 type (0 plain, 1 raw Snappy) | u32 masked CRC of contents and type
    footer:   metaindex handle | index handle | zeros up to 40 bytes | 8 magic bytes
    handle:   varint offset | varint size of the contents

The index block maps a key between each data block and the next to that block's handle. This is
LevelDB's table format; its bindings only open whole databases, so it is coded here.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ckpt.core.crc32c import crc32c, mask
from ckpt.core.limits import MAX_ENTRIES, MAX_HEADER_BYTES, MAX_INDEX_BYTES, MAX_KEY_BYTES
from ckpt.core.parsing import malformed_as
from ckpt.errors import DataLossError, FailedPreconditionError, ResourceExhaustedError
from ckpt.fs.location import OpenFile
from ckpt.storage.bad_downloads import HEAD_BYTES, what_is
from ckpt.storage.versioned_files import confirm_unchanged
from ckpt.tensorflow.table_block import EMPTY_BLOCK, decode_block, encode_blocks, shared_prefix
from ckpt.tensorflow.varint import decode_varint, encode_varint

MAGIC = bytes.fromhex("57fb808b247547db")
MAX_SNAPPY_RATIO = 22  # the densest element turns 3 bytes into 64
RESTART_INTERVAL = 16

_FOOTER_BYTES = 48
TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
_BLOCK_BYTES = 256 << 10  # this and the interval as in TensorFlow, for identical files

Block = tuple[list[bytes], list[bytes]]


class _Handle(NamedTuple):
    offset: int
    size: int

    @classmethod
    def decode(cls, data: bytes, at: int = 0) -> tuple[_Handle, int]:
        offset, at = decode_varint(data, at)
        size, at = decode_varint(data, at)
        return cls(offset, size), at

    def encode(self) -> bytes:
        return encode_varint(self.offset) + encode_varint(self.size)


class Table:
    """Reads blocks as they are needed. The file stays the caller's to close."""

    most_block_bytes = 1 << 32  # a block of V1 holds a whole tensor
    #: The first read of a remote table, which takes in all but the very largest.
    remote_tail_bytes = 64 << 20

    def __init__(self, file: OpenFile, cached_blocks: int = 1) -> None:
        self.file = file
        stat = file.stat()
        if stat.is_dir:
            raise FailedPreconditionError(f"{file.location} is a folder, not a file")
        self.version, self.size = stat.version, stat.size
        self._cache: dict[int, Block] = {}
        self._cached_blocks = cached_blocks
        self._tail_at = max(0, stat.size - (1 << 20 if file.pinned else self.remote_tail_bytes))
        self._tail = file.read(self._tail_at, stat.size - self._tail_at)
        with malformed_as(lambda cause: self._damage(str(cause))):
            self._bounds, self.handles = self._read_index()

    @property
    def block_count(self) -> int:
        return len(self.handles)

    def block_of(self, key: bytes) -> int:
        """The number of the only block that can hold the key, or else `block_count`."""
        return bisect_left(self._bounds, key)

    def fetch(self, offset: int, size: int) -> bytes:
        """Bytes of the file, unchecked: the caller must confirm that it is still this `version`."""
        if offset >= self._tail_at:
            return self._tail[offset - self._tail_at : offset - self._tail_at + size]
        return self.file.read(offset, size)

    def block(self, number: int) -> Block:
        """The keys and values of one data block."""
        with self._decoding(number):
            contents = self._contents(self.handles[number], self.most_block_bytes)
            keys, values = decode_block(contents)
            self._check_bounds(number, keys[:1] + keys[-1:])
        return keys, values

    def get(self, key: bytes) -> bytes | None:
        number = self.block_of(key)
        if number == self.block_count:
            return None
        if (block := self._cache.get(number)) is None:
            if len(self._cache) >= self._cached_blocks:
                self._cache.clear()
            block = self._cache[number] = self.block(number)
        keys, values = block
        at = bisect_left(keys, key)
        return values[at] if keys[at : at + 1] == [key] else None

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        for number in range(self.block_count):
            yield from zip(*self.block(number), strict=True)

    @contextmanager
    def _decoding(self, number: int) -> Iterator[None]:
        def damaged(cause: ValueError) -> DataLossError:
            offset = self.handles[number].offset
            where = f"block {number + 1} of {self.block_count}, at offset {offset}"
            hint = ", or keep the other blocks with `ckpt convert --salvage`"
            return self._damage(f"{where}: {cause}", hint * (self.block_count > 1))

        try:
            with malformed_as(damaged):
                yield
        except MemoryError:
            raise ResourceExhaustedError(f"{self.file.location}: no memory for a block") from None

    def _check_bounds(self, number: int, keys: list[bytes]) -> None:
        if any(self.block_of(key) != number for key in keys):
            raise ValueError("its keys belong to another block")

    def _read_index(self) -> tuple[list[bytes], list[_Handle]]:
        footer = self._tail[-_FOOTER_BYTES:]
        if len(footer) < _FOOTER_BYTES or not footer.endswith(MAGIC):
            raise ValueError(
                f"its {self.size} bytes do not end in a table's magic number, "
                "so it is cut short or another kind of file"
            )
        with malformed_as(lambda cause: self._damage(f"its list of blocks: {cause}")):
            handle, _ = _Handle.decode(footer, _Handle.decode(footer)[1])
            bounds, values = decode_block(self._contents(handle, MAX_HEADER_BYTES))
        handles = [_Handle.decode(value)[0] for value in values]
        ends = [0, *(offset + size + TRAILER_BYTES for offset, size in handles)]
        if any(handle.offset < end for handle, end in zip(handles, ends, strict=False)):
            raise ValueError("its blocks overlap")
        return bounds, handles

    def _contents(self, handle: _Handle, limit: int) -> bytes:
        if handle.offset + handle.size + TRAILER_BYTES > self.size:
            raise ValueError("it lies past the end of the file")
        if handle.size > limit:
            raise ValueError(f"its {handle.size} bytes are over the limit of {limit}")
        return block_contents(self._read(handle.offset, handle.size + TRAILER_BYTES), limit)

    def _read(self, offset: int, size: int) -> bytes:
        data = self.fetch(offset, size)
        if offset < self._tail_at and not self.file.pinned:  # a newer file's block has a good CRC
            confirm_unchanged(self.file.location, self.version)
        return data

    def _damage(self, cause: str, hint: str = "") -> DataLossError:
        if not self.file.pinned:
            confirm_unchanged(self.file.location, self.version)
        head = self._read(0, HEAD_BYTES)
        if not self._tail.endswith(MAGIC) and (impostor := what_is(head)):
            return DataLossError(f"{self.file.location} is {impostor}")
        return DataLossError(f"{self.file.location} is damaged: {cause}; copy it again{hint}")


def block_contents(stored: bytes, limit: int, verify: bool = True) -> bytes:
    """The contents of a block, given with its trailer. Raises ValueError."""
    if verify and mask(crc32c(memoryview(stored)[:-4])).to_bytes(4, "little") != stored[-4:]:
        raise ValueError("the checksum does not match")
    contents, kind = stored[:-TRAILER_BYTES], stored[-TRAILER_BYTES]
    if kind not in (_PLAIN, _SNAPPY):
        raise ValueError(f"it has the unknown compression {kind}")
    return _decompress(contents, limit) if kind == _SNAPPY else contents


def most_entries(block: bytes) -> int:
    """The most entries that a block's restart points allow, at TensorFlow's interval."""
    return RESTART_INTERVAL * int.from_bytes(block[-4:], "little")


def _decompress(data: bytes, limit: int) -> bytes:
    import cramjam

    size, _ = decode_varint(data, 0)
    if size > MAX_SNAPPY_RATIO * len(data):
        raise ValueError("it claims a size that Snappy cannot reach")
    if size > limit:
        raise ValueError(f"it expands to {size} bytes, over the limit of {limit}")
    contents = bytearray(size)  # an allocation that failed in the library would end the process
    try:
        cramjam.snappy.decompress_raw_into(data, contents)
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from None
    return bytes(contents)


def encode_table(keys: Sequence[bytes], values: Sequence[bytes]) -> bytes:
    """The file for sorted keys and their values, byte for byte as TensorFlow writes it."""
    file = bytearray()

    def append(contents: bytes) -> bytes:
        _within(len(contents), MAX_HEADER_BYTES, "bytes of metadata and nesting")
        handle = _Handle(len(file), len(contents))
        stored = contents + bytes([_PLAIN])
        file.extend(stored + mask(crc32c(stored)).to_bytes(4, "little"))
        return handle.encode()

    if _within(sum(map(len, keys)), MAX_INDEX_BYTES, "bytes of keys") > MAX_KEY_BYTES:
        _within(max(map(len, keys)), MAX_KEY_BYTES, "bytes in the key of a slice")
    bounds, handles, entries = [], [], 0
    for contents, stop in encode_blocks(keys, values, RESTART_INTERVAL, _BLOCK_BYTES):
        entries = _within(entries + most_entries(contents), MAX_ENTRIES, "entries")
        last = keys[stop - 1]
        bounds.append(_between(last, keys[stop]) if stop < len(keys) else _after(last))
        handles.append(append(contents))
    index, _ = next(encode_blocks(bounds, handles, 1, 1 << 32), (EMPTY_BLOCK, 0))
    footer = append(EMPTY_BLOCK) + append(index)
    _within(len(file) + _FOOTER_BYTES, MAX_INDEX_BYTES, "bytes")
    return bytes(file) + footer.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def _within(count: int, limit: int, what: str) -> int:
    """Nothing is written that would be refused on reading."""
    if count > limit:
        raise ResourceExhaustedError(
            f"not saved: an index is limited to {limit} {what}; save less in one checkpoint"
        )
    return count


def _between(low: bytes, high: bytes) -> bytes:
    """A short key that is at least `low` and below `high`."""
    at = shared_prefix(low, high)
    if at < len(low) and low[at] + 1 < high[at]:
        return low[:at] + bytes([low[at] + 1])
    return low


def _after(key: bytes) -> bytes:
    """A short key that is at least `key`."""
    at = len(key) - len(key.lstrip(b"\xff"))
    return key[:at] + bytes([key[at] + 1]) if at < len(key) else key
