"""A large bundle as a few shards, written at once: the kernel lets one writer into a file.

The shards depend on the tensors' sizes alone, so a save is the same on every machine.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

#: A shard of this size is halved, up to three times over.
_LARGE_BYTES = 128 << 20
_HALVINGS = 3


def dealt(sizes: Sequence[int], halvings: int = _HALVINGS) -> list[int]:
    """How many of the tensors each shard takes. None is cut, since slices cannot be mapped."""
    if halvings and (total := sum(sizes)) >= _LARGE_BYTES:
        ends = list(accumulate(sizes))
        middle = bisect_left(ends, total / 2)
        cut = middle + (ends[middle] - sizes[middle] / 2 <= total / 2)
        halves = sizes[:cut], sizes[cut:]
        if min(map(sum, halves)) >= _LARGE_BYTES / 16:  # or the smaller is not worth a file
            return [count for half in halves for count in dealt(half, halvings - 1)]
    return [len(sizes)]
