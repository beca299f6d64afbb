"""Checksumming a piece block by block as it is written, so that a part can be verified alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckpt.core.crc32c import crc32c

#: One read from a local disk. The checksums are then 0.0008% of the data.
BLOCK_BYTES = 512 << 10


class BlockSummer:
    """Takes a piece's bytes in order, in runs of any size."""

    def __init__(self) -> None:
        self.crcs: list[int] = []
        self.size = 0

    def update(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            within = self.size % BLOCK_BYTES
            part, rest = rest[: BLOCK_BYTES - within], rest[BLOCK_BYTES - within :]
            self.crcs.append(crc32c(part, self.crcs.pop() if within else 0))
            self.size += len(part)


def pack_crcs(crcs: Sequence[int]) -> bytes:
    return np.array(crcs, "<u4").tobytes()


def unpack_crcs(data: bytes) -> tuple[int, ...]:
    return tuple(np.frombuffer(data, "<u4", len(data) // 4).tolist())
