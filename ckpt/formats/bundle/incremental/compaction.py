"""Choosing which shards of a base to take over. What is live in the others is written again.

That bounds both the dead bytes and the number of shards, over any number of steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from ckpt.formats.bundle.incremental.unchanged import Unchanged

#: How many shards may be taken over, beyond the number that a full save has.
EXTRA_SHARDS = 14


def choose_shards(
    found: Iterable[Unchanged],
    size_of: Callable[[int], int],
    total_bytes: int,
    full_count: int,
    max_shard_size: int | None,
) -> dict[int, list[Unchanged]]:
    """The shards to keep, by their numbers in the base, with the pieces that each supplies.

    A full save would have `total_bytes` in `full_count` shards.
    """
    pieces = _by_shard(found)
    live = {file: sum(each.stored.piece.size for each in pieces[file]) for file in pieces}

    def is_worth_keeping(file: int) -> bool:
        size = size_of(file)
        is_one_piece = len(pieces[file]) == 1 and live[file] == size  # a full save has it too
        return 2 * live[file] >= size and (size <= (max_shard_size or size) or is_one_piece)

    kept = sorted(filter(is_worth_keeping, pieces), key=live.__getitem__, reverse=True)
    if len(kept) > (most := full_count + EXTRA_SHARDS):
        # A shard is merged only with at least its own size of others, or to meet the bound.
        # So sizes double, and a byte is written again only a few times.
        written = total_bytes - sum(map(live.__getitem__, kept))
        while len(kept) > most or (len(kept) > full_count and live[kept[-1]] <= written):
            written += live[kept.pop()]
    return {file: pieces[file] for file in sorted(kept)}


def _by_shard(found: Iterable[Unchanged]) -> dict[int, list[Unchanged]]:
    """No byte is given to two pieces: they would look tied, and may only happen to be equal."""
    pieces, ends = defaultdict(list), defaultdict[int, int](int)
    for each in sorted(found, key=lambda each: each.stored.piece):
        file, offset, size, _ = each.stored.piece
        if offset >= ends[file]:
            pieces[file].append(each)
            ends[file] = offset + size
    return pieces
