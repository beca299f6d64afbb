"""Checksumming a piece block by block as it is written, so that a part can be verified alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from ckpt.core.crc32c import crc32c
from ckpt.core.dtypes import Array, bytes_of
from ckpt.core.source import Source, is_read_ahead
from ckpt.threads import ahead

#: One read from a local disk. The checksums are then 0.0008% of the data.
BLOCK_BYTES = 512 << 10

_COPY_BYTES = 2 << 20
_COPIES = 3
_SMALL_BYTES = 128 << 10

Sink = Callable[[bytes | memoryview], object]


class BlockSummer:
    """Takes a piece's bytes in order, in runs of any size."""

    def __init__(self, block_bytes: int = BLOCK_BYTES) -> None:
        self.block_bytes = block_bytes
        self.crcs: list[int] = []
        self.size = 0

    def update(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            within = self.size % self.block_bytes
            part, rest = rest[: self.block_bytes - within], rest[self.block_bytes - within :]
            self.crcs.append(crc32c(part, self.crcs.pop() if within else 0))
            self.size += len(part)


class SummedCopier:
    """Another thread may be updating an array, so what is summed and written has to be a copy.

    `private` arrays, which nobody else can reach, need none. The kernel lets one writer at a time
    into a file, so a second core makes the copies and the sums, whenever one is spare.
    """

    def __init__(
        self, private: bool = False, has_spare_core: Callable[[], bool] = lambda: True
    ) -> None:
        self._private, self._has_spare_core = private, has_spare_core
        self._buffers = np.empty((0 if private else _COPIES, _COPY_BYTES), np.uint8)

    def copy(self, array: Array, add_to_sum: Sink, write: Sink) -> None:
        if array.nbytes < _SMALL_BYTES:
            add_to_sum(whole := array.tobytes())
            write(whole)
            return
        data = np.frombuffer(bytes_of(array), np.uint8)

        def summed_copy(at: int) -> memoryview:
            part = data[at : at + _COPY_BYTES]
            if not self._private:
                part, live = self._buffers[at // _COPY_BYTES % turns, : len(part)], part
                part[:] = live
            add_to_sum(part.data)
            return part.data

        starts, turns = range(0, len(data), _COPY_BYTES), _COPIES if self._has_spare_core() else 1
        in_turn = nullcontext(map(summed_copy, starts))
        with ahead(summed_copy, starts, turns) if turns > 1 else in_turn as copies:
            for each in copies:
                write(each)


def copier_for(source: Source) -> SummedCopier:
    """For one file. Reading ahead leaves no core to spare."""
    is_spare = not is_read_ahead(source)
    return SummedCopier(source.is_private(), lambda: is_spare)


def pack_crcs(crcs: Sequence[int]) -> bytes:
    return np.array(crcs, "<u4").tobytes()


def unpack_crcs(data: bytes) -> tuple[int, ...]:
    return tuple(np.frombuffer(data, "<u4", len(data) // 4).tolist())
