"""What ckpt notes of a piece beside TensorFlow's one checksum: those of its blocks, and a hash."""

from __future__ import annotations

import math
from typing import NamedTuple

import xxhash

from ckpt.core.crc32c import combine_blocks, mask
from ckpt.storage.block_sums import BLOCK_BYTES, BlockSummer, pack_crcs, unpack_crcs
from ckpt.storage.options import SaveOptions
from ckpt.storage.reading.checksums import CRC32C, MASKED_CRC32C, Checksum

DIGEST_BYTES = 16

#: An index with no larger piece stays byte for byte TensorFlow's.
_PLAIN_BYTES = 8 << 20

new_hash = xxhash.xxh3_128
digest_of = xxhash.xxh3_128_digest


class Sums(NamedTuple):
    #: The size of every block but the last.
    block_bytes: int = 0
    #: Each block's CRC-32C, not masked, as a little-endian u32.
    block_crcs: bytes = b""
    #: XXH3-128 of the stored bytes. Two pieces are never taken for equal by their CRCs.
    digest: bytes = b""

    def checksum(self, size: int, crc: int) -> Checksum:
        """By block if the blocks add up to the entry's own checksum, which has the last word.

        Another tool may change a tensor and carry along the fields that it does not know.
        """
        if self.block_bytes > 0:
            crcs = unpack_crcs(self.block_crcs)
            fits = len(crcs) == -(-size // self.block_bytes)
            if fits and mask(combine_blocks(crcs, self.block_bytes, size)) == crc:
                return Checksum(CRC32C, crcs, self.block_bytes)
        return Checksum(MASKED_CRC32C, (crc,))


NO_SUMS = Sums()


class Summing(NamedTuple):
    """Which sums a save stores."""

    blocks: bool = True
    hashes: bool = False

    @classmethod
    def of(cls, options: SaveOptions) -> Summing:
        return cls(options.block_checksums is not False, options.incremental is not None)


class Summer:
    """Takes one numeric piece's bytes in order. A piece too small for block sums is one block."""

    def __init__(self, summing: Summing, size: float = math.inf) -> None:
        is_plain = size <= _PLAIN_BYTES and not summing.hashes
        self._summing = summing
        self._blocks = BlockSummer(_PLAIN_BYTES if is_plain else BLOCK_BYTES)
        self._hash = new_hash() if summing.hashes else None

    def update(self, data: bytes | memoryview) -> None:
        self._blocks.update(data)
        if self._hash:
            self._hash.update(data)

    def crc(self) -> int:
        """Masked, as the entry has it."""
        blocks = self._blocks
        return int(mask(combine_blocks(blocks.crcs, blocks.block_bytes, blocks.size)))

    def sums(self) -> Sums:
        digest = self._hash.digest() if self._hash else b""
        if self._summing.blocks and self._blocks.size > (BLOCK_BYTES if digest else _PLAIN_BYTES):
            return Sums(BLOCK_BYTES, pack_crcs(self._blocks.crcs), digest)
        return Sums(digest=digest) if digest else NO_SUMS
