"""Writing the data files: one piece after another, a shard at a time."""

from __future__ import annotations

import math
from array import array as int_array
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from ckpt.core.crc32c import crc32c, mask
from ckpt.core.dtypes import Array
from ckpt.core.limits import MAX_SHARDS
from ckpt.core.source import TensorInfo
from ckpt.errors import InvalidArgumentError
from ckpt.formats.bundle.commit import NewIndex
from ckpt.formats.bundle.entries import Piece, Stored
from ckpt.formats.bundle.index_builder import IndexBuilder
from ckpt.formats.bundle.strings import encode_objects
from ckpt.formats.bundle.sums import NO_SUMS, Summer, Summing, Sums, digest_of
from ckpt.fs.location import Location, NewFile
from ckpt.storage.block_sums import SummedCopier


def planned_size(info: TensorInfo) -> int:
    """The size of a piece. For strings and variants, whose size is known too late, a bound."""
    if info.slices and info.dtype.is_numeric:  # they may be only some of the tensor's
        return sum(math.prod(box.shape) for box in info.slices) * info.dtype.itemsize
    return info.nbytes if info.dtype.is_numeric else info.nbytes + 9 * info.size + 4


def planned_sizes(infos: Iterable[TensorInfo]) -> list[int]:
    return [i.nbytes if i.dtype.itemsize and not i.slices else planned_size(i) for i in infos]


class Packer:
    """Deals pieces into groups of at most `limit` bytes. A larger piece is a group of its own."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self.sizes = [0]
        self._ended = False

    def has_room(self, size: int) -> bool:
        return not self._ended and (self._limit is None or self.sizes[-1] + size <= self._limit)

    def end_group(self) -> None:
        """Make the next piece start a group, unless this one is still empty."""
        self._ended = bool(self.sizes[-1])

    def place(self, size: int) -> bool:
        """Add a piece, and return whether it starts a new group."""
        if starts := bool(self.sizes[-1]) and not self.has_room(size):
            if len(self.sizes) == MAX_SHARDS - 1:  # an overwrite may add a shard
                raise InvalidArgumentError(f"max_shard_size gives {MAX_SHARDS} shards or more")
            self.sizes.append(0)
            self._ended = False
        self.sizes[-1] += size
        return starts


class Output(Protocol):
    """Where a writer's files go: a `Commit`, or one part of a save by many writers."""

    shards: list[Location]
    fixed_count: int | None

    def add_shard(self, size_hint: int | None = None) -> NewFile: ...

    def publish(self, manifest: NewIndex) -> None: ...

    def abort(self) -> None: ...


class OpenShard:
    """The `Output` of one shard that is already open. Publishing hands its index to `take`."""

    fixed_count: int | None = None

    def __init__(self, file: NewFile, take: Callable[[IndexBuilder], object]) -> None:
        self.shards: list[Location] = []
        self._file, self._take = file, take

    def add_shard(self, size_hint: int | None = None) -> NewFile:
        self.shards.append(self._file.location)
        return self._file

    def publish(self, manifest: NewIndex) -> None:
        self._take(manifest.builder)

    def abort(self) -> None:
        """The file is its commit's to drop."""


class ShardWriter:
    """`planned` has the size of each group to come, as far as it is known."""

    def __init__(
        self,
        output: Output,
        limit: int | None,
        planned: Sequence[int | None],
        summing: Summing,
        copier: SummedCopier,
    ) -> None:
        self.summing = summing
        self._output, self._packer, self._planned = output, Packer(limit), planned
        # Shards claimed beyond the plan each take one of the first pieces, so that none is empty.
        foreseen = len(output.shards) + len(planned)
        self._spare = (output.fixed_count or foreseen) - foreseen
        self._file: NewFile | None = None
        self._size = 0
        self._copier = copier

    def write(self, info: TensorInfo, arrays: Iterable[Array]) -> Stored:
        """Store one piece, given its values in C order."""
        self._place(planned_size(info))
        offset = self._size
        if info.dtype.is_numeric:
            summer = Summer(self.summing, info.nbytes)
            for array in arrays:
                self._copier.copy(array, summer.update, self._append)
            assert self._size - offset == info.nbytes, "the source gave too few or too many values"
            crc, sums = summer.crc(), summer.sums()
        else:
            (array,) = arrays
            data, crc = encode_objects(array, info.dtype)
            sums = Sums(digest=digest_of(data)) if self.summing.hashes else NO_SUMS
            self._append(data)
        return Stored(Piece(len(self._output.shards) - 1, offset, self._size - offset, crc), sums)

    def write_small(self, arrays: Sequence[Array]) -> tuple[Iterable[int], list[Sums]] | None:
        """Store whole numeric tensors in one write, unless a shard has to end among them.

        Returns the four numbers of each piece, and their sums if they get any. It is several times
        quicker than `write` for each.
        """
        data = list(map(np.ndarray.tobytes, arrays))
        joined = b"".join(data)
        if self._spare or not self._packer.has_room(len(joined)):
            return None
        self._place(len(joined))
        sizes = np.fromiter(map(len, data), np.int64, len(data))
        offsets = self._size + sizes.cumsum() - sizes
        crcs = mask(np.fromiter(map(crc32c, data), np.int64, len(data)))
        self._append(joined)
        files = np.full_like(sizes, len(self._output.shards) - 1)
        sums = [Sums(digest=digest_of(each)) for each in data] if self.summing.hashes else []
        return int_array("q", np.stack([files, offsets, sizes, crcs], axis=1).tobytes()), sums

    def reserve(self, size: int) -> tuple[NewFile, int, int] | None:
        """Room to fill in any order: the file, its number and the offset. None if there is none."""
        if self._spare or not self._packer.has_room(size):
            return None
        file = self._file or self._next_shard()
        if not file.seekable:
            return None
        self._packer.place(size)
        self._size += size
        return file, len(self._output.shards) - 1, self._size - size

    def end_shard(self) -> None:
        self._packer.end_group()

    def finish(self) -> None:
        if not self._output.shards:
            self._next_shard()

    def _place(self, size: int) -> None:
        """Start a new shard, if one is due before a piece of this size."""
        full = self._packer.place(size)
        if self._file is None:
            self._next_shard()
        elif (full or self._spare) and len(self._output.shards) != self._output.fixed_count:
            if not full:
                self._spare -= 1
            self._next_shard()

    def _next_shard(self) -> NewFile:
        group = len(self._packer.sizes) - 1
        size_hint = self._planned[group] if group < len(self._planned) else None
        self._file = self._output.add_shard(size_hint)
        self._size = 0
        return self._file

    def _append(self, data: bytes | memoryview) -> None:
        assert self._file is not None
        self._file.write(data)
        self._size += len(data)
