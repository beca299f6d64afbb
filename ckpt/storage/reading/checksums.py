"""Checksums over the blocks of a piece, whose bytes may be read in any order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ckpt.core.crc32c import CRC32_POLYNOMIAL, combine, crc32, crc32c, mask

MISMATCH = "does not match its checksum"
TRAILER_BYTES = 4

#: Where a range of a piece starts, its size, and its checksum.
Sum = tuple[int, int, int]


@dataclass(frozen=True)
class Algorithm:
    #: The checksum of a buffer, carrying on from that of the bytes before it.
    update: Callable[[Any, int], int]
    #: Joins the checksums of two ranges, given the second's size. Without it, a piece is
    #: held in memory to be checked, and `update` only ever carries on from a seed.
    combine: Callable[[int, int, int], int] | None = None
    #: The form in which a checksum is stored. Takes an int or an array of them.
    stored: Callable[[Any], Any] = lambda value: value


MASKED_CRC32C = Algorithm(crc32c, combine, mask)
CRC32C = Algorithm(crc32c, combine)
CRC32 = Algorithm(crc32, partial(combine, polynomial=CRC32_POLYNOMIAL))


class Checksum(NamedTuple):
    algorithm: Algorithm
    #: One for each block. With none, the piece's last four bytes are the little-endian checksum
    #: of the rest.
    values: tuple[int, ...] = ()
    #: The size of every block but the last. By default the piece is one block.
    block_bytes: int = 0
    #: The checksum of a header that precedes the piece, from which the first block's carries on.
    seed: int = 0

    @property
    def in_parts(self) -> bool:
        """Whether the piece can be checked without all of it in memory."""
        return bool(self.values) and self.algorithm.combine is not None

    @property
    def by_block(self) -> bool:
        """Whether some of the piece can be checked without reading the rest."""
        return self.in_parts and self.block_bytes > 0

    def matches(self, piece: memoryview) -> bool:
        """Whether a piece that is all in memory is intact."""
        if not self.values:
            stored = int.from_bytes(piece[-TRAILER_BYTES:], "little")
            return self._replace(values=(stored,)).matches(piece[:-TRAILER_BYTES])
        tally = Tally(self, len(piece))
        tally.sums += tally.summed([], 0, piece)
        return tally.settle()


class Tally:
    """The check of one piece: threads add the sums of ranges, which are then settled together."""

    def __init__(self, checksum: Checksum, size: int) -> None:
        self._checksum, self._size = checksum, size
        self._block_bytes = checksum.block_bytes or size
        self.sums: list[Sum] = []
        #: Where the settled ranges end.
        self.position = 0

    def summed(self, sums: list[Sum], at: int, data: memoryview) -> list[Sum]:
        """`sums`, which end at `at` if there are any, carried on over `data`."""
        while data:
            within = at % self._block_bytes
            part = data[: self._block_bytes - within]
            seed = 0 if at else self._checksum.seed
            start, size, value = sums.pop() if sums and within else (at, 0, seed)
            sums.append((start, size + len(part), self._checksum.algorithm.update(part, value)))
            at, data = at + len(part), data[len(part) :]
        return sums

    def settle(self) -> bool:
        """Whether the blocks that are complete match. The sum of one that is not is kept."""
        algorithm, values, _, _ = self._checksum
        ranges, self.sums = sorted(self.sums), []
        for at, size, value in ranges:
            self.position = at + size
            if self.sums:
                assert algorithm.combine is not None
                at, done, before = self.sums.pop()
                size, value = done + size, algorithm.combine(before, value, size)
            number = at // self._block_bytes
            if size < min(self._block_bytes, self._size - at):
                self.sums.append((at, size, value))
            elif values[number : number + 1] != (algorithm.stored(value),):
                return False
        return True

    def end_of_block(self, position: int) -> int:
        """How far a read that stops at `position` must go on to complete its block."""
        return min(position + -position % self._block_bytes, self._size)

    def between(self, stop: int, start: int) -> Iterator[tuple[int, int]]:
        """The ranges that complete the blocks of a read that stops and of the next that starts."""
        after, before = self.end_of_block(stop), start - start % self._block_bytes
        spans = [(stop, start)] if after >= before else [(stop, after), (before, start)]
        return ((low, high) for low, high in spans if low < high)
